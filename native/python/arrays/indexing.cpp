#include "python/arrays/indexing.hpp"

#include <numpy/arrayscalars.h>

#include "array/items.hpp"
#include "python/arrays/device.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/fallback.hpp"
#include "python/arrays/ranks/gathering.hpp"
#include "python/arrays/recording.hpp"
#include "python/arrays/reductions.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays {
namespace {

using array::limits;

bool is_integer(PyObject* object) {
    return PyLong_CheckExact(object) ||
           (!PySlice_Check(object) && PyArray_IsScalar(object, Integer) &&
            !PyArray_IsScalar(object, Timedelta));
}

std::span<PyObject* const> parts_of(PyObject* const& key) {
    if (!PyTuple_CheckExact(key)) return {&key, 1};
    return {PySequence_Fast_ITEMS(key), size_t(PyTuple_GET_SIZE(key))};
}

// False if it is out of bounds.
bool add_index(int64_t& offset, const Array& array, int d, PyObject* integer) {
    int overflow = 0;
    int64_t index = PyLong_CheckExact(integer) ? PyLong_AsLongAndOverflow(integer, &overflow)
                                               : PyNumber_AsSsize_t(integer, nullptr);
    if (index < 0) index += array.shape[d];
    if (overflow || index < 0 || index >= array.shape[d]) return false;
    return offset += index * array.strides()[d], true;
}

bool find_element(int64_t& offset, const Array& array, std::span<PyObject* const> parts) {
    if (int(parts.size()) != array.ndim) return false;
    offset = array.offset;
    for (int d = 0; d < array.ndim; ++d) {
        if (!is_integer(parts[d]) || !add_index(offset, array, d, parts[d])) return false;
    }
    return true;
}

// Null unless the key is valid, and only has integers, slices, None and an ellipsis.
nb::object find_view(Array& array, std::span<PyObject* const> parts) {
    int taken = 0, ellipses = 0;
    if (parts.size() + array.ndim > NPY_MAXDIMS) return {};
    for (PyObject* part : parts) {
        if (PySlice_Check(part) || is_integer(part)) {
            ++taken;
        } else if (part != Py_None && (part != Py_Ellipsis || ellipses++)) {
            return {};
        }
    }
    if (taken > array.ndim) return {};
    intptr_t shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    int64_t offset = array.offset;
    int d = 0, ndim = 0;
    auto add = [&](intptr_t length, intptr_t stride) {
        shape[ndim] = length, strides[ndim++] = stride;
    };
    auto keep_until = [&](int end) {
        for (; d < end; ++d) add(array.shape[d], array.strides()[d]);
    };
    for (PyObject* part : parts) {
        if (PySlice_Check(part)) {
            Py_ssize_t start, stop, step;
            if (PySlice_Unpack(part, &start, &stop, &step) < 0) throw nb::python_error();
            const Py_ssize_t length = PySlice_AdjustIndices(array.shape[d], &start, &stop, step);
            if (!length) start = 0, step = 1;
            offset += start * array.strides()[d];
            add(length, uint64_t(step) * array.strides()[d++]);
        } else if (part == Py_None) {
            add(1, 0);
        } else if (part == Py_Ellipsis) {
            keep_until(d + array.ndim - taken);
        } else if (!add_index(offset, array, d++, part)) {
            return {};
        }
    }
    keep_until(array.ndim);
    return make_view(array, ndim, shape, strides, offset);
}

bool is_worthwhile(const Array& array) {
    return array.count >= limits.tile / 2 ||
           (array.count >= limits.smallest_recorded && ranks::counts_as_pending(array));
}

bool read_mask(Argument& mask, const Array& array, PyObject* key) {
    return array.ndim && array.count >= limits.smallest_recorded && mask.read(key) && mask.array &&
           mask.type == NPY_BOOL && mask.array->has_shape_of(array) &&
           (is_worthwhile(array) || is_worthwhile(*mask.array));
}

template <class Index>
bool take_now(Array& result, const Array& source, const Array& indices) {
    return array::with_item_size(source.item_size, [&]<int kSize>() {
        const char *from = source.data(), *index = indices.data();
        char* to = result.data();
        const int64_t length = source.count, stride = source.strides()[0];
        for (int64_t i = 0; i < indices.count; ++i, index += indices.strides()[0]) {
            const int64_t at = *reinterpret_cast<const Index*>(index);
            if (at < -length || at >= length) return false;
            std::memcpy(to + i * kSize, from + (at < 0 ? at + length : at) * stride, kSize);
        }
        return true;
    });
}

// For a vector and a short vector of valid indices. Otherwise null.
nb::object take_few(Array& source, Array* indices) {
    if (!indices || source.ndim != 1 || indices->ndim != 1 || !indices->count ||
        indices->count >= limits.tile / 2 || !source.storage->is_ready(false) ||
        !indices->storage->is_ready(false))
        return {};
    const auto take = indices->type == NPY_INT64    ? take_now<int64_t>
                      : indices->type == NPY_INT32  ? take_now<int32_t>
                      : indices->type == NPY_UINT32 ? take_now<uint32_t>
                                                    : nullptr;
    if (!take) return {};
    source.storage->buffer.note_read(), indices->storage->buffer.note_read();
    nb::object result = make_array(source.type, 1, indices->shape);
    allocate(lazy(result));
    return take(lazy(result), source, *indices) ? result : nb::object();
}

// Whether the key may pick many elements, or long rows. Asking Python takes microseconds.
bool may_select_much(const Array& array, std::span<PyObject* const> parts) {
    auto size_of = [](PyObject* part) -> int64_t {
        if (const Array* index = as_lazy(part)) return index->count;
        return PyArray_Check(part) ? PyArray_SIZE(as_array(part)) : 0;
    };
    if (ranks::is_split(array)) return true;  // or else all of it would be gathered
    int64_t row = array.count;
    for (int d = 0; d < array.ndim && d < int(parts.size()) && parts[d] != Py_Ellipsis; ++d) {
        if (size_of(parts[d]) >= limits.smallest_recorded) return true;
        if (!PySlice_Check(parts[d]) && row) row /= array.shape[d];
    }
    return row >= limits.smallest_recorded || (device::is_open && device::has(array));
}

inline nb::object get_element(Array& array, int64_t offset) {
    if (ranks::is_split(array)) [[unlikely]] {
        if (nb::object scalar = ranks::read_element(array, offset)) return scalar;
    }
    if (!device::is_open || !device::fetch_element(array, offset))
        settle(array, false, "reading one element");
    char* element = array.storage->buffer.memory->data + offset;
    if (array.type != NPY_DOUBLE) return checked(PyArray_Scalar(element, array.dtype(), nullptr));
    const double value = *reinterpret_cast<double*>(element);
    nb::object scalar = checked(PyArrayScalar_New(Double));
    PyArrayScalar_ASSIGN(scalar.ptr(), Double, value);
    return scalar;
}

PyObject* cached_hook(PyObject*& cache, const char* name) {
    if (!cache) cache = array_hook(name).release().ptr();
    return cache;
}

}  // namespace

