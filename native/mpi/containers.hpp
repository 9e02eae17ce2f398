// Lists, tuples and dicts, which tasks see through.
#pragma once

#include "bind/python.hpp"

namespace starloom {

constexpr int kMaxNesting = 100;

inline bool is_container(nb::handle object) {
    return PyType_FastSubclass(Py_TYPE(object.ptr()), Py_TPFLAGS_LIST_SUBCLASS |
                                                          Py_TPFLAGS_TUPLE_SUBCLASS |
                                                          Py_TPFLAGS_DICT_SUBCLASS);
}

// A tuple of the items or values, safe to walk while a running task changes the container.
inline nb::object items_of(nb::handle container) {
    PyObject* object = container.ptr();
    if (PyTuple_Check(object)) return nb::borrow(container);
    if (PyList_Check(object)) return checked(PyList_AsTuple(object));
    nb::object values = PyDict_CheckExact(object) ? checked(PyDict_Values(object))
                                                  : checked(PyMapping_Values(object));
    return checked(PyList_AsTuple(values.ptr()));
}

// Applies `change` to each item that is not a scalar. Returns a container of the same type with
// the new items, or the original if none changed and `always_copy` is still false by then.
template <class Change>
nb::object map_items(nb::handle container, Change&& change, const bool& always_copy = false) {
    nb::object items = items_of(container);
    nb::object changed;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items.ptr()); ++i) {
        nb::handle item = PyTuple_GET_ITEM(items.ptr(), i);
        if (is_scalar(item)) continue;
        nb::object replacement = change(item);
        if (replacement.is(item)) continue;
        if (!changed) changed = checked(PySequence_List(items.ptr()));
        PyList_SetItem(changed.ptr(), i, replacement.release().ptr());
    }
    if (!changed) {
        if (!always_copy || PyTuple_Check(container.ptr())) return nb::borrow(container);
        changed = checked(PySequence_List(items.ptr()));
    }
    if (PyList_CheckExact(container.ptr())) return changed;
    if (PyTuple_CheckExact(container.ptr())) return checked(PyList_AsTuple(changed.ptr()));
    return hook("rebuild_container")(container, changed);
}

}  // namespace starloom
