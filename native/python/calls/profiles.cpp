#include "python/calls/profiles.hpp"

#include <nanobind/stl/tuple.h>

#include <bit>

#include "python/arguments/inspection.hpp"
#include "python/calls/digest.hpp"

namespace starloom {
namespace {

// Four steps for each doubling.
uint64_t size_range(double bytes) { return std::llround(4 * std::log2(bytes + 1)); }

}  // namespace

Profile& Profiles::of(const Job& job, bool all_known, int threads) {
    Digest digest;
    const uint64_t call =
        ((job.body->id << 12 | (job.pinned_implementation + 1)) << kKindCount | job.kinds) << 1 |
        all_known | uint64_t(threads) << 52;
    digest.add(call);
    const Description& description = job.current();
    description.for_each_argument_array([&](const Node& node) { digest.add(node.array()); });
    for (size_t i = 0; i < job.plan->parameters.size(); ++i) {
        if (!job.plan->parameters[i].in_footprint) continue;
        const nb::handle number = description.resolved(i);
        const double value = as_array(number) ? 0 : PyFloat_AsDouble(number.ptr());
        PyErr_Clear();  // Python says what is wrong with it
        digest.add(std::bit_cast<uint64_t>(value));
    }
    if (digest.hash == last_hash_ && last_) return *last_;

    auto known = by_hash_.find(digest.hash);
    if (known == by_hash_.end()) {
        if (by_hash_.size() > kMostRemembered || footprints_.size() > kMostBodies)
            by_hash_ = {}, footprints_ = {};
        const bool by_size_only = ++footprints_[call] > kMostFootprints;
        if (by_size_only) {
            digest.hash = 0;
            digest.add(~call);
            digest.add(size_range(digest.bytes));
            known = by_hash_.find(digest.hash);
        }
        if (!by_size_only || known == by_hash_.end()) {
            Profile& profile =
                all_known ? describe(job, by_size_only, threads) : profiles_.emplace_back();
            known = by_hash_.emplace(digest.hash, &profile).first;
        }
    }
    last_hash_ = digest.hash;
    return *(last_ = known->second);
}

Profile& Profiles::describe(const Job& job, bool by_size_only, int threads) {
    const nb::object sizes = sizes_of(job.current(), job.plan->parameters.size());
    nb::object describe = describe_;
    if (!describe) return profiles_.emplace_back();  // it has just closed, and will refuse the job
    nb::object number = describe(task_of({nb::inst_ptr<Callable>(job.callable), job.callable}),
                                 job.plan->description, sizes, job.kinds, job.pinned_implementation,
                                 by_size_only, threads);
    return profiles_.at(nb::cast<size_t>(number));
}

nb::tuple Profiles::add(int64_t bytes, bool learns, double worker_watts, nb::list options) {
    using Fields =
        std::tuple<int, int, size_t, bool, double, double, double, double, double, double>;
    std::vector<Fields> described;  // first, so that no other thread gets in between the numbers
    for (nb::handle fields : options) described.push_back(nb::cast<Fields>(fields));
    const size_t number = profiles_.size(), first = options_.size() + 1;
    Profile& profile = profiles_.emplace_back();
    profile.bytes = bytes;
    profile.learns = learns;
    profile.worker_watts = worker_watts;
    for (const Fields& fields : described) {
        const auto [hardware, implementation, family, fixed, prior, least, joules, count, mean,
                    m2] = fields;
        while (families_.size() <= family) families_.emplace_back();
        Option& option = options_.emplace_back();
        option.id = options_.size();
        option.hardware = hardware;
        option.implementation = implementation;
        option.family = &families_[family];
        option.fixed = fixed;
        option.prior_s = prior;
        option.least_s = least;
        option.joules = joules;
        option.stored = count > 0;
        option.time.seed({count, mean, m2});
        profile.options.push_back(&option);
    }
    return nb::make_tuple(number, first);
}

std::vector<std::pair<uint32_t, Estimator::Update>> Profiles::take_updates(bool last) {
    std::vector<std::pair<uint32_t, Estimator::Update>> all;
    for (Option& option : options_) {
        const Estimator::Update update = option.time.take_updates(last);
        if (update.samples.count > 0) all.emplace_back(option.id, update);
    }
    return all;
}

}  // namespace starloom
