// `auto` where all workers are alike, and only the order is left to choose.
//
// Program order keeps data in cache and few temporaries alive, so it is followed while there is
// plenty to do. The longest remaining path goes first when it could decide the makespan, or when
// ready tasks are running out. Tiny tasks are not worth ranking.
#pragma once

#include <atomic>
#include <memory>

#include "engine/policy.hpp"
#include "sched/concurrent_queues.hpp"
#include "sched/rank_sweep.hpp"
#include "sched/spilled_queue.hpp"

namespace starloom {

constexpr double kTinyOnCpuS = 30e-6;

class AutoOnCpus final : public Policy {
  public:
    AutoOnCpus(const Platform& platform, std::shared_ptr<RankSweep> ranks)
        : platform_(platform),
          ranks_(std::move(ranks)),
          tiny_(platform),
          ranked_(platform),
          spilled_(platform) {}

    void push(Task& task, int worker) override {
        if (task.is_spilled && !task.priority) return spilled_.push(task);
        const double seconds = platform_.workers() == 1 ? 0 : platform_.seconds(task, kHost);
        if (seconds < kTinyOnCpuS || task.home >= 0 || ranks_->is_stopped()) {
            task.urgency = 0;
            return tiny_.push(task, worker);
        }
        typical_s_ = typical_s_ ? typical_s_ + (seconds - typical_s_) / 16 : seconds;
        task.urgency = urgency_of(ranks_->rank(task), scarce_, ranks_->work_s());
        ranked_.push(task, worker);
    }

    Task* pop(int worker) override {
        auto can_wait = [&](ConcurrentQueues& others) {
            return !others.size() || others.top_priority(worker) < 0;
        };
        if (spilled_.size() && can_wait(tiny_) && can_wait(ranked_)) return &spilled_.pop();
        if (!ranked_.size()) return tiny_.size() ? &tiny_.pop(worker) : nullptr;
        if (tiny_.size() && tiny_.top_priority(worker) >= ranked_.top_priority(worker)) {
            return &tiny_.pop(worker);
        }
        if (ranked_.size() > 1) {
            earn_credit();
            if (!ranked_.is_open(worker)) refresh(kNoWorker);
        }
        Task& task = ranked_.pop(worker);
        ranks_->note_start(task);
        return &task;
    }

    void before_lock(int worker) override {
        tiny_.before_lock(worker), ranked_.before_lock(worker);
    }
    void before_unlock(int worker) override {
        tiny_.before_unlock(worker), ranked_.before_unlock(worker);
        if (ranked_.size() > 1) refresh(worker);
    }
    void after_unlock(int worker) override;

    // Leaves the tasks' ranks to someone else, once no worker is using them.
    void stop_ranking() {
        while (ranker_.load(std::memory_order_acquire) != kNoWorker) std::this_thread::yield();
        ranks_->stop();
    }
    // One of the first unranked tasks, for a device. It may find none.
    Task* steal() { return tiny_.steal(); }

    size_t size() const { return tiny_.size() + ranked_.size() + spilled_.size(); }
    size_t available(int) override { return size(); }
    int64_t top_priority(int worker);
    int distance_to_work(int worker) override {
        return (ranked_.size() ? ranked_ : tiny_).distance_to_work(worker);
    }
    void started(Task&, int) override { ++running_; }
    void finished(Task&, int, bool) override { --running_; }

  private:
    static constexpr size_t kScarcePerWorker = 8;
    // Ranking keeps other threads from the tasks, so it may take only this share of the time.
    static constexpr double kRankingShare = 0.1;
    static constexpr double kFewestVisits = 32;  // at a time, so that prefetching pays

    static float urgency_of(float rank, bool scarce, double work_s) {
        return scarce || 2 * rank >= work_s ? rank : 0;
    }
    // Each task that starts pays for a share of the time until the next one does. So ranks are
    // fresh while workers are idle or tasks are long, and lag when the engine is the bottleneck.
    void earn_credit() {
        credit_ += std::min(kRankingShare * typical_s_ / (running_ + 1) / RankSweep::kVisitS, 1e9);
    }
    // With a worker, it leaves the work to that one's `after_unlock`.
    void refresh(int worker);
    void reorder();

    const Platform& platform_;
    std::shared_ptr<RankSweep> ranks_;
    ConcurrentQueues tiny_;
    ConcurrentQueues ranked_;
    SpilledQueue spilled_;
    int running_ = 0;
    double typical_s_ = 0;  // of the latest ranked tasks
    double credit_ = 0;     // in visits
    uint32_t sweeps_ = 0;
    bool scarce_ = true;

    // The one worker that is ranking outside the lock, or kNoWorker. It owns `step_` meanwhile.
    alignas(64) std::atomic<int> ranker_ = kNoWorker;
    struct {
        bool is_reordering = false;  // over several steps
        bool begins = false;
        int64_t visits = 0;
        double work_s = 0;
    } step_;
};

}  // namespace starloom
