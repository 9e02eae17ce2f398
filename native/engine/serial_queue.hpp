// Runs tasks that would only fight for the interpreter's lock one at a time, past the policy.
#pragma once

#include <vector>

#include "engine/profile.hpp"
#include "engine/ready_queue.hpp"

namespace starloom {

// Each profile's Contention says whether its tasks are serial. This queue holds those that are
// ready, and runs the trials. A trial applies to all profiles at once, since one that ran serially
// would still fight with the others, and would seem to gain nothing.
class SerialQueue {
  public:
    // What a body used, if that was read.
    struct Usage {
        double cpu_s = kUnknown;
        int sleeps = 0;
        bool blocks = false;  // see Contention::add_usage
    };

    SerialQueue(bool enabled, int cpus) : enabled_(enabled), starts_(cpus) {}

    bool is_enabled() const { return enabled_; }
    // Whether it may ever be serial, and whether it belongs in this queue now.
    bool applies_to(const Task& task) const {
        return enabled_ && task.interpreted && task.profile && task.threads <= 1 &&
               task.places == place_bit(kHost);
    }
    bool accepts(const Task& task) const {
        if (!applies_to(task) || task.is_spilled) return false;  // the policy saves it reading
        const Contention& contention = task.profile->resolved().contention;
        return contention.is_serial() || (trial_ == Trial::Serial && contention.is_candidate());
    }
    bool runs_alone(const Task& task) const { return trial_ != Trial::Parallel && accepts(task); }
    bool is_idle() const { return !size_ && !running_; }

    void push(Task& task) { ready_.push(task), ++size_; }
    size_t size() const { return size_; }
    int64_t top_priority() const { return ready_.top().priority; }
    // How many workers would be given a task.
    size_t available() const {
        return !size_ || paused ? 0 : runs_alone(*ready_.top().task) ? !running_ : size_;
    }
    Task& pop() { return --size_, ready_.pop(); }
    // The first of the next few that would run alone now and that `wanted` likes, or null.
    template <class Wanted>
    Task* pop_if(Wanted&& wanted) {
        if (!size_ || running_) return nullptr;
        SmallVector<Task*, kMostSkipped> skipped;
        Task* found = nullptr;
        const int64_t priority = top_priority();
        while (!found && size_ && skipped.size() < kMostSkipped && top_priority() == priority) {
            Task& task = pop();
            runs_alone(task) && wanted(task) ? void(found = &task) : skipped.push_back(&task);
        }
        for (Task* task : skipped) push(*task);
        return found;
    }

    // The engine calls these two for each task from this queue.
    void occupy(Task& task) {
        task.serial = runs_alone(task);
        if (task.serial) running_ = &task;
    }
    // Also for a task that has begun to wait for others.
    void vacate(const Task& task) {
        if (running_ == &task) running_ = nullptr;
    }
    const Task* running() const { return running_; }

    // A driver with a real clock calls these for each task that `applies_to`.
    void note_start(const Task& task, double now_s);
    void note_end(const Task& task, double now_s, Usage usage);
    // The program has taken the interpreter's lock from the running tasks, which spoils their
    // samples.
    void note_disturbance() { ++disturbances_; }
    bool is_on_trial() const { return trial_ != Trial::None; }
    // Lets the others run if the running task takes so long that it may be waiting for them.
    bool give_way_if_overdue(double now_s);

    bool paused = false;  // by the driver; `pop_if` still works

  private:
    enum class Trial : uint8_t { None, Serial, Parallel };
    static constexpr uint32_t kMostSkipped = 8;

    struct Start {
        double at_s;
        double share_clock_s;
        bool contends;  // it is among `contenders_`
        bool is_sample;
        uint32_t disturbances;
        const Contention* contention;  // null once it has ended
    };

    void advance(double now_s);
    void begin_trial(Contention& owner, Trial trial);
    void abandon_trial_if_lonely();
    double take_shares_of_stalled(const Contention& contention, double seconds);

    const bool enabled_;
    Trial trial_ = Trial::None;
    size_t size_ = 0;
    const Task* running_ = nullptr;
    ReadyQueue ready_;

    std::vector<Start> starts_;  // by worker
    int interpreted_ = 0;        // running tasks that `applies_to`
    int contenders_ = 0;         // those of them that are not exempt
    int on_trial_ = 0;           // those that are from this queue, but run in parallel
    double now_s_ = 0;
    double share_clock_s_ = 0;  // it runs slower by the number of contenders
    uint32_t disturbances_ = 0;
    Contention* trial_owner_ = nullptr;
    int lonely_calls_ = 0;     // in a parallel trial, less a share of the others
    double trial_ends_s_ = 0;  // on the share clock
};

}  // namespace starloom
