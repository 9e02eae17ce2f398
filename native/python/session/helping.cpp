// Lets a thread of the program run short tasks itself, which saves two switches of threads.
#include "python/session/session.hpp"
#include "python/session/shield.hpp"

namespace starloom {
namespace {

constexpr Seconds kLongestWithoutSignals{5e-3};

}  // namespace

bool Session::caller_may_help() {
    return core_.platform().has_serial_queue && !Activation::on_runtime_thread() && !in_task() &&
           !recording_.instruments().probe && runner_.thread_limits().caller_may_run_bodies();
}

void Session::run_at_call(Job& job) {
    Job* due = &job;
    try {
        shielded([&] { runner_.run_for_caller(*std::exchange(due, nullptr)); });
    } catch (const nb::python_error&) {
        if (due) runner_.run_for_caller(*due);  // it has started, so it must run
        throw;
    }
}

void Session::help(const std::function<Work*()>& take) {
    if (!caller_may_help()) return;
    const nb::object keep_alive = nb::borrow(object());
    for (Work* work = take(); work; work = take()) {
        const Clock::time_point deadline =
            Clock::now() + std::chrono::duration_cast<Clock::duration>(kLongestWithoutSignals);
        try {
            shielded([&] {
                do {
                    runner_.run_for_caller(*std::exchange(work, nullptr));
                } while (Clock::now() < deadline && (work = take()));
            });
        } catch (const nb::python_error&) {
            if (work) runner_.run_for_caller(*work);  // it was taken, so it must run
            throw;
        }
        waiter_.check_signals();
    }
}

}  // namespace starloom
