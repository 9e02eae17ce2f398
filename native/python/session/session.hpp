// The native side of one open sl.Runtime. It puts the parts together, submits calls, and closes.
#pragma once

#include "python/calls/contexts.hpp"
#include "python/session/back_pressure.hpp"
#include "python/session/quick_calls.hpp"

namespace starloom {

class Claims;

// The functions through which a layer over several processes follows the program. Each may be null.
struct ClusterHooks {
    nb::object router;          // gets every call
    nb::object before_outcome;  // gets a future that the program asks for, and the timeout
    nb::object on_inquiry;      // is called before the program learns how a task stands
};

class Session {
  public:
    // `setup` is a starloom._core.setup.Setup.
    explicit Session(nb::handle setup);
    ~Session();
    void close(bool cancel, bool at_exit);

    // Returns the future, or null if the runtime has closed. The caller keeps the session alive.
    nb::object submit(const Call& call);
    void cancel(Future& future);
    // The program is about to get the future's value, and so to reach that memory directly.
    void expose(Future& future);

    // Before a wait with no timeout. `take` calls Executor::take_for_caller.
    void help(const std::function<Work*()>& take);
    // Waits for the tasks that have been submitted so far.
    void wait_for_submitted();
    // The same, when the program asks for it. It also waits for their callbacks.
    void drain();
    // The program has all its data back: none of it is bad any more, or on a device.
    void hand_back();

    nb::handle object() const { return activation_.object(); }
    const Core& core() const { return core_; }
    Activation& activation() { return activation_; }
    const Devices& devices() const { return devices_; }
    Profiles& profiles() { return profiles_; }
    Contexts& contexts() { return contexts_; }
    PendingWrites& pending_writes() { return arguments_.writes; }
    MovedData& moved_data() { return arguments_.moved; }
    Failures& failures() { return failures_; }
    Recording& recording() { return recording_; }
    Retirement& retirement() { return retirement_; }
    Simulation* simulation() { return simulation_.get(); }  // null in a real run
    Waiter& waiter() { return waiter_; }
    Runner& runner() { return runner_; }
    ClusterHooks& cluster() { return cluster_; }

  private:
    void finish_all_calls(bool cancel, bool at_exit);
    void wait_while_closing();
    // The steps of `submit`.
    [[gnu::noinline]] nb::object submit_task(const Call& call, int attempt = 0);
    void choose_places(Job& job, const Call& call, const Claims& claims);
    void prepare_to_run(Job& job, const Call& call);
    uint64_t enqueue(Job::Owner job, Future& future, const Claims& claims);
    bool caller_may_help();
    void run_at_call(Job& job);
    void submit_barrier(Future& future, bool for_writers);

    // Each part uses only those before it, and says what guards its fields.
    Core core_;
    Activation activation_;
    Devices devices_;
    Profiles profiles_;
    Contexts contexts_;
    PendingArguments arguments_;
    Failures failures_;
    Recording recording_;
    Retirement retirement_;
    const std::unique_ptr<Simulation> simulation_;
    Waiter waiter_;
    BackPressure back_pressure_;
    Runner runner_;
    QuickCalls quick_calls_;

    // Guarded by the GIL.
    ClusterHooks cluster_;
    std::thread::id closer_;  // if set, other threads' calls wait until this one has closed it
};

}  // namespace starloom
