// Reference counts across threads.
//
// Free-threaded CPython counts an object's references in two fields: one for the thread that made
// it, and one for all others. If another thread drops a reference that the maker counted, the
// object lives on until the maker next runs Python, which a waiting program or an idle worker does
// not. Arguments and results change threads by design, so their references move to the second
// field.
#pragma once

#include "python/python.hpp"

namespace starloom {

#ifdef Py_GIL_DISABLED

constexpr bool kMakersFreeObjects = true;

// For a reference that this thread holds, and another one will drop.
inline void share_reference(nb::handle object) {
    PyObject* o = object.ptr();
    if (!o || !_Py_IsOwnedByCurrentThread(o) || _Py_IsImmortal(o)) return;
    _Py_atomic_add_ssize(&o->ob_ref_shared, 1 << _Py_REF_SHARED_SHIFT);  // another's Py_INCREF
    Py_DECREF(o);
}

// The same for all references to it, now and later.
inline void disown(nb::handle object) {
    while (_Py_IsOwnedByCurrentThread(object.ptr()) && !_Py_IsImmortal(object.ptr())) {
        share_reference(object);
    }
}

// Py_REFCNT reads the two fields one after the other, and so may be too low.
inline bool has_one_reference(nb::handle object) {
    return _Py_atomic_load_ssize(&object.ptr()->ob_ref_shared) == _Py_REF_SHARED(1, _Py_REF_MERGED);
}

#else

constexpr bool kMakersFreeObjects = false;
inline void share_reference(nb::handle) {}
inline void disown(nb::handle) {}
inline bool has_one_reference(nb::handle object) { return Py_REFCNT(object.ptr()) == 1; }

#endif

// Frees what other threads have handed back to this one. False if that raised.
inline bool free_handed_back() {
    return !kMakersFreeObjects ||
           nb::steal(PyObject_CallMethod(hooks, "run_pending_work", nullptr)).is_valid();
}

// PyErr_CheckSignals for a thread that waits.
inline int check_signals() { return free_handed_back() ? PyErr_CheckSignals() : -1; }

// An array, and all that keeps its memory.
inline void disown_array([[maybe_unused]] nb::handle object) {
#ifdef Py_GIL_DISABLED
    for (; object; object = as_array(object) ? PyArray_BASE(as_array(object)) : nullptr) {
        disown(object);
    }
#endif
}

}  // namespace starloom
