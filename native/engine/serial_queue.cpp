#include "engine/serial_queue.hpp"

#include <utility>

namespace starloom {
namespace {

constexpr double kLeastPatienceS = 2e-3;
constexpr int kMostLonelyCalls = 8;

}  // namespace

void SerialQueue::advance(double now_s) {
    if (now_s <= now_s_) return;  // workers read the clock before they take the mutex
    if (contenders_) share_clock_s_ += (now_s - now_s_) / contenders_;
    now_s_ = now_s;
}

void SerialQueue::note_start(const Task& task, double now_s) {
    advance(now_s);
    const bool contends = task.chosen_from->contention.verdict() != Contention::Verdict::Exempt;
    // After a parallel trial, its last tasks still slow the first serial one down.
    const bool is_slowed = task.serial && on_trial_;
    starts_[task.worker] = {now_s_,        share_clock_s_,
                            contends,      contends && !is_slowed,
                            disturbances_, &task.chosen_from->contention};
    on_trial_ += task.past_policy && !task.serial;
    ++interpreted_;
    contenders_ += contends;
}

void SerialQueue::note_end(const Task& task, double now_s, Usage usage) {
    advance(now_s);
    const Start start = starts_[task.worker];
    starts_[task.worker].contention = nullptr;
    const int running = interpreted_--;
    contenders_ -= start.contends;
    on_trial_ -= task.past_policy && !task.serial;
    if (share_clock_s_ > trial_ends_s_) trial_ = Trial::None;
    if (trial_ == Trial::Parallel) abandon_trial_if_lonely();
    if (!(task.seconds >= 0) || task.failed) return;

    Contention& contention = task.chosen_from->contention;
    contention.note_duration(task.seconds);
    const double seconds = now_s_ - start.at_s, share_s = share_clock_s_ - start.share_clock_s;
    if (!task.serial && usage.cpu_s >= 0) {
        contention.add_usage(task.seconds, usage.cpu_s, usage.sleeps, running, usage.blocks);
    } else if (!start.contends && task.seconds < Contention::kLongS / 2) {
        contention.reconsider();
    }
    // At the start of a serial trial, tasks from before it are still running.
    const bool had_neighbours = task.serial && !contention.is_serial() && share_s < 0.9 * seconds;
    // A program that never stops submitting must not keep a profile from its first verdict.
    const bool is_disturbed =
        start.disturbances != disturbances_ && (task.serial || contention.has_verdict());
    if (!start.is_sample || had_neighbours || is_disturbed) return;

    const bool is_last = !task.serial && contention.is_last_sample(share_s);
    const double stalled_s = is_last ? take_shares_of_stalled(contention, seconds) : 0;
    const bool is_tried = contention.add(task.serial ? seconds : share_s + stalled_s, task.serial);
    if (is_tried && &contention == trial_owner_) trial_ = Trial::None;
    if (trial_ != Trial::None || !contention.wants_trial()) return;
    if (starts_.size() == 1) return contention.decide_for_one_worker();
    begin_trial(contention, contention.is_serial() ? Trial::Parallel : Trial::Serial);
}

// A call that has waited for the lock while many others ran has halved their shares. Without its
// own, the measurement would show a gain that is not there.
double SerialQueue::take_shares_of_stalled(const Contention& contention, double seconds) {
    double total_s = 0;
    for (Start& start : starts_) {
        if (start.contention == &contention && start.contends && now_s_ - start.at_s > 4 * seconds)
            total_s += share_clock_s_ - std::exchange(start.share_clock_s, share_clock_s_);
    }
    return total_s;
}

void SerialQueue::begin_trial(Contention& owner, Trial trial) {
    trial_ = trial;
    trial_owner_ = &owner;
    lonely_calls_ = 0;
    trial_ends_s_ = share_clock_s_ + owner.begin_trial();
}

// Calls that form a chain can't gain, and each would cost the program two switches of threads.
void SerialQueue::abandon_trial_if_lonely() {
    lonely_calls_ = interpreted_ || size_ ? std::max(lonely_calls_ - 1, 0) : lonely_calls_ + 3;
    if (lonely_calls_ < 3 * kMostLonelyCalls) return;
    trial_owner_->abandon_trial();
    trial_ = Trial::None;
}

bool SerialQueue::give_way_if_overdue(double now_s) {
    if (!running_) return false;
    Contention& contention = running_->chosen_from->contention;
    const Start& start = starts_[running_->worker];
    const bool is_slowed = !start.is_sample || start.disturbances != disturbances_;
    const double usual_s = contention.expected_s() * (is_slowed ? 4 : 1);
    if (now_s - start.at_s < std::max(kLeastPatienceS, 4 * usual_s)) return false;
    advance(now_s);
    running_ = nullptr;
    begin_trial(contention, Trial::Parallel);
    return true;
}

}  // namespace starloom
