#include "python/session/waiter.hpp"

#include "python/references.hpp"

namespace starloom {

Wait::Status Waiter::sleep(Wait& wait, Seconds longest) {
    if (simulation_) simulation_->run_until([&] { return wait.is_done(); });
    WithoutGil unlocked;
    return wait.sleep(longest);
}

bool Waiter::wait_at_most(Wait& wait, Seconds longest, bool has_timeout) {
    const Wait::Status status = sleep(wait, longest);
    if (status == Wait::Status::Deadlock) raise(hook("deadlock")(in_task(), has_timeout));
    check_signals();
    return status == Wait::Status::Done;
}

void Waiter::check_signals() {
    // The handler of a signal that came during a shielded call is a pending call.
    if (starloom::check_signals() == 0 && Py_MakePendingCalls() == 0) return;
    nb::python_error error;
    if (error.matches(PyExc_KeyboardInterrupt)) cancel_and_wait_for_running();
    throw error;
}

// A second Ctrl-C stops waiting for the tasks that are running.
void Waiter::cancel_and_wait_for_running() {
    executor_.cancel_unstarted();
    Wait quiet(executor_, Wait::For::Quiet);
    for (bool over = false; !over;) {
        over = sleep(quiet, kSignalInterval) != Wait::Status::NotYet;
        if (PyErr_CheckSignals() < 0) {
            interrupted_twice_ = true;
            throw nb::python_error();
        }
    }
}

void Waiter::block(Wait& wait, std::optional<double> timeout_s) {
    const Clock::time_point start = Clock::now(), began = executor_.now();
    auto left = [&]() -> Seconds {
        return Seconds(timeout_s.value_or(1e9)) - (Clock::now() - start);
    };
    while (!wait_at_most(wait, std::clamp(left(), Seconds(0), kSignalInterval), bool(timeout_s))) {
        if (!(left() > Seconds(0))) raise(hook("timed_out")(*timeout_s));
    }
    if (!Activation::on_runtime_thread())
        executor_.record_pause(Recorder::kProgram, Recorder::Pause::Program, began,
                               executor_.now());
    retirement_.retire_finished();
}

void Waiter::wait_for_callbacks() {
    if (simulation_) return retirement_.collect();
    if (!(retirement_.has_callbacks_due() || retirement_.is_calling_back()) || !may_block()) return;
    Wait collection(executor_, Wait::For::Collection);
    block(collection);
}

}  // namespace starloom
