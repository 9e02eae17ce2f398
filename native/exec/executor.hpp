// Drives the engine with threads.
//
// One mutex guards the engine, the policy and the recorder; Policy says what is done outside it.
// The interpreter's lock may be held while taking it, never the other way round, so no Host method
// is called under it.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/engine.hpp"
#include "exec/batch.hpp"
#include "exec/bystanders.hpp"
#include "exec/recorder.hpp"
#include "exec/spreader.hpp"
#include "exec/work.hpp"

namespace starloom {

// The program's own access to data, from when it is asked for until it is released.
struct Hold : Task {
    std::thread::id owner;   // constant
    pthread_t owner_handle;  // constant
    bool abandoned = false;  // guarded by the mutex; it is released as soon as it is granted
};

// The language that tasks are written in. "Locked" means that the caller has the interpreter's
// lock.
class Host {
  public:
    // One thread's handle on the interpreter's lock. Starts and ends unlocked.
    class Interpreter {
      public:
        virtual ~Interpreter() = default;
        bool locked() const { return locked_; }
        void set_locked(bool locked) {
            if (locked == locked_) return;
            locked ? lock() : unlock();
            locked_ = locked;
        }

      private:
        virtual void lock() = 0;
        virtual void unlock() = 0;
        bool locked_ = false;  // belongs to that thread
    };

    virtual ~Host() = default;
    // Called first on each worker, and with kNoWorker on the collector.
    virtual std::unique_ptr<Interpreter> attach(int worker) = 0;
    // Entered locked on a device or if the task is interpreted; may lock and unlock as it needs.
    virtual Outcome run(Work& work, int worker, Interpreter& interpreter) = 0;
    // Both locked. `retire` is for work that finished while the lock was held anyway; `collect`
    // should retire what `Executor::take_unretired` returns.
    virtual void retire(Work& work) = 0;
    virtual void collect() = 0;
    // Locked. Looks for the end of deferred work; see `Executor::set_polling`.
    virtual void poll() {}
    // Locked. Frees the objects that this worker made and other threads have since dropped. Where
    // the interpreter needs that, each sleeping worker wakes now and then to call it.
    virtual void free_objects() {}
    virtual bool frees_objects_when_idle() const { return false; }
    // Locked. Chooses a worker for each task that the policy leaves to the host.
    virtual void decide() {}
    // Locked, in a simulation. Gives the fault of work that can't run, and runs no body.
    virtual Outcome simulate(Work&) { return {}; }
};

class Wait;

class Executor {
  public:
    struct Counts {
        uint64_t submitted = 0;
        uint64_t finished = 0;
        std::vector<uint64_t> ran;  // by place; neither cancelled nor skipped
        double makespan_s = 0;
    };

    // All that it is given must outlive it. The recorder may be null.
    Executor(Platform& platform, Policy& policy, Recorder* recorder = nullptr);
    ~Executor() { stop(); }
    // Returns once every thread has attached. Call it and `stop` without the interpreter's lock.
    // A simulation has no threads, and does not call it.
    void start(Host& host);
    void stop();

    // Returns the weight of all unfinished work. `producers` is for the recorder.
    // If `runs_at_call` is still set afterwards, the work has started as from `take_for_caller`,
    // and `accesses` must last until `finish_for_caller`.
    uint64_t submit(Work& work, std::span<const Access> accesses, std::span<Task* const> after = {},
                    const void* after_readers_of = nullptr,
                    std::span<const uint64_t> producers = {});
    // A device's worker reports here that these launches have completed. The caller must retire
    // those that stay in the list; the others are retired by the worker that is still in their
    // body.
    void complete_launches(std::vector<Work*>& launches);
    // Ends work whose outcome was deferred. True if the caller must retire it.
    bool complete_deferred(Work& work, Fault fault);
    // The program's thread calls these two to run the runtime's own tasks, such as sends, when no
    // worker may be free for them. It takes one, runs it, and hands in the outcome.
    Work* take_urgent();
    // True if the work has finished, in which case the caller must retire it.
    bool finish_urgent(Work& work, Outcome& outcome);
    // A thread of the program calls these two to run a serial task itself, in the place of a parked
    // worker. It is about to wait for `target`, or with null for all work before that number.
    Work* take_for_caller(const Task* target, uint64_t before);
    bool finish_for_caller(Work& work, Outcome& outcome);
    // While nothing is pending, a thread of the program may run a short serial call between these
    // two, which only count and time it. The first gives the worker that it stands in for, or
    // kNoWorker if it may not. `accesses` must last until the work has finished.
    int begin_quick_call(Work& work, std::span<const Access> accesses);
    // False if the call has become a task, as from `take_for_caller`. It does so if another thread
    // has had to know of it meanwhile, or else without `is_over`.
    bool end_quick_call(Work& work, bool is_over);
    // If so, the program should now wait for Wait::For::Batch.
    bool has_full_batch() const { return batch_.is_full(); }
    // A CPU worker calls this before the body of work that has more than one in `cores`, which is
    // then the number to use. It may unlock the interpreter. True if no other task is running.
    bool await_cores(Work& work, Host::Interpreter& interpreter);
    // The CPU time so far of that CPU worker, or with kNoWorker of all, and of the threads that are
    // neither workers nor bystanders. With `is_alone`, the other workers are taken to be idle.
    struct CpuTimes {
        double own_s = 0, others_s = 0;
    };
    CpuTimes cpu_times(int worker, bool is_alone = false);
    Bystanders& bystanders() { return bystanders_; }
    // Makes one idle CPU worker call `Host::poll`, and not sleep, while any work is deferred.
    void set_polling(bool wanted);
    int place_of(int worker) const { return engine_.place_of(worker); }
    // False if it has already started.
    bool cancel(Work& work);
    void cancel_unstarted();
    void expect_callbacks(Work& work);

