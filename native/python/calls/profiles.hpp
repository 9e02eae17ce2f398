// Finds the profile of a call. Python describes each one once; see starloom.costs.
#pragma once

#include <deque>
#include <unordered_map>

#include "python/calls/job.hpp"

namespace starloom {

// The part of an option that the GIL guards.
struct BoundOption : Option {
    double short_s = kUnknown;  // on a device, if its calls are too short to time one by one
    int timings = 0;
};

class Profiles {
  public:
    explicit Profiles(nb::object describe) : describe_(std::move(describe)) {}

    // While some argument is unknown, the profile is provisional. `threads` is as in a Task.
    Profile& of(const Job& job, bool all_known, int threads);
    // Once the job has started and all is known, gives it the real one.
    void bind_late(Job& job, Executor& executor) {
        if (!job.description.binds_late || !job.profile) return;
        Profile& actual = of(job, true, job.threads);
        if (&actual == job.chosen_from) return;
        executor.with_engine([&](Engine& engine) {
            engine.reprofile(job, actual);
            if (job.option) job.predicted_s = job.option->predicted_s();
        });
    }

    // For `describe`. An option is (hardware, implementation, family, fixed, prior, least, joules,
    // count, mean, m2). Returns the profile's number and that of its first option.
    nb::tuple add(int64_t bytes, bool learns, double worker_watts, nb::list options);
    // These need the executor's mutex. The first says that the calls of a profile have been
    // measured on that many cores, in `wide`.
    void link(size_t profile, size_t wide, int cores) {
        CoreUse& use = profiles_.at(profile).core_use;
        if (use.wide) return;
        use = {.verdict = CoreUse::Verdict::Uses, .wide = &profiles_.at(wide), .wide_cores = cores};
    }
    Profile& at(size_t profile) { return profiles_.at(profile); }
    Contention& contention(size_t profile) { return profiles_.at(profile).contention; }
    std::vector<std::pair<uint32_t, Estimator::Update>> take_updates(bool last);
    const Moments& recent(uint32_t option) const { return options_.at(option - 1).time.recent(); }

    void close() { drop(describe_); }

  private:
    // A task with more footprints than this gets one for each range of sizes.
    static constexpr size_t kMostFootprints = 2048;
    static constexpr size_t kMostRemembered = 1 << 18;
    static constexpr size_t kMostBodies = 4096;  // beyond that, most belong to dead tasks

    Profile& describe(const Job& job, bool by_size_only, int threads);

    // The GIL guards these containers, and the executor's mutex the estimates in them.
    nb::object describe_;
    std::deque<Profile> profiles_;
    std::deque<BoundOption> options_;
    std::deque<Family> families_;
    std::unordered_map<uint64_t, Profile*> by_hash_;
    std::unordered_map<uint64_t, size_t> footprints_;  // by body
    uint64_t last_hash_ = 0;
    Profile* last_ = nullptr;
};

}  // namespace starloom
