// The dependency graph. It takes events (submit, take, finish) and has no threads or clock.
// The driver guards it with one lock.
#pragma once

#include <deque>
#include <functional>
#include <span>

#include "engine/backlog.hpp"
#include "engine/core_budget.hpp"
#include "engine/damage.hpp"
#include "engine/policy.hpp"
#include "engine/pool.hpp"
#include "engine/region_table.hpp"
#include "engine/serial_queue.hpp"
#include "engine/unfinished.hpp"

namespace starloom {

// What came of running a task.
struct Outcome {
    Fault fault{};                 // set if it did not write what it should have
    bool untouched = false;        // it left its data as it was, good or bad
    const void* result = nullptr;  // the identity under which other tasks use its result
    int64_t result_bytes = 0;
    bool in_flight = false;  // see TaskState, for this and the next
    bool deferred = false;
    Places retry_at = 0;  // it did not start, and needs one of these places instead
};

class Engine {
  public:
    // Both must outlive it.
    Engine(Platform& platform, Policy& policy)
        : platform_(platform),
          policy_(policy),
          regions_(platform.is_crowded()),
          backlog_(platform.workers()),
          serial_(platform.has_serial_queue, platform.cpus),
          cores_(platform.nodes, CoreBudget(platform)),
          followers_(platform.is_crowded() ? platform.workers() : 0) {
        platform.unfinished = &unfinished_;
    }

    // If set, it is told of each task that goes to the policy.
    std::function<void(Task&)> on_ready;

    // Orders the task after every conflicting access and after the tasks in `after`.
    // With `after_readers_of`, it also follows the current readers of that identity.
    void submit(Task& task, std::span<const Access> accesses, std::span<Task* const> after = {},
                const void* after_readers_of = nullptr, const RegionTable::Found* found = nullptr);
    // On a crowded platform, the driver may call these two before it takes its lock for `submit`
    // and for `finish`.
    void look_up(std::span<const Access> accesses, RegionTable::Found& found) {
        regions_.look_up(accesses, found);
        unfinished_.wait_until_unpinned();
    }
    void prefetch_to_finish(const Task& task) const;
    // And this as soon as it has the lock, since another core has just written all that is shared.
    void prefetch_shared_state() const;

    // The next task for a worker, or null. A task that reads bad data comes with its `fault` set.
    // It and a cancelled task still pass through a worker, so that all order is kept.
    Task* take(int worker);
    Task* take_urgent();
    // A serial task that `wanted` likes, even if their queue is paused.
    template <class Wanted>
    Task* take_serial(int worker, Wanted&& wanted) {
        if (!cores().room()) return nullptr;
        Task* task =
            backlog_.is_active() || !serial_goes_first() ? nullptr : serial_.pop_if(wanted);
        if (!task) return nullptr;
        task->past_policy = true;
        task->threads = 1;
        return &begin(*task, worker);
    }
    // For a serial task that follows no unfinished one: submits and starts it, past the graph.
    // Before any other task is submitted, the driver must `finish` it or give it its accesses.
    bool can_start_at_once(const Task& task) {
        return serial_.is_idle() && serial_.runs_alone(task) && cores().room() && damage_.empty() &&
               !backlog_.is_active();
    }
    void start_at_once(Task& task, int worker);
    void add_accesses(Task& started, std::span<const Access> accesses);
    // While no task is unfinished: whether a call of this profile may run without becoming one.
    bool allows_quick_call(const Profile& profile) const {
        return profile.contention.needs_no_decision() && !serial_.is_on_trial() && damage_.empty();
    }
    void record_quick_call(Profile& profile, double seconds) {
        profile.contention.note_duration(seconds);
        profile.contention.add_to_measurement(seconds);
        platform_.cost_jumps += profile.record(*profile.options[0], seconds, false);
    }
    // Whether a task with these accesses would have to wait for that one.
    static bool conflict(const Task& task, std::span<const Access> accesses);
    void finish(Task& task, int worker, const Outcome& outcome = {});
    // Frees the task's worker. The task keeps its data until a later `finish`.
    void defer(Task& task);
    // Ends a task that `finish` left in flight.
    void complete(Task& task);
    // Some thread waits for this task, so holding it back would save nothing. True if that has
    // given the policy a task.
    bool demand(Task& task);
    // The driver calls this once it knows the arguments of a running task, and so its real profile.
    void reprofile(Task& task, Profile& actual);

    // Host tasks that have become Running since the caller last emptied this list.
    std::vector<Task*>& granted() { return granted_; }

    // Called by each member of a Reduce group before it finishes. True for the last one, which
    // must combine the private copies; nobody can join the group after that.
    static bool leave_reduction(Group& group);

    // Declares all data good again.
    void clear_faults();
    // Whether an object has an unfinished or failed writer.
    bool is_unsettled(const void* identity);
    // Whether an object has any unfinished access, or a failed writer.
    bool is_in_use(const void* identity);

