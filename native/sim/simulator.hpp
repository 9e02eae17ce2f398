// Drives an executor that has no threads, on a virtual clock. Time passes only in `step`, which
// the program calls where a real run would wait.
#pragma once

#include "exec/executor.hpp"
#include "sim/memories.hpp"
#include "sim/node_policies.hpp"

namespace starloom {

class Simulator {
  public:
    struct Settings {
        double task_overhead_s = 0;
        double noise = 0;  // relative standard deviation
        uint64_t seed = 0;
    };

    // It makes its virtual clock the platform's.
    Simulator(Platform& platform, Settings settings);
    // The policy for the engine, made of one for each node.
    std::unique_ptr<Policy> combine(std::vector<std::unique_ptr<Policy>> policies);
    // A full device's worker takes one more task and waits with it, as in a real run. Only that
    // tells a policy without costs that the device is busy.
    void take_when_full() { takes_when_full_ = true; }
    void attach(Executor& executor, Host& host);

    // Starts what can start and ends the next steps, up to a time. False if nothing more happens by
    // then. The host is called, so the interpreter must be locked.
    bool step(double until = kNever);
    // Lets the program compute for this long. It stands still while a serial task has the lock.
    void run_program(double seconds);
    // Before the program uses data itself, the driver calls `fetch` with its hold, or with null for
    // all data, and then steps until `has_fetched`.
    void fetch(const Task* hold);
    bool has_fetched();
    void keep(Region& region) { memories_.keep(region); }
    void forget(Region& region) { memories_.forget(region); }

    const Timeline& timeline() const { return timeline_; }
    // The energy of the tasks alone, beyond idle power.
    double joules() const { return joules_; }
    const std::vector<double>& busy_s() const { return busy_s_; }  // by place

  private:
    using Lock = Executor::Lock;
    struct Worker {
        StepPtr last;
        Work* taken = nullptr;  // a task that waits for room on the device
        int load = 0;
        double idle_since = 0;
    };

    void advance_to(double time);
    void dispatch(Lock& guard);
    void dispatch_node(Lock& guard, int node);
    bool start_next(Lock& guard, int worker);
    void end(const Step& step);
    bool hold_for_messages(Task& task);
    double duration(const Work& work, int place) const;
    bool moves_data() const { return platform_.devices() || platform_.nodes > 1; }

    const Platform& platform_;
    const Settings settings_;
    Timeline timeline_;
    Memories memories_;
    Executor* executor_ = nullptr;
    Host* host_ = nullptr;
    NodePolicies* cluster_ = nullptr;
    std::vector<Worker> workers_;
    Steps after_;
    Steps fetches_;
    bool takes_when_full_ = false;
    bool stepping_ = false;
    bool progressed_ = false;
    double last_end_ = 0;
    double serial_s_ = 0;    // of all serial tasks that have started
    double serial_end_ = 0;  // of the last of them
    double joules_ = 0;
    std::vector<double> busy_s_;
};

}  // namespace starloom
