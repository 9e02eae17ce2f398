#include "python/thread_limits.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <mutex>
#include <utility>

namespace starloom {
namespace thread_limits {
namespace {

thread_local bool is_worker = false;
thread_local int raised_to = 1;
thread_local ThreadLimits::Raised* raised_by = nullptr;

// Those whose threads still have several cores.
struct Raisers {
    std::mutex mutex;
    std::vector<const ThreadLimits::Raised*> all;
};
Raisers* raisers = new Raisers;  // a forked child gets a new one

int cores_of_task() { return raised_by && raised_by->is_recalled ? 1 : raised_to; }

// A library's function that sets its thread count. Python adds and changes them with the GIL, and
// never removes one, so workers read them without a lock.
struct Setter {
    std::atomic<void (*)(int)> set = nullptr;
    std::atomic<int> most = 0;  // the program's own limit; 0 to leave the library alone
};
using Setters = std::array<Setter, 16>;
Setters for_each_thread, for_the_process;
std::atomic<int> shared_threads = 1;

void set_all(const Setters& setters, int threads) {
    for (const Setter& setter : setters) {
        const auto set = setter.set.load();
        if (!set) break;
        if (const int most = setter.most; most > 1) set(std::min(threads, most));
    }
}

void allow_threads(uintptr_t address, bool is_for_each_thread, int most) {
    const auto set = reinterpret_cast<void (*)(int)>(address);
    for (Setter& setter : is_for_each_thread ? for_each_thread : for_the_process) {
        if (setter.set && setter.set != set) continue;
        setter.most = most;
        setter.set = set;
        // A task that has several cores may have just loaded it. If that task ends meanwhile, the
        // loop sees that, or else the task's end sees this setter.
        for (int done = 1, wanted;
             !is_for_each_thread && most > 1 && (wanted = shared_threads) != done; done = wanted)
            set(std::min(wanted, most));
        return;
    }
}

// Replaces `builtins.__import__`; `self` holds that function and a callback. In Python it
// would add a frame to tracebacks, and be named by the warnings that modules give on import.
PyObject* import_and_report(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords) {
    thread_local int depth = 0;
    thread_local Py_ssize_t modules_seen = 0;
    static std::atomic<int> under_way = 0;  // on all threads
    ++depth, ++under_way;
    PyObject* module = PyObject_Vectorcall(PyTuple_GET_ITEM(self, 0), arguments, count, keywords);
    if (module && is_worker && depth == 1) {
        const Py_ssize_t modules = PyDict_Size(PyImport_GetModuleDict());
        // A module that another thread is still importing counts before its library is loaded.
        if (std::exchange(modules_seen, under_way > 1 ? 0 : modules) != modules) {
            PyObject* callback = PyTuple_GET_ITEM(self, 1);
            if (!nb::steal(PyObject_CallNoArgs(callback))) PyErr_WriteUnraisable(callback);
        }
    }
    --depth, --under_way;
    return module;
}

nb::object reporting_import(nb::object original, nb::object callback) {
    static PyMethodDef method{
        "__import__", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(import_and_report)),
        METH_FASTCALL | METH_KEYWORDS, "Imports, and then limits the threads of new libraries."};
    PyObject* function = PyCFunction_New(&method, nb::make_tuple(original, callback).ptr());
    if (!function) throw nb::python_error();
    return nb::steal(function);
}

// Numba's compiled code calls these in place of its threading layer's own functions.
struct NumbaLayer {
    using Kernel = void (*)(char** arguments, size_t* sizes, size_t* steps, void* data);

    // Constant once Numba has started.
    static inline int (*real_get)();
    static inline void (*real_set)(int);
    static inline void (*real_for)(Kernel, char**, size_t*, size_t*, void*, size_t, size_t, int);
    static inline bool is_reentrant;

    static inline std::atomic<int> most = 0;  // the program's own limit; 0 until Numba has started
    static inline thread_local int chosen_by_task = 0;

    static intptr_t get() {
        if (!is_worker) return real_get();
        if (chosen_by_task) return chosen_by_task;
        return is_reentrant ? std::clamp(most.load(), 1, cores_of_task()) : 1;
    }

    // The first call is Numba's own, as it starts. Later ones are the program's choice.
    static void set(int threads) {
        is_worker&& most ? chosen_by_task = threads : most = threads;
        real_set(threads);
    }

