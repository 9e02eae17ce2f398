// What every binding file needs from Python and NumPy.
//
// Throughout this folder, "the GIL" means the state lock in a free-threaded build; see locking.hpp.
// Fields that are references or const are set once, and need no lock.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL starloom_numpy_api
#ifndef STARLOOM_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <unistd.h>

#include <algorithm>

#include "engine/layout.hpp"
#include "python/locking.hpp"

namespace starloom {

// The parts that are written in Python: starloom.runtime.hooks. Constant once it is imported.
inline PyObject* hooks = nullptr;
inline PyObject* run_on_device = nullptr;  // runs a call that needs a device, with no runtime open
inline PyTypeObject* data_type = nullptr;
inline PyTypeObject* resident_type = nullptr;

inline nb::object hook(const char* name) { return nb::handle(hooks).attr(name); }

[[noreturn]] inline void raise(nb::handle exception) {
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    throw nb::python_error();
}

// Takes over the new reference that a C API call returned, or throws its error.
inline nb::object checked(PyObject* result) {
    if (!result) throw nb::python_error();
    return nb::steal(result);
}

inline nb::handle or_none(nb::handle object) { return object ? object : nb::handle(Py_None); }

// Unlike `reset`, it empties the field before another thread can get in.
inline void drop(nb::object& field) { field = nb::object(); }

// For a name on the per-task path. A static's own initialisation would hold a lock meanwhile.
class Name {
  public:
    constexpr Name(const char* text) : text_(text) {}
    PyObject* get() {
        if (!interned_) interned_ = checked(PyUnicode_InternFromString(text_)).release().ptr();
        return interned_;
    }

  private:
    const char* text_;
    PyObject* interned_ = nullptr;  // guarded by the GIL
};

// Sets a MemoryError. If the disk is to blame, its text says so in place of this one.
inline bool (*blames_disk)() = [] { return false; };
inline void set_out_of_memory(const char* text = nullptr) {
    if (!blames_disk()) text ? PyErr_SetString(PyExc_MemoryError, text) : void(PyErr_NoMemory());
}

template <class Body>
PyObject* translate_errors(Body&& body) {
    try {
        return body().release().ptr();
    } catch (nb::python_error& error) {
        error.restore();
    } catch (const std::bad_alloc&) {
        set_out_of_memory();
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

// The boundary of a function that CPython calls directly.
template <class Body>
PyObject* from_python(Body&& body) {
    Locked lock;
    return translate_errors(body);
}

// Runs `step`, and returns the exception that it raised, if any.
template <class Step>
nb::object exception_from(Step&& step) {
    if (translate_errors([&] { return step(), nb::none(); })) {
        Py_DECREF(Py_None);
        return {};
    }
    nb::python_error error;
    return nb::borrow(error.value());
}

// Before 3.14, CPython unwinds the stack of a thread that asks for the GIL during shutdown. Our
// destructors would then run without the GIL, so such a thread stops here instead.
template <class Call>
auto stop_here_at_shutdown(Call&& call) {
    struct Guard {
        bool returned = false;
        ~Guard() {
            while (!returned) pause();
        }
    } guard;
    auto result = call();
    guard.returned = true;
    return result;
}

inline void take_gil(PyThreadState* state) {
    stop_here_at_shutdown([&] { return PyEval_RestoreThread(state), true; });
}

class WithoutGil {
  public:
    WithoutGil() : state_(PyEval_SaveThread()) {}
    ~WithoutGil() { take_gil(state_); }

  private:
    PyThreadState* state_;
};

inline PyArrayObject* as_array(nb::handle object) {
    return PyArray_Check(object.ptr()) ? reinterpret_cast<PyArrayObject*>(object.ptr()) : nullptr;
}

inline PyArrayObject* require_array(nb::handle object) {
    if (!as_array(object)) throw nb::type_error("expected an array");
    return as_array(object);
}

inline nb::handle as_object(PyArrayObject* array) { return reinterpret_cast<PyObject*>(array); }

inline View view_of(PyArrayObject* array) {
    return {PyArray_DATA(array), PyArray_ITEMSIZE(array), PyArray_NDIM(array), PyArray_DIMS(array),
            PyArray_STRIDES(array)};
}

inline Layout layout_of(PyArrayObject* array) { return Layout::of(view_of(array)); }

// A broadcast view or a sliding window has more elements than the memory that it keeps.
inline int64_t bytes_kept(PyArrayObject* array, const Layout& layout) {
    return std::min<int64_t>(PyArray_NBYTES(array), layout.extent());
}

// The array that keeps a view's memory alive.
inline nb::handle owner_of_memory(PyArrayObject* array) {
    while (PyArray_BASE(array) && PyArray_Check(PyArray_BASE(array))) {
        array = as_array(PyArray_BASE(array));
    }
    return as_object(array);
}

// Zero unless it is a str or bytes.
inline int64_t text_bytes(PyObject* object) {
    if (PyBytes_Check(object)) return PyBytes_GET_SIZE(object);
    return PyUnicode_Check(object) ? PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object) : 0;
}

inline bool same_view(PyArrayObject* a, PyArrayObject* b) {
    return PyArray_DATA(a) == PyArray_DATA(b) && PyArray_SAMESHAPE(a, b) &&
           PyArray_CompareLists(PyArray_STRIDES(a), PyArray_STRIDES(b), PyArray_NDIM(a)) &&
           PyArray_EquivArrTypes(a, b);
}

// Immutable and with nothing inside.
inline bool is_scalar(nb::handle object) {
    PyObject* o = object.ptr();
    return o == Py_None || PyLong_Check(o) || PyFloat_CheckExact(o) || PyUnicode_Check(o) ||
           PyBytes_Check(o) || PyComplex_CheckExact(o) || PyArray_IsScalar(o, Number) ||
           PyArray_IsScalar(o, Bool);
}

// An instance of a subclass could hold data of its own.
inline bool is_builtin_scalar(PyObject* object) {
    return is_scalar(object) && !PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE);
}

}  // namespace starloom
