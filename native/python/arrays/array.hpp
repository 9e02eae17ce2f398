// sl.Array, and the storage that it shares with its views. The GIL guards both.
#pragma once

#include <span>

#include "array/log.hpp"
#include "python/python.hpp"

namespace starloom::arrays {

constexpr int kMostDimensions = 10;  // for our own code; NumPy's takes arrays with more
constexpr int kTypeCount = NPY_HALF + 1;

// The parts that are written in Python: starloom.arrays.hooks. Constant once it is imported.
inline PyObject* python_side = nullptr;
inline nb::object array_hook(const char* name) { return nb::handle(python_side).attr(name); }

inline PyTypeObject* array_type = nullptr;
inline PyTypeObject* storage_type = nullptr;
// By NumPy's type number; null for the types that stay in plain arrays.
inline PyArray_Descr* dtypes[kTypeCount] = {};

// It is never destroyed, since arrays may outlive everything else.
inline array::Log& log = *new array::Log;

// While it is set, no value may reach the program before `check_task_groups` has passed.
inline bool has_unchecked_results = false;

// Set once this process is one of the MPI ranks that large arrays are split among.
inline bool has_joined_ranks = false;

// It is the base of each plain array that shows its memory, so its references count those. All its
// sl.Arrays and operations together hold one more.
struct Storage {
    PyObject ob_base;
    array::Buffer buffer;
    bool is_pinned;   // its address has been given out
    bool is_private;  // no other code can reach the owner of its memory
    // While tasks have it: their session, and a plain array of all its bytes, which theirs are
    // views of. Devices know an array by that object.
    PyObject* lent_to;
    PyObject* loan;

    static Storage& of(array::Buffer& buffer) {
        return *reinterpret_cast<Storage*>(reinterpret_cast<char*>(&buffer) -
                                           offsetof(Storage, buffer));
    }
    PyObject* object() { return &ob_base; }
    // Whether other code can reach its memory. No operation on it may then stay pending.
    bool is_exposed() {
        return Py_REFCNT(object()) > 1 || is_pinned || (!is_private && !find_if_private());
    }
    // Whether its memory can be used at once.
    bool is_ready(bool for_writing) const {
        return !lent_to && !buffer.is_lost && !has_unchecked_results && !buffer.split &&
               !(for_writing ? buffer.is_in_use() : buffer.is_unwritten());
    }

  private:
    bool find_if_private();
};

struct Array {
    static constexpr int kInlineDimensions = 4;

    PyObject ob_base;
    Storage* storage;
    PyObject* base;  // as in NumPy: the array that it is a view of, or null
    PyObject* weak_references;
    int64_t offset;
    int64_t count;
    int type, item_size, ndim;
    bool is_writeable;
    bool warns_of_writes;  // then it counts as read-only, and NumPy's own code writes it
    intptr_t* shape;       // followed by the strides
    intptr_t inline_dimensions[2 * kInlineDimensions];

    PyObject* object() { return &ob_base; }
    intptr_t* strides() const { return shape + ndim; }
    char* data() const { return storage->buffer.memory->data + offset; }
    PyArray_Descr* dtype() const { return dtypes[type]; }
    bool is_contiguous(bool in_c_order = true) const;
    // With `origin` as the address of its buffer.
    Layout layout(const char* origin = nullptr) const {
        const auto address = reinterpret_cast<uintptr_t>(origin) + offset;
        return Layout::of({reinterpret_cast<void*>(address), item_size, ndim, shape, strides()});
    }
    bool has_shape_of(const Array& other) const {
        bool is_same = ndim == other.ndim;  // `std::equal` would call the C library
        for (int d = 0; is_same && d < ndim; ++d) is_same = shape[d] == other.shape[d];
        return is_same;
    }
    void set_dimensions(int new_ndim, const intptr_t* new_shape, const intptr_t* new_strides);
};

inline Array* as_lazy(nb::handle object) {
    return Py_IS_TYPE(object.ptr(), array_type) ? reinterpret_cast<Array*>(object.ptr()) : nullptr;
}
inline Array& lazy(nb::handle object) { return *reinterpret_cast<Array*>(object.ptr()); }

// -1 unless an sl.Array can have it.
inline int type_number(PyArray_Descr* dtype) {
    const int type = dtype->type_num;
    if (type < 0 || type >= kTypeCount || !dtypes[type]) return -1;
    return dtype == dtypes[type] || (PyArray_ISNBO(dtype->byteorder) &&
                                     !PyDataType_METADATA(dtype) && !PyDataType_HASFIELDS(dtype))
               ? type
               : -1;
}
// Throws what NumPy would for a bad one. None gives `otherwise`.
int type_number(nb::handle dtype_like, int otherwise);

// A new array with no memory yet. `order` lists its axes from the outermost, and null means C's.
// Null if it is too large for the machine.
nb::object make_array(int type, int ndim, const intptr_t* shape, const int* order = nullptr);
void allocate(Array& array, bool zeroed = false);
nb::object make_view(Array& of, int ndim, const intptr_t* shape, const intptr_t* strides,
                     int64_t offset);
// A vector with no elements, as NumPy makes it.
nb::object make_empty(int type);
nb::object make_scalar(int type, const void* element);
// All its bytes, as a vector.
nb::object bytes_of(Storage& storage);
// Makes `array` the same view as `other`.
void rebind(Array& array, Array& other);

// An sl.Array on the same memory, or null if there can't be one.
nb::object adopt(PyArrayObject* plain);
// A plain array on the same memory, which must be there. It waits for nothing.
nb::object plain_view(Array& array, PyObject* base = nullptr);
// The same at another address, for NumPy's code that only makes views.
nb::object plain_view_at(Array& array, char* data);

// Drops the references that the log has given up. It may run Python.
void release_unused();
void dealloc_array(PyObject* self);
void stop_keeping_memory();
void bind_storage();

}  // namespace starloom::arrays
