#include "engine/backlog.hpp"

#include <algorithm>

#include "engine/frugal_order.hpp"

namespace starloom {
namespace {

// Writing this many bytes takes several times as long as working out one task's turn.
constexpr int64_t kBytesPerCredit = 8 << 10;

// A busy worker accounts for the inputs of its task, and for those that wait to be combined with
// its result in the next few steps. Counting them would leave the other workers idle.
constexpr int kStepsAhead = 3;
constexpr int kInputsPerWorker = 4;

std::vector<Task*> in_program_order(const Unfinished& unfinished) {
    std::vector<Task*> tasks;
    unfinished.for_each([&](Task& task) { tasks.push_back(&task); });
    std::ranges::sort(tasks, {}, &Task::sequence);
    return tasks;
}

}  // namespace

void Backlog::add_result(TaskKind& kind, Region* region, int64_t bytes) {
    bytes = std::min(bytes, int64_t{1} << 40);  // so that no sum overflows
    stale_ |= !std::exchange(kind.result_bytes, bytes);
    if (!region) return;
    region->result_bytes = bytes;
    results_.emplace(region->last_user, region);
    bytes_ += bytes;
    credit_ += bytes / kBytesPerCredit;
}

void Backlog::remove_result(Region& region) {
    results_.erase({region.last_user, &region});
    bytes_ -= std::exchange(region.result_bytes, 0);
    doublings_ = 0;
    stale_ |= std::exchange(stuck_, false);
}

void Backlog::review_turns(const Unfinished& unfinished) {
    if (!stale_ || stuck_ || credit_ < weight_ || !is_full()) return;
    stale_ = false;
    credit_ = 0;
    const std::vector<Task*> tasks = in_program_order(unfinished);
    const FrugalOrder order = FrugalOrder::of(tasks);
    // For a small gain, the policy's own choices are worth more.
    const FrugalOrder::Peak &ours = order.peak, &theirs = order.peak_in_program_order;
    reordered_ = theirs.bytes - ours.bytes > theirs.bytes / 4 &&
                 allowance_.exceeded_by(theirs.bytes, theirs.results - ours.results, 0);
    needed_ = ours.results;
    assign_turns(tasks, reordered_ ? order.tasks : tasks);
}

bool Backlog::restore_program_order(const Unfinished& unfinished) {
    if (!held_count_ || !std::exchange(reordered_, false)) return false;
    stuck_ = true;
    const std::vector<Task*> tasks = in_program_order(unfinished);
    assign_turns(tasks, tasks);
    return true;
}

// The tasks share out their own sequence numbers, so all that are submitted later come after them.
void Backlog::assign_turns(const std::vector<Task*>& tasks, const std::vector<Task*>& order) {
    for (size_t i = 0; i < order.size(); ++i) {
        order[i]->turn = tasks[i]->sequence;
        for (Group* group : order[i]->groups) group->region->last_user = order[i]->turn;
    }
    for (auto [turn, region] : std::exchange(results_, {})) {
        results_.emplace(region->last_user, region);
    }
    for (auto& [places, held] : held_) {
        for (auto [turn, task] : std::exchange(held.by_turn, {})) {
            held.by_turn.emplace(task->turn, task);
        }
    }
}

bool Backlog::hold_back(Task& task) {
    if (!task.expected_bytes() || task.admitted || task.cancelled || !is_full()) return false;
    if (!reordered_ && has_room_for(task)) return false;
    held_[task.places].by_turn.emplace(task.turn, &task);
    ++held_count_;
    return true;
}

// A policy is given no more than it can start, since it would not keep to their turns.
Task* Backlog::next_for(Places places) const {
    Task* next = nullptr;
    for (const auto& [theirs, held] : held_) {
        if (!(theirs & places) || held.by_turn.empty()) continue;
        if ((held.released >> doublings_) >= allowance_.workers) continue;
        Task* first = held.by_turn.begin()->second;
        if (!next || first->turn < next->turn) next = first;
    }
    return next && has_room_for(*next) ? next : nullptr;
}

Task* Backlog::release(Places places, uint64_t before) {
    Task* task = next_for(places);
    if (!task || task->turn > before) return nullptr;
    exempt(*task);
    return task;
}

bool Backlog::exempt(Task& task) {
    task.admitted = true;
    const auto held = held_.find(task.places);
    if (held == held_.end() || !held->second.by_turn.erase(task.turn)) return false;
    --held_count_;
    ++held->second.released;
    task.requeued = true;
    count_producer(task);  // or those that queue behind the consumers would add up to a burst
    return true;
}

bool Backlog::has_room_for(const Task& task) const {
    if (!is_full() || results_.begin()->first >= task.turn) return true;
    // An order that goes deep, as through a stencil, has many results whose consumers come soon.
    // Workers that follow each other through it add only a few.
    if (reordered_ && std::ssize(results_) + producing_ <= needed_ + allowance_.workers)
        return true;

    SmallVector<uint64_t, 64> served;
    int64_t excused = 0;
    for (const Task* next : running_) {
        excused += next ? kInputsPerWorker : 0;
        for (int step = 0; next && step <= kStepsAhead; ++step) {
            served.push_back(next->turn);
            next = next->successors.empty() ? nullptr : *(next->successors.end() - 1);
        }
    }
    std::ranges::sort(served);

    int64_t bytes = 0, count = 0;
    for (const auto& [last_user, region] : results_) {
        if (last_user >= task.turn) break;
        bytes += region->result_bytes;
        if (std::ranges::binary_search(served, last_user) && excused-- > 0) continue;
        const int64_t coming = producing_ * region->result_bytes;  // an estimate
        if (allowance_.exceeded_by(bytes + coming, ++count + producing_, doublings_)) return false;
    }
    return true;
}

}  // namespace starloom
