// `auto` where all workers are alike, and only the order is left to choose.
//
// Program order keeps data in cache and few temporaries alive, so it is followed while there is
// plenty to do. The longest remaining path goes first when it could decide the makespan, or when
// ready tasks are running out. Tiny tasks are not worth ranking.
#pragma once

#include <memory>

#include "engine/policy.hpp"
#include "sched/cpu_queues.hpp"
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
        if (seconds < kTinyOnCpuS) {
            task.urgency = 0;
            return tiny_.push(task, worker);
        }
        typical_s_ = typical_s_ ? typical_s_ + (seconds - typical_s_) / 16 : seconds;
        task.urgency = urgency_of(task);
        ranked_.push(task, worker);
    }

    Task* pop(int worker) override {
        auto can_wait = [](StealingQueues& others) {
            return !others.size() || others.top_priority() < 0;
        };
        if (spilled_.size() && can_wait(tiny_) && can_wait(ranked_)) return &spilled_.pop();
        if (!ranked_.size()) return tiny_.size() ? &tiny_.pop(worker) : nullptr;
        if (tiny_.size() && tiny_.top_priority() >= ranked_.top_priority()) {
            return &tiny_.pop(worker);
        }
        if (ranked_.size() > 1) refresh();
        Task& task = ranked_.pop(worker);
        ranks_->note_start(task);
        return &task;
    }

    size_t available(int) override { return tiny_.size() + ranked_.size() + spilled_.size(); }
    int distance_to_work(int worker) override {
        return (ranked_.size() ? ranked_ : tiny_).distance_to_work(worker);
    }
    void started(Task&, int) override { ++running_; }
    void finished(Task&, int, bool) override { --running_; }

  private:
    static constexpr size_t kScarcePerWorker = 8;
    // Ranking keeps other workers from the engine, so it may take only this share of the time.
    static constexpr double kRankingShare = 0.1;
    static constexpr double kFewestVisits = 32;  // at a time, so that prefetching pays

    float urgency_of(Task& task) {
        const float rank = ranks_->rank(task);
        return scarce_ || 2 * rank >= ranks_->work_s() ? rank : 0;
    }

    // Each task that starts pays for a share of the time until the next one does. So ranks are
    // fresh while workers are idle or tasks are long, and lag when the engine is the bottleneck.
    void refresh() {
        const double earned = kRankingShare * typical_s_ / (running_ + 1) / RankSweep::kVisitS;
        credit_ += std::min(earned, 1e9);
        if (credit_ < kFewestVisits) return;
        int64_t visits = static_cast<int64_t>(std::exchange(credit_, 0));
        if (!ranked_.is_reordering()) visits = ranks_->advance(visits);
        if (ranks_->is_under_way() && !ranked_.is_reordering()) return;
        const bool scarce = ranked_.size() <= (scarce_ ? 2 : 1) * kScarcePerWorker * platform_.cpus;
        if (!ranked_.is_reordering() && (scarce != scarce_ || sweeps_ != ranks_->sweeps_ended())) {
            scarce_ = scarce;
            sweeps_ = ranks_->sweeps_ended();
            ranked_.begin_reordering();
        }
        ranked_.reorder_some(visits, [this](Task& task) { return urgency_of(task); });
    }

    const Platform& platform_;
    std::shared_ptr<RankSweep> ranks_;
    StealingQueues tiny_;
    StealingQueues ranked_;
    SpilledQueue spilled_;
    int running_ = 0;
    double typical_s_ = 0;  // of the latest ranked tasks
    double credit_ = 0;     // in visits
    uint32_t sweeps_ = 0;
    bool scarce_ = true;
};

}  // namespace starloom
