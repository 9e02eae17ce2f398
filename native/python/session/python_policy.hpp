// Asks a scheduling policy that is written in Python where each ready task should run.
#pragma once

#include <nanobind/stl/vector.h>

#include "python/calls/job.hpp"
#include "python/session/core.hpp"
#include "sched/worker_queues.hpp"

namespace starloom {

class PythonPolicy {
  public:
    // `decide` is None if the session has a built-in policy, and then this is never asked.
    PythonPolicy(const Core& core, nb::object decide) : core_(core), decide_(std::move(decide)) {}
    void close() { drop(decide_); }

    void decide_all() {
        auto& policy = static_cast<DecidedOutside&>(core_.policy());
        Executor& executor = core_.executor();
        for (;;) {
            const Question question =
                executor.with_engine([&](Engine&) { return next_question(policy); });
            Job* job = question.job;
            if (!job) return;
            int worker = default_worker(question);
            double priority = kNever;
            if (job->body) {
                job->policy_error = exception_from([&] {
                    nb::object choice =
                        decide_(job->body->name, job->sequence, job->priority, job->places,
                                question.seconds, question.transfer_s, question.free_in_s);
                    worker = nb::cast<int>(choice[0]);
                    priority = nb::cast<double>(choice[1]);
                });
            }
            executor.reschedule([&] { policy.assign(*job, worker, priority); });
        }
    }

  private:
    struct Question {
        Job* job = nullptr;
        std::vector<double> seconds, transfer_s;  // by place
        std::vector<double> free_in_s;            // by worker
    };

    // It needs the executor's mutex.
    Question next_question(DecidedOutside& policy) const {
        Question question;
        if (policy.undecided.empty()) return question;
        const Platform& platform = core_.platform();
        Job& job = *(question.job = static_cast<Job*>(policy.undecided.front()));
        policy.undecided.pop_front();
        question.seconds = question.transfer_s =
            std::vector<double>(platform.places.size(), kUnknown);
        for_each_place(job.places, [&](int place) {
            question.transfer_s[place] = policy.forecast().fetch(job, place).seconds;
            if (!job.profile) return;
            const Profile& profile = job.profile->resolved();
            const Option* option = profile.best(platform.places[place].hardware);
            if (option) question.seconds[place] = profile.seconds(*option);
        });
        const double now = platform.now();
        for (int worker = 0; worker < platform.workers(); ++worker)
            question.free_in_s.push_back(policy.free_at(worker, now) - now);
        return question;
    }

    // For the runtime's own jobs, and for those about which the policy raises.
    int default_worker(const Question& question) const {
        const int place = std::countr_zero(question.job->places);
        if (place != kHost) return core_.platform().worker_at(place);
        const auto first = question.free_in_s.begin();
        return std::min_element(first, first + core_.platform().cpus) - first;
    }

    const Core& core_;
    nb::object decide_;  // guarded by the GIL
};

}  // namespace starloom