nb::object get_row(Array& array, int64_t index) {
    const int64_t offset = array.offset + index * array.strides()[0];
    if (array.ndim == 1) return get_element(array, offset);
    return make_view(array, array.ndim - 1, array.shape + 1, array.strides() + 1, offset);
}

nb::object get_item(Array& array, PyObject* key) {
    static PyObject *tiled = nullptr, *plain = nullptr;
    const auto parts = parts_of(key);
    if (int64_t offset; find_element(offset, array, parts)) return get_element(array, offset);
    if (nb::object view = find_view(array, parts)) return view;
    if (Argument mask; read_mask(mask, array, key)) {
        if (nb::object chosen = read_masked(array, *mask.array)) return chosen;
    }
    if (nb::object result = take_few(array, as_lazy(key))) return result;
    PyObject* values[] = {array.object(), key};
    if (may_select_much(array, parts)) {
        nb::object result =
            call_tiled(cached_hook(tiled, "get_tiled"), {values, 2}, limits.tile / 2);
        if (result) return result;
    }
    return call_numpy(cached_hook(plain, "getitem"), {values, 2}, {.only_reads = 0b11},
                      "indexing with arrays");
}

void set_item(Array& array, PyObject* key, PyObject* value) {
    static PyObject *tiled = nullptr, *plain = nullptr;
    if (!value) {
        PyErr_SetString(PyExc_ValueError, "cannot delete array elements");
        throw nb::python_error();
    }
    const auto parts = parts_of(key);
    int64_t offset;
    const bool is_element = find_element(offset, array, parts);
    if (is_element && array.is_writeable && array.storage->is_ready(true)) {
        if (array.type == NPY_DOUBLE && PyFloat_Check(value)) {
            char* element = array.storage->buffer.memory->data + offset;
            return void(*reinterpret_cast<double*>(element) = PyFloat_AS_DOUBLE(value));
        }
        // Converting it may run Python, so the array is written only afterwards.
        if (array::Operand constant;
            is_scalar(value) && set_constant(constant, value, array.type)) {
            settle(array, true, "writing one element");
            std::memcpy(array.storage->buffer.memory->data + offset, constant.constant,
                        constant.size);
            return;
        }
    } else if (!is_element || is_scalar(value)) {
        const nb::object view = find_view(array, parts);
        if (view && assign(lazy(view), value)) return;
        if (view && !is_element && ranks::is_split(array)) {  // so that only the view is gathered
            PyObject* values[] = {view.ptr(), Py_Ellipsis, value};
            call_numpy(cached_hook(plain, "setitem"), {values, 3}, {.only_reads = 0b110},
                       "assignment");
            return;
        }
        if (Argument mask;
            !view && read_mask(mask, array, key) && write_masked(array, *mask.array, value))
            return;
        PyObject* values[] = {array.object(), key, value};
        if (!view && may_select_much(array, parts) &&
            call_tiled(cached_hook(tiled, "set_tiled"), {values, 3}, limits.tile / 2))
            return;
    }
    PyObject* values[] = {array.object(), key, value};
    call_numpy(cached_hook(plain, "setitem"), {values, 3}, {.only_reads = 0b110}, "assignment");
}

}  // namespace starloom::arrays
