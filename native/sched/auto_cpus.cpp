#include "sched/auto_cpus.hpp"

namespace starloom {

// A sweep ranks the graph, and then the ready tasks are put in their new order.
void AutoOnCpus::refresh(int worker) {
    if (credit_ < kFewestVisits || ranks_->is_stopped() ||
        ranker_.load(std::memory_order_acquire) != kNoWorker)
        return;
    if (ranks_->has_slice()) credit_ += ranks_->end_slice();
    int64_t visits = static_cast<int64_t>(std::exchange(credit_, 0));
    if (!step_.is_reordering) {
        if (worker == kNoWorker) {
            visits = ranks_->advance(visits);
        } else if (ranks_->begin_slice(visits)) {
            return ranker_.store(worker, std::memory_order_relaxed);
        }
        if (ranks_->is_under_way()) return;
        const bool scarce = ranked_.size() <= (scarce_ ? 2 : 1) * kScarcePerWorker * platform_.cpus;
        if (scarce == scarce_ && sweeps_ == ranks_->sweeps_ended()) return;
        scarce_ = scarce;
        sweeps_ = ranks_->sweeps_ended();
        step_.is_reordering = step_.begins = true;
    }
    step_.visits = visits;
    step_.work_s = ranks_->work_s();
    worker == kNoWorker ? reorder() : ranker_.store(worker, std::memory_order_relaxed);
}

int64_t AutoOnCpus::top_priority(int worker) {
    int64_t top = spilled_.size() ? 0 : std::numeric_limits<int64_t>::min();
    for (ConcurrentQueues* queues : {&tiny_, &ranked_}) {
        if (queues->size()) top = std::max(top, queues->top_priority(worker));
    }
    return top;
}

// No sweep is under way, and a queued task has its rank.
void AutoOnCpus::reorder() {
    ranked_.with_queues([&](StealingQueues& queues) {
        if (std::exchange(step_.begins, false)) queues.begin_reordering();
        queues.reorder_some(
            step_.visits, [&](Task& task) { return urgency_of(task.rank, scarce_, step_.work_s); });
        step_.is_reordering = queues.is_reordering();
    });
}

// The slice comes first, since a thread that has other locks may be waiting for its tasks.
void AutoOnCpus::after_unlock(int worker) {
    if (ranker_.load(std::memory_order_relaxed) == worker) {
        step_.is_reordering ? reorder() : ranks_->visit_slice();
        ranker_.store(kNoWorker, std::memory_order_release);
    }
    tiny_.after_unlock(worker);
    ranked_.after_unlock(worker);
}

}  // namespace starloom
