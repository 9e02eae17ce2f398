// The native side of one open sl.Runtime.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "exec/stopwatch.hpp"
#include "exec/wait.hpp"
#include "python/arguments/pending_writes.hpp"
#include "python/arguments/reductions.hpp"
#include "python/calls/contexts.hpp"
#include "python/calls/profiles.hpp"
#include "python/devices.hpp"
#include "python/session/buffers.hpp"
#include "python/session/gil_sharing.hpp"
#include "python/session/lifetimes.hpp"
#include "sim/simulator.hpp"

namespace starloom {

// The program's own access to some data, until it is released or dropped.
class Lease {
  public:
    // A checked lease refuses misuse and has a value. An unchecked Out hands the data back as it
    // is.
    Lease(Session& session, nb::handle data, const Parameter& parameter, bool checked,
          std::optional<double> timeout_s = {}, nb::handle stand_ins = {});
    ~Lease() {
        Locked lock;
        release();
    }
    void release();

    nb::object value;
    nb::list arrays;  // every array and resident in the data

  private:
    Session& session_;
    nb::object session_object_;
    Job::Owner references_;
    Hold* hold_ = nullptr;
    bool used_ = false;
};

class Session final : public Host {
  public:
    // session.cpp: opening, closing and waiting.
    explicit Session(nb::handle setup);
    ~Session() override;
    // Makes it active in this thread and, if `shared`, in threads with no runtime of their own.
    void open(nb::handle self, bool shared);
    void close(bool cancel, bool at_exit);
    // Where this thread's calls go; null if they run inline.
    static Session* active();
    static void note_fork() { ++fork_generation_; }

    nb::handle object() const { return self_; }
    bool inherited() const { return generation_ != fork_generation_; }
    bool closed() const { return closed_; }
    bool interrupted_twice() const { return interrupted_twice_; }
    bool runs_this_thread() const { return served_ == this || that_started_this_thread() == this; }
    // The open session in one of whose bodies this thread was started; see
    // starloom.runtime.body_threads.
    static Session* that_started_this_thread();
    // The Python object of the session whose body this thread is in, or None.
    static nb::object for_new_thread();
    // For one that is not shared. It rests as no thread's, and then becomes this thread's.
    void set_resting(bool resting);
    bool opened_by_this_thread() const {
        return opener_ == std::this_thread::get_id() && !inherited();
    }
    // Raises in a forked child, where the workers are gone and the mutex may be locked for good.
    Executor& usable_executor();

    // Raises on a timeout, a deadlock or a signal. Ctrl-C also stops all unstarted tasks.
    void block(Wait& wait, std::optional<double> timeout_s = {});
    void drain();
    void wait_for_callbacks();
    void forgive();
    void wait_for_writers(nb::handle value, std::optional<double> timeout_s);
    nb::object take_failure();
    nb::list failed_futures() const;
    size_t failure_count() const { return failures_.size(); }
    // The program has been given the failure with this cause, or an error that follows from it.
    void mark_seen(PyObject* cause);
    void forget_failure(PyObject* cause);
    // The future of the unseen failure with this cause, or None.
    nb::object failed_with(PyObject* cause) const;

    // session_submit.cpp: the submitting side.
    // Returns the future, or null if the runtime has closed.
    nb::object submit(const Call& call, int attempt = 0);
    void cancel(Future& future);
    void expose(Future& future);
    bool is_unsettled(nb::handle object);
    bool is_in_use(nb::handle object);

    // session_strays.cpp
    PendingWrites& pending_writes() { return pending_writes_; }
    // The job has put this list of values where tasks will find them by that identity. Returns
    // whether the waiting tasks had to be put in program order.
    bool note_strays(const Job& job, const void* identity, nb::handle values, bool may_be_written);
    void wait_for_strays();
    // Waits for the tasks that may change what its holders hold, and returns whether there were
    // any to wait for. Arrays of objects count only `with_arrays`, since it can't tell for those.
    bool wait_for_holders(const Description& description, bool with_arrays);

    // session_run.cpp: the workers' side.
    std::unique_ptr<Interpreter> attach(int worker) override;
    Outcome run(Work& work, int worker, Interpreter& interpreter) override;
    void retire(Work& work) override;
    void collect() override;
    void tidy() override;
    bool wants_tidying() const override;
    void retire_finished();
    Contexts& contexts() { return contexts_; }

    // session_launch.cpp: accelerators.
    // A token is what the device worker's `end` was given, and `error` an exception or None.
    // `seconds` is the first job's time if that was taken, and `typical` whether to learn from it.
    void land(nb::list tokens, nb::handle error, double seconds, bool typical);
    // Brings to the host what the future's task wrote on a device.
    void show_writes(Future& future);
    const Devices& devices() const { return devices_; }

    // session_observe.cpp: models, traces, and policies written in Python.
    Profiles& profiles() { return profiles_; }
    nb::tuple take_records();
    nb::list take_news(bool last);
    nb::tuple recent(uint32_t option);
    // Call it before the first task.
    void set_probe(std::shared_ptr<Probe> probe);
    void decide() override;
    // For what the program itself asks for, which a replay has to ask for too.
    template <class Call>
    void record(Call&& call) {
        if (!recorder_ || !recorder_->position || closed_ || served_ || inherited()) return;
        executor_->with_engine([&](Engine& engine) { call(*recorder_, engine); });
    }

