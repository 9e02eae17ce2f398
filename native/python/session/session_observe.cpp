// What a session tells Python about its tasks: records, estimates, and choices to make.
#include <nanobind/stl/vector.h>

#include "python/session/session.hpp"
#include "sched/worker_queues.hpp"

namespace starloom {

// A site is numbered when first seen, and its code is kept so that the address stays its own.
uint32_t Session::site_of(const Job& job) {
    if (!job.code) return 0;
    auto [entry, is_new] = sites_.try_emplace({job.code.ptr(), job.instruction}, sites_.size() + 1);
    const uint32_t number = entry->second;
    if (is_new) {
        site_code_.push_back(job.code);
        new_sites_.append(nb::make_tuple(number, job.code, job.instruction));
    }
    return number;
}

std::vector<Session::UndeclaredWrite> Session::undeclared_writes(const Description& description) {
    std::vector<UndeclaredWrite> found;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        const bool is_generator = node.kind == Kind::Generator;
        const bool is_inferred = node.is_written() && !node.has(kDeclared);
        if (!is_generator && !(is_inferred && (node.array() || node.is_mutable()))) continue;
        UndeclaredWrite write{
            node.array() ? layout_of(node.array()) : Layout::identity(node.identity()), {}};
        if (node.array() && write.layout.empty()) continue;
        if (!executor_->with_engine([&](Engine&) { return recorder_->is_named(write.layout); })) {
            const nb::handle state = is_generator ? node.extra : Py_None;
            nb::list naming;
            naming.append(description.name_of(i));
            naming.append(state.type());
            write.naming = naming;
        }
        found.push_back(std::move(write));
    }
    return found;
}

void Session::record(const std::vector<UndeclaredWrite>& writes, uint64_t task, bool is_awaited) {
    for (const UndeclaredWrite& write : writes) {
        const uint32_t region = executor_->with_engine(
            [&](Engine&) { return recorder_->undeclared(task, write.layout, is_awaited); });
        if (!region || !write.naming) continue;
        nb::borrow<nb::list>(write.naming).append(region);
        new_regions_.append(write.naming);
    }
}

nb::object Session::running_worker() {
    if (worker_ == kNoWorker) return nb::none();
    return nb::make_tuple(served_->object(), worker_);
}

nb::tuple Session::take_records() {
    Recorder::Buffers buffers = std::move(spare_buffers_);
    if (recorder_) usable_executor().with_engine([&](Engine&) { recorder_->exchange(buffers); });
    nb::list records;
    for (const std::vector<char>& buffer : buffers)
        records.append(nb::bytes(buffer.data(), buffer.size()));
    spare_buffers_ = std::move(buffers);
    return nb::make_tuple(records, std::exchange(new_sites_, nb::list()),
                          std::exchange(new_regions_, nb::list()));
}

nb::list Session::take_news(bool last) {
    nb::list all;
    for (const auto& [option, news] :
         usable_executor().with_engine([&](Engine&) { return profiles_.take_news(last); })) {
        const Moments& samples = news.samples;
        all.append(nb::make_tuple(option, samples.count, samples.mean, samples.m2, news.replaces));
    }
    return all;
}

nb::tuple Session::recent(uint32_t option) {
    const Moments moments =
        usable_executor().with_engine([&](Engine&) { return profiles_.recent(option); });
    return nb::make_tuple(moments.count, moments.mean, moments.m2);
}

void Session::set_probe(std::shared_ptr<Probe> probe) {
    usable_executor().with_engine([&](Engine&) { instruments_.probe = probe.get(); });
    probe_ = std::move(probe);
}

void Session::forget(const Layout& memory) {
    if (inherited()) return;
    executor_->with_engine([&](Engine& engine) {
        engine.forget(memory, [&](Region& region) {
            if (simulator_) simulator_->forget(region);
        });
        if (recorder_) recorder_->forget(memory);
    });
}

void Session::decide() {
    auto& policy = static_cast<DecidedOutside&>(*policy_);
    for (;;) {
        std::vector<double> seconds(platform_.places.size(), kUnknown), transfer_s(seconds),
            free_in_s;
        Job* job = executor_->with_engine([&](Engine&) -> Job* {
            if (policy.undecided.empty()) return nullptr;
            Task& task = *policy.undecided.front();
            policy.undecided.pop_front();
            for_each_place(task.places, [&](int place) {
                transfer_s[place] = policy.forecast().fetch(task, place).seconds;
                if (!task.profile) return;
                const Profile& profile = task.profile->resolved();
                const Option* option = profile.best(platform_.places[place].hardware);
                if (option) seconds[place] = profile.seconds(*option);
            });
            const double now = platform_.now();
            for (int worker = 0; worker < platform_.workers(); ++worker) {
                free_in_s.push_back(policy.free_at(worker, now) - now);
            }
            return static_cast<Job*>(&task);
        });
        if (!job) return;

        const int place = std::countr_zero(job->places);
        int worker = place == kHost
                         ? std::min_element(free_in_s.begin(), free_in_s.begin() + platform_.cpus) -
                               free_in_s.begin()
                         : platform_.worker_at(place);
        double priority = kNever;
        if (job->body) {
            job->refusal = exception_from([&] {
                nb::object choice = decide_(job->body->name, job->sequence, job->priority,
                                            job->places, seconds, transfer_s, free_in_s);
                worker = nb::cast<int>(choice[0]);
                priority = nb::cast<double>(choice[1]);
            });
        }
        executor_->reschedule([&] { policy.assign(*job, worker, priority); });
    }
}

}  // namespace starloom