    // Use a Wait to learn when it is granted. Releasing frees it, granted or not.
    Hold& request(std::span<const Access> accesses);
    void release(Hold& hold, bool used);
    // Lets the tasks behind granted holds go on. The holds must still be released.
    void revoke_holds(bool of_all_threads);
    bool this_thread_holds();
    // Whether it has been granted a hold that spans these bytes.
    bool this_thread_holds(const Layout& data);

    // Hands over the work that finished without the interpreter's lock, for the caller to retire.
    void take_unretired(std::vector<Work*>& into);
    size_t unretired_count() const { return unretired_count_.load(std::memory_order_relaxed); }
    void wake_collector();

    // Workers that have a task to run and are waiting for the interpreter's lock.
    int interpreter_waiters() const { return interpreter_waiters_.load(std::memory_order_relaxed); }
    uint64_t pending_weight();
    Counts counts();

    Clock::time_point now() const { return virtual_now_ ? virtual_now_() : Clock::now(); }
    // Does nothing unless it is recording.
    void record_pause(uint32_t thread, Recorder::Pause why, Clock::time_point start,
                      Clock::time_point end);

    // For calls that may give a worker something to do.
    template <class Call>
    void reschedule(Call&& call) {
        auto guard = lock();
        call();
        wake_workers();
    }
    // For engine calls that make no task ready, and for whatever else the mutex guards.
    template <class Call>
    auto with_engine(Call&& call) {
        auto guard = lock();
        engine_.unfinished().wait_until_unpinned();
        complete_graph();
        return call(engine_);
    }

  private:
    friend class Census;
    friend class Simulator;
    friend class StandIn;
    friend class Wait;
    using Lock = std::unique_lock<std::mutex>;

    struct Worker {
        std::thread thread;  // belongs to the thread that starts and stops the executor
        int place = kHost;   // constant
        clockid_t clock{};   // of its CPU time; constant
        std::atomic<bool> woken{false};
        // Guarded by the mutex.
        std::thread::id id;
        std::thread::id lender;  // its own thread, while a caller stands in for it
        std::condition_variable wakeup;
        Work* running = nullptr;
        bool parked = false;
        uint64_t watched_task = 0;  // with the next, as `review_cores` last saw them
        double watched_cpu_s = 0;
        bool has_told_policy = false;  // of this hold; it belongs to the worker's own thread
        bool has_parked = false;       // likewise
        // For the recorder. They belong to the worker's own thread.
        int64_t idle_since = 0;
        int64_t interpreter_asked = 0;
        int64_t interpreter_got = 0;
    };

    Lock lock();
    Lock lock_to_submit();
    void work(int index);
    void lock_interpreter(Worker& worker, Host::Interpreter& interpreter);
    // Both leave the interpreter locked. The first is false if there was nothing to decide.
    bool decide(Lock& guard, Worker& worker, Host::Interpreter& interpreter);
    bool plan(Lock& guard, Worker& worker);
    void poll(Lock& guard, Worker& worker, Host::Interpreter& interpreter);
    void record_pauses(int index, bool idle);
    void assign(Work& work, int index, Clock::time_point just_read);
    void note_taken(Work& work);
    // executor_serial.cpp
    bool start_at_call(Work& work, std::span<const Access> accesses);
    bool is_independent(std::span<const Access> accesses) const;
    void complete_graph() {
        if (outside_graph_) [[unlikely]]
            enter_graph();
    }
    void enter_graph();
    void borrow_worker(Work& work, std::thread::id caller = std::this_thread::get_id());
    void lend(Worker& worker, std::thread::id caller = std::this_thread::get_id());
    void take_back(Worker& worker);
    bool all_suit_stand_in() const { return pending_ == pending_for_stand_in_; }
    void add_to_batch(const Work& work);
    void end_batch();
    void note_body_starts(Work& work, Clock::time_point just_read);
    void note_body_ends(const Work& work, Clock::time_point end);
    bool has_serial_work();
    void review_serial_tasks();
    // executor_cores.cpp
    bool waits_for_cores() { return engine_.cores().holds_back(engine_.anything_ready()); }
    void review_cores();
    void review_loans();
    struct CoreReading : CpuTimes {
        Clock::time_point time;
    };
    CoreReading read_cores() { return {cpu_times(kNoWorker), Clock::now()}; }
    // executor_spill.cpp
    void claim_pages(Work& work, std::span<const Access> accesses);
    void bring_in_pages(Work& work, int worker, Host::Interpreter& interpreter);