    // For a layer that aborts when two threads enter it: a worker runs the whole loop itself.
    static void parallel_for(Kernel kernel, char** arguments, size_t* sizes, size_t* steps,
                             void* data, size_t dimensions, size_t arrays, int threads) {
        if (is_worker) return kernel(arguments, sizes, steps, data);
        real_for(kernel, arguments, sizes, steps, data, dimensions, arrays, threads);
    }
};

nb::tuple wrap_numba_layer(uintptr_t get, uintptr_t set, uintptr_t parallel_for,
                           bool is_reentrant) {
    NumbaLayer::is_reentrant = is_reentrant;
    NumbaLayer::real_get = reinterpret_cast<decltype(NumbaLayer::real_get)>(get);
    NumbaLayer::real_set = reinterpret_cast<decltype(NumbaLayer::real_set)>(set);
    NumbaLayer::real_for = reinterpret_cast<decltype(NumbaLayer::real_for)>(parallel_for);
    return nb::make_tuple(reinterpret_cast<uintptr_t>(NumbaLayer::get),
                          reinterpret_cast<uintptr_t>(NumbaLayer::set),
                          reinterpret_cast<uintptr_t>(NumbaLayer::parallel_for));
}

void set_cores_of_task(int cores) {
    raised_to = cores;
    NumbaLayer::chosen_by_task = 0;
    set_all(for_each_thread, cores);
    const std::lock_guard guard(raisers->mutex);
    cores > 1 ? raisers->all.push_back(raised_by) : void(std::erase(raisers->all, raised_by));
}

bool has_limits_for_each_thread() {
    return std::ranges::any_of(for_each_thread, [](const Setter& each) { return each.most > 1; });
}

std::vector<unsigned long> recalled_threads() {
    std::vector<unsigned long> threads;
    const std::lock_guard guard(raisers->mutex);
    for (const ThreadLimits::Raised* each : raisers->all) {
        if (each->is_recalled && has_limits_for_each_thread()) threads.push_back(each->thread);
    }
    return threads;
}

void heed_recall() {
    if (raised_to > cores_of_task()) set_cores_of_task(1);
}

#if PY_VERSION_HEX < 0x030C0000
// A debugger's own function stays.
void heed_recall_at_next_line(unsigned long thread) {
    const Py_tracefunc once = [](PyObject*, PyFrameObject*, int, PyObject*) {
        return heed_recall(), PyEval_SetTrace(nullptr, nullptr), 0;
    };
    PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    while (state && state->thread_id != thread) state = PyThreadState_Next(state);
    if (state && !state->c_tracefunc && _PyEval_SetTrace(state, once, nullptr) < 0)
        throw nb::python_error();
}
#endif

}  // namespace
}  // namespace thread_limits

ThreadLimits::Raised::Raised(int cores, const std::atomic<bool>& is_recalled)
    : is_recalled(is_recalled), outer(std::exchange(thread_limits::raised_by, this)) {
    thread_limits::set_cores_of_task(cores);
    thread_limits::heed_recall();
}

ThreadLimits::Raised::~Raised() {
    thread_limits::set_cores_of_task(1);
    thread_limits::raised_by = outer;
}

void ThreadLimits::announce_recall() {
    if (thread_limits::has_limits_for_each_thread()) announce();
}

void ThreadLimits::set_shared(int threads) {
    thread_limits::shared_threads = threads;
    thread_limits::set_all(thread_limits::for_the_process, threads);
}

void ThreadLimits::apply(int worker) {
    modules_seen_[worker - kNoWorker] = PyDict_GET_SIZE(modules_.ptr());
    try {
        limit_(worker != kNoWorker);
    } catch (nb::python_error& error) {
        if (worker == kNoWorker) throw;
        error.discard_as_unraisable(limit_);
    }
}

void bind_thread_limits(nb::module_& module) {
    module.def("announce_thread_limits", ThreadLimits::announce);
    module.def("allow_threads", thread_limits::allow_threads, locked);
    module.def("forget_shared_threads", [] {
        thread_limits::shared_threads = 1;
        thread_limits::raisers = new thread_limits::Raisers;
    });
    module.def("cores_of_task", thread_limits::cores_of_task);
    module.def("recalled_threads", thread_limits::recalled_threads);
    module.def("heed_recall", thread_limits::heed_recall);
#if PY_VERSION_HEX < 0x030C0000
    module.def("heed_recall_at_next_line", thread_limits::heed_recall_at_next_line);
#endif
    module.def("mark_as_worker", [] { thread_limits::is_worker = true; });
    module.def("reporting_import", thread_limits::reporting_import);
    module.def("wrap_numba_layer", thread_limits::wrap_numba_layer);
}

}  // namespace starloom
