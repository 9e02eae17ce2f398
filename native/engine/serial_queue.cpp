#include "engine/serial_queue.hpp"

namespace starloom {
namespace {

constexpr double kLeastPatienceS = 2e-3;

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
    starts_[task.worker] = {now_s_, share_clock_s_, contends, contends && !is_slowed};
    on_trial_ += task.past_policy && !task.serial;
    ++interpreted_;
    contenders_ += contends;
}

void SerialQueue::note_end(const Task& task, double now_s, Usage usage) {
    advance(now_s);
    const Start start = starts_[task.worker];
    const int running = interpreted_--;
    contenders_ -= start.contends;
    on_trial_ -= task.past_policy && !task.serial;
    if (share_clock_s_ > trial_ends_s_) trial_ = Trial::None;
    if (!(task.seconds >= 0) || task.failed) return;

    Contention& contention = task.chosen_from->contention;
    const double seconds = now_s_ - start.at_s, share_s = share_clock_s_ - start.share_clock_s;
    if (!task.serial && usage.cpu_s >= 0) {
        contention.add_usage(task.seconds, usage.cpu_s, usage.sleeps, running);
    } else if (!start.contends && task.seconds < Contention::kLongS / 2) {
        contention.reconsider();
    }
    // At the start of a serial trial, tasks from before it are still running.
    const bool had_neighbours = task.serial && !contention.is_serial() && share_s < 0.9 * seconds;
    if (!start.is_sample || had_neighbours) return;

    const bool is_tried = contention.add(task.serial ? seconds : share_s, task.serial);
    if (is_tried && &contention == trial_owner_) trial_ = Trial::None;
    if (trial_ != Trial::None || !contention.wants_trial()) return;
    if (starts_.size() == 1) return contention.decide_for_one_worker();
    begin_trial(contention, contention.is_serial() ? Trial::Parallel : Trial::Serial);
}

void SerialQueue::begin_trial(Contention& owner, Trial trial) {
    trial_ = trial;
    trial_owner_ = &owner;
    trial_ends_s_ = share_clock_s_ + owner.begin_trial();
}

bool SerialQueue::give_way_if_overdue(double now_s) {
    if (!running_) return false;
    Contention& contention = running_->chosen_from->contention;
    const Start& start = starts_[running_->worker];
    const double usual_s = contention.expected_s() * (start.is_sample ? 1 : 4);
    if (now_s - start.at_s < std::max(kLeastPatienceS, 4 * usual_s)) return false;
    advance(now_s);
    running_ = nullptr;
    begin_trial(contention, Trial::Parallel);
    return true;
}

}  // namespace starloom