    // session_simulate.cpp: the virtual clock.
    const Simulator* simulator() const { return simulator_.get(); }
    // Brings a hold's data, or with null all data, to the host. Does nothing in a real run.
    void simulate_fetch(const Task* hold);
    void expect_callbacks() { has_callbacks_ = true; }
    // Lets the program's time pass, and sets what the next task takes at these places.
    void replay(double pause_s, Places places, double seconds);
    // Makes these pairs of arrays overlap, wherever they are, until they are freed.
    void overlap(nb::list arrays, nb::list pairs);
    Outcome pretend(Work& work) override;

    // session_defer.cpp: what a layer over several processes needs; see starloom.runtime.cluster.
    // Keeps the job that this thread is running unfinished, and returns its future.
    static nb::object defer();
    static void resume(Future& future, nb::handle error, nb::handle result, nb::handle cause);
    // The session and number of the worker that this thread is, or None.
    static nb::object running_worker();
    static uint64_t running_id() { return running_ ? running_->sequence : 0; }
    // Runs the internal jobs that are ready, on this thread. Returns how many.
    size_t run_internal();
    void set_poll(nb::object poll);
    void poll() override;
    nb::object router;          // gets every call, if set
    nb::object before_outcome;  // if set, gets a future that the program asks for, and the timeout
    nb::object on_seen;     // if set, gets the cause of a failure that the program has been given
    nb::object on_inquiry;  // if set, called before the program learns how a task stands

  private:
    class Thread;
    static constexpr Seconds kSignalInterval{0.02};

    // One turn of a wait. Returns whether it is over.
    bool take_turn(Wait& wait, Seconds longest, bool has_timeout = false);
    void stop_unstarted();
    void wait_until_closed();
    void make_room();
    bool may_block_submitter();
    void submit_bridge(Future& future, bool for_writers);
    Outcome run_locked(Job& job, int worker);
    void bind_profile(Job& job);
    uint32_t site_of(const Job& job);
    // A write that follows from a body's code or from a generator, and not from a mode.
    struct UndeclaredWrite {
        Layout layout;
        nb::object naming;  // null if the trace has its name already
    };
    std::vector<UndeclaredWrite> undeclared_writes(const Description& description);
    // It runs no Python code.
    void record(const std::vector<UndeclaredWrite>& writes, uint64_t task, bool is_awaited);
    void forget(const Layout& memory);
    void simulate_until(const std::function<bool()>& done);
    void prepare_simulated(Job& job);
    nb::list generators_of(const Job& job) const;
    void note_device_times(std::span<Work* const> jobs, double first_s);
    void launch(Job& job, int place, Outcome& outcome);
    void trim_heaps(int64_t result_bytes);
    void fail(Job& job, nb::handle exception);
    void retire_all(const std::vector<Work*>& finished);
    void announce(Job& job);
    void limit_library_threads(Py_ssize_t& modules_seen);

    static inline int fork_generation_ = 0;
    static inline thread_local Session* served_ = nullptr;  // by this worker or collector

    static inline thread_local int worker_ = kNoWorker;
    static inline thread_local Job* running_ = nullptr;  // by this CPU worker, with the GIL

    const int generation_ = fork_generation_;
    nb::handle self_;
    nb::object limit_threads_;
    nb::object poll_;
    std::thread::id opener_;
    std::thread::id closer_;
    bool shared_ = false;
    bool closed_ = false;
    bool interrupted_twice_ = false;

    const uint64_t window_;
    int window_stretch_ = 0;
    int buffer_stretch_ = 0;
    int64_t bytes_since_trim_ = 0;
    Platform platform_;
    Devices devices_;
    Profiles profiles_;
    Buffers buffers_;
    Contexts contexts_;
    GilSharing gil_sharing_;
    Reductions reductions_;
    PendingWrites pending_writes_;
    std::vector<Py_ssize_t> modules_seen_;  // per worker, then one for submitters

    std::map<uint64_t, nb::object> failures_;  // futures, unseen, by sequence number
    std::unordered_map<PyObject*, uint64_t> failures_by_cause_;
    std::deque<nb::object> callbacks_due_;  // futures
    bool calling_back_ = false;

    std::unique_ptr<Recorder> recorder_;
    Recorder::Buffers spare_buffers_;
    std::map<std::pair<PyObject*, int>, uint32_t> sites_;
    std::vector<nb::object> site_code_;
    nb::list new_sites_;
    nb::list new_regions_;
    std::vector<int64_t> device_busy_until_;  // by place
    std::shared_ptr<Lifetimes> lifetimes_;
    std::shared_ptr<Probe> probe_;
    Instruments instruments_;
    nb::object decide_;

    std::unique_ptr<Simulator> simulator_;
    bool has_callbacks_ = false;
    Places replayed_on_ = 0;
    float replayed_s_ = kUnknown;

    std::unique_ptr<Policy> policy_;
    std::unique_ptr<Executor> executor_;
};

}  // namespace starloom
