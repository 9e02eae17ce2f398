// Builds an operation from arrays, and then records it or runs it at once.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

struct Line;

// One operand as the program gave it.
struct Argument {
    Array* array = nullptr;
    PyObject* scalar = nullptr;
    int type = -1;     // a type number, or a WeakType
    nb::object owned;  // if the array was made for this call

    // False unless it is an sl.Array, a plain array that could be one, or a number.
    bool read(PyObject* object);
    void replace(nb::object other) { array = &lazy(owned = std::move(other)); }
};

// The shape that an operation covers, and the order in which it takes the axes.
struct Frame {
    int ndim = 0;
    intptr_t shape[kMostDimensions];
    int order[kMostDimensions];  // from the outermost

    // False if the shapes don't fit, or have too many dimensions.
    bool broadcast(const Array& array);
    // Zero along the axes that it is broadcast on.
    int64_t stride_of(const Array& array, int d) const {
        const int own = d - (ndim - array.ndim);
        return own < 0 || array.shape[own] == 1 ? 0 : array.strides()[own];
    }
    void keep_c_order();
    // As NumPy's iterator does, which decides how a result is laid out.
    void order_like(std::span<const Array* const> arrays);

    // False if it is empty, or has too many axes.
    bool begin(array::Operation& operation, array::Operation::Kind kind) const;
    void describe(array::Operand& operand, const Array& array) const;
    // Calls `visit(d, axis)` for each dimension that is an axis of the operation.
    template <class Visit>
    void for_each_axis(Visit&& visit) const {
        for (int i = 0, axis = 0; i < ndim; ++i) {
            if (shape[order[i]] != 1) visit(order[i], axis++);
        }
    }
};

// False, with no error set, if the value does not fit the type.
bool set_constant(array::Operand& operand, PyObject* scalar, int type);

// The same, but only if converting it can neither warn nor run Python.
bool copy_constant(array::Operand& operand, const Argument& given, int type);

// `arrays` are its output and then its inputs, with null for a constant. False if it has done
// nothing, and NumPy's own code must.
bool perform(array::Operation& operation, std::span<Array* const> arrays);
// Its last step: puts the operation in the log, with others behind it, and waits if it must.
void append(array::Operation& operation, std::span<Array* const> arrays, Line& line,
            std::span<const array::Operation> following);
bool may_warn(const array::Operation& operation);

}  // namespace starloom::arrays
