#include "python/session/session.hpp"

#include "python/arrays/bind.hpp"

namespace starloom {

Session::Session(nb::handle setup)
    : core_(setup),
      activation_(*this, core_),
      devices_(setup),
      profiles_(setup.attr("describe")),
      arguments_(core_.platform().workers()),
      recording_(core_, nb::cast<bool>(setup.attr("traces"))),
      retirement_(core_.executor(), arguments_),
      simulation_(core_.simulator() ? std::make_unique<Simulation>(core_, retirement_,
                                                                   !setup.attr("decide").is_none())
                                    : nullptr),
      waiter_(core_, retirement_, simulation_.get()),
      back_pressure_(core_, waiter_, retirement_, arguments_.buffers,
                     nb::cast<uint64_t>(setup.attr("window"))),
      runner_({core_, activation_, devices_, profiles_, arguments_, failures_, retirement_,
               back_pressure_.gil_sharing(), recording_.instruments()},
              setup),
      quick_calls_(*this, contexts_, runner_) {
    if (simulation_) {
        core_.simulator()->attach(core_.executor(), runner_);
        return;
    }
    hook("watch_thread_starts")();
    for (nb::handle id : hook("running_threads")())
        core_.executor().bystanders().add(nb::cast<int>(id));
    runner_.thread_limits().apply_after_imports(kNoWorker);
    WithoutGil unlocked;
    core_.executor().start(runner_);
}

// The threads must stop before the parts that they use are destroyed.
Session::~Session() {
    if (core_.is_usable()) core_.close();
}

void Session::close(bool cancel, bool at_exit) {
    if (core_.is_usable()) finish_all_calls(cancel, at_exit);
    if (core_.closed()) return;  // another thread may have got here first
    const nb::object last_reference = activation_.close();
    core_.close();
    if (core_.inherited()) return;
    hand_back();
    contexts_.clear();
    arguments_.moved.forget_before(~uint64_t{0});
    profiles_.close();
    recording_.close();
    runner_.close();
    failures_.set_listener({});
    cluster_ = {};
}

void Session::finish_all_calls(bool cancel, bool at_exit) {
    if (activation_.runs_this_thread()) raise(hook("closed_from_within")());
    // A daemon thread could add work for ever, so at exit or after Ctrl-C its calls wait for the
    // end. At other times they go on, because a running task may be waiting for that thread.
    if (at_exit || cancel) closer_ = std::this_thread::get_id();
    struct Reset {
        std::thread::id& closer;
        ~Reset() { closer = {}; }
    } reset{closer_};

    Executor& executor = core_.executor();
    uint64_t submitted;
    do {
        submitted = executor.counts().submitted;
        executor.revoke_holds(at_exit);
        if (cancel) executor.cancel_unstarted();
        drain();
        if (simulation_) simulation_->fetch(nullptr);
        // Other threads' calls will run inline, so their data must be on the host by then.
        if (!core_.closed() && devices_.coherence())
            devices_.coherence().attr("settle_for_closing")();
    } while (!core_.closed() && (executor.counts().submitted != submitted ||
                                 executor.pending_weight() || retirement_.has_callbacks_due()));
}

void Session::wait_while_closing() {
    if (closer_ == std::this_thread::get_id() || !waiter_.may_block()) return;
    while (!core_.closed() && closer_ != std::thread::id()) {
        WithoutGil unlocked;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

void Session::wait_for_submitted() {
    Executor& executor = core_.usable_executor();
    const uint64_t next =
        executor.with_engine([](Engine& engine) { return engine.next_sequence(); });
    help([&] { return executor.take_for_caller(nullptr, next); });
    {
        Wait all(executor, Wait::For::Drain);
        waiter_.block(all);
    }
    arguments_.moved.forget_before(next);
}

void Session::drain() {
    if (activation_.opened_by_this_thread() && !simulation_) arrays::start_recorded();
    wait_for_submitted();
    recording_.record_request(
        [](Recorder& recorder, Engine&) { recorder.requested(Recorder::Request::Drain); });
    waiter_.wait_for_callbacks();
}

void Session::hand_back() {
    core_.usable_executor().with_engine([](Engine& engine) {
        engine.clear_faults();
        engine.note_handed_back();
    });
    if (simulation_ && !core_.closed()) simulation_->fetch(nullptr);
    recording_.record_request(
        [](Recorder& recorder, Engine&) { recorder.requested(Recorder::Request::HandBack); });
    free_dropped_faults();
}

}  // namespace starloom