    void review();
    Work* start_next(int index, Clock::time_point just_read = {});
    // A worker is back from the body. False if the work has not finished yet.
    bool apply_outcome(Work& work, int index, Outcome& outcome, Clock::time_point end);
    void note_finished(Work& work, Clock::time_point end, bool launched);
    void count_finished(const Work& work, Clock::time_point end);
    bool needs_poller() const { return deferred_ && polling_wanted_ && !polling_; }
    bool needs_decider() { return !deciding_ && engine_.policy().awaits_decision(); }
    Places awaits_plan() {
        return plans_unlocked_ && !deciding_ ? engine_.policy().awaits_plan() : 0;
    }
    Worker& nearest_parked();
    void mark_parked(Worker& worker);
    void unpark(Worker& worker);
    void wake(Worker& worker);
    void defer_retirement(Work& work);
    Lock lock_to_finish(Worker& worker, const Work& work);
    void unlock(Lock& guard, Worker* worker);
    void park(Lock& guard, Worker& worker, Host::Interpreter& interpreter);
    void sleep(Lock& guard, Worker& worker, Host::Interpreter& interpreter);
    void wake_workers();
    void wake_workers_and_unlock(Lock& guard, Worker* self = nullptr);
    void collect();
    void finish_hold(Hold& hold, bool used);
    void notify_waits(const Task* settled);
    void announce_attached();

    // Constant from the first task on.
    Host* host_ = nullptr;  // null in a simulation
    Recorder* const recorder_;
    std::function<Clock::time_point()> virtual_now_;
    const bool assigns_to_workers_;
    const bool plans_unlocked_;
    const int cpus_;
    const bool is_crowded_;
    Spill& spill_;
    Bystanders bystanders_;
    std::vector<Worker> workers_;
    Spreader spreader_;

    // They belong to the thread that starts and stops the executor.
    std::thread collector_;
    std::thread reviewer_;

    // The mutex guards every field from here on that is not atomic.
    // Every task writes those before the engine, so they share few cache lines.
    alignas(64) std::mutex mutex_;
    Clock::time_point just_read_;  // if set, it saves the policy a look at the clock
    int64_t event_ns_ = 0;         // when the tasks that now become ready did so, if recording
    size_t searching_ = 0;         // CPU workers that will look at the queue before they park
    size_t running_ = 0;           // tasks that have started and not finished
    SmallVector<Worker*, 8>* notify_later_ = nullptr;
    uint64_t pending_ = 0;
    uint64_t pending_for_stand_in_ = 0;
    uint64_t pending_weight_ = 0;
    Clock::time_point last_progress_;
    Counts counts_;
    std::vector<Work*> unretired_;
    std::atomic<size_t> unretired_count_{0};

    Engine engine_;
    Batch batch_;
    uint64_t serial_starts_ = 0;
    // Work that runs at its call has usually ended before anyone asks what it accesses. So the
    // engine is told only if someone does.
    Work* outside_graph_ = nullptr;
    std::span<const Access> accesses_;  // of that work
    std::thread::id
        quick_caller_;             // set if that is a quick call, of which the engine knows nothing
    bool deciding_ = false;        // or planning
    std::vector<Worker*> parked_;  // CPU workers
    std::atomic<bool> any_parked_ = false;  // a hint for those without the mutex
    size_t deferred_ = 0;
    bool polling_wanted_ = false;
    bool polling_ = false;
    std::atomic<int> interpreter_waiters_{0};
    std::atomic<int64_t> interpreter_asked_ns_{0};  // when the latest of them began to wait
    bool stopping_ = false;
    size_t attached_ = 0;
    std::condition_variable attached_wakeup_;

    std::vector<Wait*> waits_;
    std::vector<Hold*> holds_;
    uint64_t cancel_before_ = 0;  // a sequence number

    std::condition_variable collector_wakeup_;
    bool collector_idle_ = false;
    bool collection_requested_ = false;
    uint64_t collections_started_ = 0;
    uint64_t collections_ended_ = 0;

    std::condition_variable cores_wakeup_;
    int shared_threads_ = 1;
    uint64_t sequence_at_loan_ = 0;
    Clock::time_point cores_watched_at_;
    CoreReading loans_watched_;
    Clock::time_point recalled_at_;  // zero unless a recalled loan is still in use

    std::condition_variable reviewer_wakeup_;
    bool reviewer_idle_ = false;

    Clock::time_point first_submission_;
};

}  // namespace starloom