    const Region* find(const Layout& layout) { return regions_.find(layout); }
    std::vector<Region*> overlapping(const Layout& memory) { return regions_.overlapping(memory); }
    // Makes the tasks that are waiting now run one by one, for when their accesses turn out to be
    // incomplete.
    void keep_program_order();
    // The same for some of them. Those before `from` are in order already.
    static void run_in_order(std::vector<Task*>& waiting, uint64_t from = 0);

    // Whether an unfinished task has an argument with exactly this layout.
    bool is_needed(const Layout& layout);

    // The driver calls this when memory is freed; see RegionTable.
    void forget(const Layout& memory, const std::function<void(Region&)>& visit) {
        regions_.forget(memory, visit);
    }
    // Corrects where data is believed to be: no longer at that place, or all of it on the host
    // alone.
    void note_evicted(const Layout& layout, int place);
    void note_handed_back() { ++platform_.era; }

    // Visits each task that cannot start until this one has finished, transitive ones apart.
    static void for_each_blocked(const Task& task, const std::function<void(Task&)>& visit);

    // Notes which core a worker is on. `take` does so too.
    void locate(int worker) { platform_.topology.locate(worker); }
    int place_of(int worker) const { return platform_.place_of(worker); }
    // How many workers of that place would find a task.
    size_t available(int place = kHost) {
        const size_t tasks = (place == kHost ? serial_.available() : 0) +
                             (queued_ ? policy_.available(place) : 0) +
                             backlog_.can_release(place_bit(place));
        return place == kHost ? urgent_.size() + std::min(tasks, cores().room()) : tasks;
    }
    // The same for the tasks that the policy keeps for this worker alone.
    size_t assigned(int worker) {
        return queued_ && has_core(worker) ? policy_.assigned(worker) : 0;
    }
    bool has_work_for(int worker) { return available(place_of(worker)) || assigned(worker); }
    bool anything_ready() const {
        return queued_ || serial_.size() || !urgent_.empty() || backlog_.can_release();
    }
    Policy& policy() { return policy_; }
    bool only_interpreted_queued() const { return (queued_ || serial_.size()) && !queued_native_; }
    Backlog& backlog() { return backlog_; }
    SerialQueue& serial() { return serial_; }
    // Of that worker's node.
    CoreBudget& cores(int worker = 0) {
        return cores_[platform_.nodes > 1 ? worker / platform_.node_workers() : 0];
    }
    // The ready tasks that could run beside this one. Serial ones need a single core between them.
    size_t rivals_of(const Task& task) const { return queued_ + (!task.serial && serial_.size()); }
    const Unfinished& unfinished() const { return unfinished_; }
    uint64_t next_sequence() const { return next_sequence_; }
    size_t region_count() const { return regions_.size(); }
    size_t mark_count() const { return damage_.size(); }

  private:
    // A task with many edges fills the window faster, which bounds their memory and search time.
    static constexpr uint32_t kEdgesPerWeight = 16;

    void add(Task& task);
    void wait_for_conflicts(Task& task, Region& region, const Access& access);
    void join_group(Task& task, Region& region, const Access& access);
    void leave_group(Group& group, int worker);
    void satisfy(Task& task, int worker);
    void make_ready(Task& task, int worker);
    void enqueue(Task& task, int worker);
    bool serial_goes_first() const {
        return serial_.size() && (!queued_ || serial_.top_priority() >= highest_queued_);
    }
    bool has_core(int worker) { return place_of(worker) != kHost || cores(worker).room(); }
    Task* dequeue(int worker);
    Task& begin(Task& task, int worker);
    Task* dequeue_past_backlog(int worker);
    bool claim_commuted_regions(Task& task);
    void release_commuted_regions(Task& task, int worker);
    void start(Task& task);
    void prefetch_after(const Task& task) const;
    void note_followers(const Task& task, int worker);
    void choose_option(Task& task, Profile& profile);
    void record_cost(Task& task);
    void free_worker(Task& task, bool in_flight);
    void end(Task& task, int worker);
    void record_damage(const Task& task, const Fault& fault);

    Platform& platform_;
    Policy& policy_;
    RegionTable regions_;
    Unfinished unfinished_;
    Backlog backlog_;
    SerialQueue serial_;
    std::vector<CoreBudget> cores_;  // by node
    Pool<Group> groups_;
    Damage damage_;
    std::deque<Task*> urgent_;
    std::vector<Task*> granted_;
    // By worker, on a crowded platform: some tasks that were waiting for its task as that started.
    struct alignas(64) Followers {
        const Task* tasks[7];
        int count = 0;
    };
    std::vector<Followers> followers_;
    uint64_t next_sequence_ = 1;
    uint64_t ordered_until_ = 0;  // by `keep_program_order`
    size_t under_way_ = 0;        // on a worker, or in flight
    size_t queued_ = 0;           // in the policy
    int64_t highest_queued_ = 0;  // no task in the policy has a higher priority
    size_t queued_native_ = 0;    // those that a CPU could run without the interpreter
};

}  // namespace starloom
