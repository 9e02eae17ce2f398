// Lets a thread that is about to wait run short tasks itself, which saves two switches of threads.
#include "python/session/session.hpp"

namespace starloom {
namespace {

constexpr Seconds kLongestWithoutSignals{5e-3};

// A signal's handler would otherwise run, and raise, inside a task's body.
void shielded(const std::function<void()>& action) {
    static PyObject* call = nullptr;
    if (!call) {
        auto run = [](uintptr_t address) {
            (*reinterpret_cast<const std::function<void()>*>(address))();
        };
        call = hook("shielded_often")(nb::cpp_function(run)).release().ptr();
    }
    nb::handle{call}(reinterpret_cast<uintptr_t>(&action));
}

}  // namespace

void Session::help(const std::function<Work*()>& take) {
    if (!core_.platform().has_serial_queue || Activation::on_runtime_thread() || in_task() ||
        recording_.instruments().probe || !runner_.thread_limits().caller_may_run_bodies())
        return;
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
