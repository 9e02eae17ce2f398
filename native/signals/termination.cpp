#include "termination.hpp"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <utility>

namespace termination {
namespace {

namespace nb = nanobind;

constexpr unsigned kPatienceForGilS = 5;

sem_t woken;
std::atomic<bool> has_come{false};
// The caller guards these.
std::thread* watcher = nullptr;
PyObject* action = nullptr;

void on_signal(int) {
    has_come = true;
    sem_post(&woken);
}

bool is_handled_by(void (*handler)(int)) {
    struct sigaction current;
    return !sigaction(SIGTERM, nullptr, &current) && current.sa_handler == handler;
}

void restore_default() {
    if (is_handled_by(on_signal)) signal(SIGTERM, SIG_DFL);
}

[[noreturn]] void die() {
    signal(SIGTERM, SIG_DFL);
    kill(getpid(), SIGTERM);
    sleep(1);
    _exit(128 + SIGTERM);  // the first process of a container does not get that signal
}

void watch() {
    while (sem_wait(&woken)) {
    }
    if (!has_come) return;
    static std::atomic<bool> has_gil{false};
    std::thread([] {
        sleep(kPatienceForGilS);
        if (!has_gil) die();
    }).detach();
    PyGILState_Ensure();
    has_gil = true;
    if (!PyObject_CallNoArgs(action)) PyErr_WriteUnraisable(action);
    die();
}

void start(nb::callable before_the_end) {
    if (watcher || !is_handled_by(SIG_DFL) || sem_init(&woken, 0, 0)) return;
    Py_XSETREF(action, before_the_end.release().ptr());
    watcher = new std::thread(watch);
    struct sigaction ours{};
    ours.sa_handler = on_signal;
    ours.sa_flags = SA_RESTART | SA_RESETHAND;  // so a second signal ends the process at once
    sigaction(SIGTERM, &ours, nullptr);
}

void stop() {
    if (!watcher) return;
    restore_default();
    sem_post(&woken);
    const nb::gil_scoped_release unlocked;
    watcher->join();
    delete std::exchange(watcher, nullptr);
    if (has_come) die();
}

}  // namespace

void bind(nb::module_& module) {
    pthread_atfork(nullptr, nullptr, [] {
        restore_default();
        watcher = nullptr;
        has_come = false;
    });
    module.def("watch_for_sigterm", start);
    module.def("stop_watching_for_sigterm", stop);
}

}  // namespace termination
