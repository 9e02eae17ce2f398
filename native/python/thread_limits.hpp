// The parts of runtime/library_threads.py and runtime/numba_threads.py that run for every task,
// import statement or parallel loop.
#pragma once

#include <atomic>
#include <vector>

#include "engine/platform.hpp"
#include "python/python.hpp"

namespace starloom {

// Tells Python when to limit the threads of BLAS and its like again: an import may have loaded
// another library, and some libraries have a limit for each thread, which only that thread can set.
class ThreadLimits {
  public:
    ThreadLimits(nb::object limit, int workers)
        : limit_(std::move(limit)), modules_seen_(workers + 1) {}

    // Both are called on the thread in question; on one that submits, with kNoWorker.
    void apply(int worker);
    void apply_after_imports(int worker) {
        if (PyDict_GET_SIZE(modules_.ptr()) != modules_seen_[worker - kNoWorker]) apply(worker);
    }

    // False while a library is loaded whose modes, such as torch.no_grad(), belong to a thread.
    bool caller_may_run_bodies() {
        if (const Py_ssize_t modules = PyDict_GET_SIZE(modules_.ptr()); modules != modules_asked_) {
            has_thread_modes_ = hook("has_thread_modes")().is(Py_True);
            modules_asked_ = modules;
        }
        return !has_thread_modes_;
    }

    // Python announces that the limits have changed. Each worker then gets true once, and needs no
    // GIL to ask.
    static void announce() { ++announced_; }
    static bool take_announcement() {
        thread_local uint64_t seen = 0;
        const uint64_t now = announced_.load(std::memory_order_relaxed);
        return std::exchange(seen, now) != now;
    }

    // Gives the libraries that have a count for each thread that many on this one, while it lives.
    // Once its loan is recalled, runtime/recalls.py has this thread lower them again.
    struct Raised {
        Raised(int cores, const std::atomic<bool>& is_recalled);
        Raised(const Raised&) = delete;
        ~Raised();

        const std::atomic<bool>& is_recalled;
        const unsigned long thread = PyThread_get_thread_ident();
        Raised* const outer;
    };
    static void announce_recall();
    // For the libraries that have one count for the process. Neither needs the GIL.
    static void set_shared(int threads);

  private:
    static inline std::atomic<uint64_t> announced_ = 0;

    // Guarded by the GIL.
    Py_ssize_t modules_asked_ = 0;
    bool has_thread_modes_ = false;

    const nb::object limit_;
    const nb::object modules_ = nb::borrow(PyImport_GetModuleDict());
    std::vector<Py_ssize_t>
        modules_seen_;  // by submitters, then by each worker; guarded by the GIL
};

void bind_thread_limits(nb::module_& module);

}  // namespace starloom
