// Runs NumPy's own code on the memory of sl.Arrays, with no copy.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// A call as CPython's vectorcall passes it.
struct Arguments {
    PyObject* const* values;
    size_t count;                  // of the positional ones
    PyObject* keywords = nullptr;  // the names of the values that follow those

    size_t keyword_count() const { return keywords ? PyTuple_GET_SIZE(keywords) : 0; }
    size_t total() const { return count + keyword_count(); }
    PyObject* keyword(size_t i) const { return PyTuple_GET_ITEM(keywords, i); }
};

inline bool is_text(PyObject* object, const char* text) {
    return PyUnicode_Check(object) && !PyUnicode_CompareWithASCIIString(object, text);
}

struct Manner {
    unsigned only_reads = 0;  // a bit for each such positional argument
    bool opens_lists = true;  // false if it may change a list itself
    bool adopts = false;      // it makes an sl.Array even of a plain array that it was given
    // It overrides a method of one of NumPy's classes, whose other methods expect plain arrays
    // from it, as libraries do.
    bool overrides = false;
    bool gives_plain = false;    // it is a library's own function
    bool is_dispatched = false;  // NumPy has found an sl.Array among the arguments
};

// Whether the caller expects plain arrays from such a function. It may run Python.
bool expects_plain(const Manner& manner);

// Waits for the arrays, gives `function` plain views, and makes sl.Arrays of its results.
// `name` is for reports.
nb::object call_numpy(PyObject* function, Arguments arguments, Manner manner, const char* name);

// Calls a function of starloom.arrays that builds the result from recorded operations. It does so
// only if some array is pending or has `smallest` elements, and none is another library's.
// Null if it did not, or if the function returned NotImplemented.
nb::object call_tiled(PyObject* function, Arguments arguments, int64_t smallest);

}  // namespace starloom::arrays
