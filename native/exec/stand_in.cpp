#include "exec/stand_in.hpp"

namespace starloom {
namespace {

// After these, two switches of threads no longer matter. The program also has signals to handle.
constexpr Seconds kLongestIdle{300e-6};
constexpr Seconds kLongestStandIn{20e-3};

}  // namespace

StandIn::StandIn(Executor& executor) : executor_(executor) {
    const auto guard = executor.lock();
    if (executor.parked_.empty() || !executor.all_suit_stand_in() || executor.stopping_) return;
    // Always the same one if it can, so that its tiles are in this core's cache.
    worker_ = *std::ranges::min_element(executor.parked_);
    executor.lend(*worker_);
    executor.engine_.locate(worker_ - executor.workers_.data());
}

StandIn::~StandIn() {
    if (!worker_) return;
    auto guard = executor_.lock();
    executor_.take_back(*worker_);
    executor_.wake_workers_and_unlock(guard);
}

bool StandIn::work_during(const Wait& wait, void (*run)(Work&)) {
    const int index = worker_ - executor_.workers_.data();
    Clock::time_point now = Clock::now(), busy_until = now;
    auto guard = executor_.lock();
    while (!wait.done_ && executor_.all_suit_stand_in() && now - began_ < kLongestStandIn &&
           now - busy_until < kLongestIdle) {
        Work* work = executor_.start_next(index);
        const size_t finished = executor_.unretired_count();
        executor_.wake_workers_and_unlock(guard);
        if (work) run(*work);
        while (!work && executor_.unretired_count() == finished &&
               Clock::now() - busy_until < kLongestIdle)
            std::this_thread::yield();
        now = Clock::now();
        guard = executor_.lock();
        if (!work) continue;
        Outcome outcome;
        executor_.apply_outcome(*work, index, outcome, busy_until = now);
        executor_.defer_retirement(*work);
    }
    return wait.done_;
}

}  // namespace starloom
