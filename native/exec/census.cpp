#include "exec/census.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

namespace starloom {
namespace {

constexpr int kShownPerOrigin = 4;
constexpr size_t kMostBlockers = 8;

}  // namespace

std::optional<uint64_t> Census::progress(Executor& executor) {
    auto guard = executor.lock();
    executor.complete_graph();
    if (!executor.pending_) return {};
    return nanoseconds(executor.last_progress_);
}

Census::Who Census::who_is(Executor& executor, const Task& task) {
    if (task.on_host) return {nullptr, task.sequence, static_cast<const Hold&>(task).owner_handle};
    Who who{static_cast<const Work*>(&task), task.sequence};
    if (task.worker != kNoWorker && executor.workers_[task.worker].running == &task) {
        who.thread = executor.workers_[task.worker].thread.native_handle();
    }
    return who;
}

std::vector<Census::Entry> Census::take(Executor& executor, Origin (*origin_of)(const Work&)) {
    auto guard = executor.lock();
    executor.complete_graph();
    std::vector<const Task*> tasks;
    executor.engine_.unfinished().for_each([&](const Task& task) {
        if (!task.on_host || !static_cast<const Hold&>(task).abandoned) tasks.push_back(&task);
    });
    std::ranges::sort(tasks, {}, &Task::sequence);

    std::vector<Entry> entries;
    std::unordered_map<const Task*, size_t> shown;
    std::map<std::pair<Origin, Task::State>, std::pair<int, size_t>> count_and_last;
    for (const Task* task : tasks) {
        const bool is_early = task->state() == Task::State::CompletedEarly;  // its body still runs
        const Task::State state = is_early ? Task::State::Running : task->state();
        if (!task->on_host && state != Task::State::Running) {
            auto& [count, last] =
                count_and_last[{origin_of(*static_cast<const Work*>(task)), state}];
            if (++count > kShownPerOrigin) {
                ++entries[last].alike;
                continue;
            }
            last = entries.size();
        }
        shown[task] = entries.size();
        entries.push_back({who_is(executor, *task), state, task->worker,
                           task->option ? task->option->predicted_s() : kUnknown});
    }

    auto note = [&](const Task* waiting, const Blocker& blocker) {
        auto found = shown.find(waiting);
        if (found == shown.end()) return;
        std::vector<Blocker>& blockers = entries[found->second].blockers;
        auto same = [&](const Blocker& other) {
            return other.first.sequence == blocker.first.sequence;
        };
        if (blockers.size() < kMostBlockers && std::ranges::none_of(blockers, same)) {
            blockers.push_back(blocker);
        }
    };
    std::unordered_set<const Group*> visited;
    for (const Task* task : tasks) {
        const Who who = who_is(executor, *task);
        for (const Task* successor : task->successors) note(successor, {who});
        for (const Group* group : task->groups) {
            const Region& region = *group->region;
            if (region.commuter == task && region.waiting_commuters) {
                region.waiting_commuters->for_each([&](const Task& other) {
                    note(&other, {who, 0, *region.layout, group->mode});
                });
            }
            if (group->waiting.empty() || !visited.insert(group).second) continue;
            for (const Task* waiting : group->waiting) {
                note(waiting, {who, group->unfinished - 1, *region.layout, group->mode});
            }
        }
    }
    return entries;
}

}  // namespace starloom
