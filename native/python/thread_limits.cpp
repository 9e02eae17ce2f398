#include "python/thread_limits.hpp"

#include <cstddef>
#include <utility>

namespace starloom {
namespace thread_limits {
namespace {

thread_local bool is_worker = false;

// Replaces `builtins.__import__`; `self` holds that function and a callback. In Python it
// would add a frame to tracebacks, and be named by the warnings that modules give on import.
PyObject* import_and_report(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords) {
    thread_local int depth = 0;
    thread_local Py_ssize_t modules_seen = 0;
    ++depth;
    PyObject* module = PyObject_Vectorcall(PyTuple_GET_ITEM(self, 0), arguments, count, keywords);
    if (module && is_worker && depth == 1) {
        const Py_ssize_t modules = PyDict_Size(PyImport_GetModuleDict());
        if (std::exchange(modules_seen, modules) != modules) {
            PyObject* callback = PyTuple_GET_ITEM(self, 1);
            if (!nb::steal(PyObject_CallNoArgs(callback))) PyErr_WriteUnraisable(callback);
        }
    }
    --depth;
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
    static inline std::atomic<bool> started = false;
    static inline thread_local int worker_threads = 1;

    static intptr_t get() { return is_worker ? worker_threads : real_get(); }

    // The first call is Numba's own, as it starts. Later ones are the program's choice.
    static void set(int threads) {
        if (started.exchange(true)) worker_threads = threads;
        real_set(threads);
    }

    // For a layer that aborts when two threads enter it: a worker runs the whole loop itself.
    static void parallel_for(Kernel kernel, char** arguments, size_t* sizes, size_t* steps,
                             void* data, size_t dimensions, size_t arrays, int threads) {
        if (is_worker) return kernel(arguments, sizes, steps, data);
        real_for(kernel, arguments, sizes, steps, data, dimensions, arrays, threads);
    }
};

nb::tuple wrap_numba_layer(uintptr_t get, uintptr_t set, uintptr_t parallel_for) {
    NumbaLayer::real_get = reinterpret_cast<decltype(NumbaLayer::real_get)>(get);
    NumbaLayer::real_set = reinterpret_cast<decltype(NumbaLayer::real_set)>(set);
    NumbaLayer::real_for = reinterpret_cast<decltype(NumbaLayer::real_for)>(parallel_for);
    return nb::make_tuple(reinterpret_cast<uintptr_t>(NumbaLayer::get),
                          reinterpret_cast<uintptr_t>(NumbaLayer::set),
                          reinterpret_cast<uintptr_t>(NumbaLayer::parallel_for));
}

}  // namespace
}  // namespace thread_limits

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
    module.def("mark_as_worker", [] { thread_limits::is_worker = true; });
    module.def("reporting_import", thread_limits::reporting_import);
    module.def("wrap_numba_layer", thread_limits::wrap_numba_layer);
}

}  // namespace starloom
