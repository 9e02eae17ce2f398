#include "python/arrays/indexing.hpp"

#include <numpy/arrayscalars.h>

#include "array/items.hpp"
#include "python/arrays/device.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/fallback.hpp"
#include "python/arrays/ranks/gathering.hpp"
#include "python/arrays/recording.hpp"
#include "python/arrays/selections.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays {
namespace {

using array::limits;

[[gnu::noinline]] bool read_other_integer(PyObject* object, int64_t& value) {
    PyTypeObject* type = Py_TYPE(object);
    if (type == &PyLongArrType_Type) return value = PyArrayScalar_VAL(object, Long), true;
    if (type == &PyIntArrType_Type) return value = PyArrayScalar_VAL(object, Int), true;
    if (type == &PyUIntArrType_Type) return value = PyArrayScalar_VAL(object, UInt), true;
    const bool is_integer = type == &PyLong_Type || (type != &PySlice_Type && type != array_type &&
                                                     PyArray_IsScalar(object, Integer) &&
                                                     !PyArray_IsScalar(object, Timedelta));
    if (is_integer) value = PyNumber_AsSsize_t(object, nullptr);
    if (is_integer && value == -1 && PyErr_Occurred()) throw nb::python_error();
    return is_integer;
}

// One that is too large is clipped.
inline bool read_integer(PyObject* object, int64_t& value) {
    if (PyLong_CheckExact(object)) {
        auto* number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX < 0x030C0000
        if (std::abs(Py_SIZE(object)) < 2)
            return value = Py_SIZE(object) ? Py_SIZE(object) * number->ob_digit[0] : 0, true;
#else
        if (PyUnstable_Long_IsCompact(number))
            return value = PyUnstable_Long_CompactValue(number), true;
#endif
    }
    return !PySlice_Check(object) && read_other_integer(object, value);
}

struct Range {
    Py_ssize_t start, length, step;
};

inline Range range_of(PyObject* object, Py_ssize_t size) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    int64_t begin = 0, end = size;
    if (slice->step == Py_None && (slice->start == Py_None || read_integer(slice->start, begin)) &&
        (slice->stop == Py_None || read_integer(slice->stop, end))) {
        begin = std::clamp<int64_t>(begin < 0 ? begin + size : begin, 0, size);
        end = std::clamp<int64_t>(end < 0 ? end + size : end, 0, size);
        return begin < end ? Range{begin, end - begin, 1} : Range{0, 0, 1};
    }
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(object, &start, &stop, &step) < 0) throw nb::python_error();
    const Py_ssize_t length = PySlice_AdjustIndices(size, &start, &stop, step);
    return length ? Range{start, length, step} : Range{0, 0, 1};
}

std::span<PyObject* const> parts_of(PyObject* const& key) {
    if (!PyTuple_CheckExact(key)) return {&key, 1};
    return {PySequence_Fast_ITEMS(key), size_t(PyTuple_GET_SIZE(key))};
}

// False unless it is an integer within the bounds.
inline bool add_index(int64_t& offset, const Array& array, int d, PyObject* part) {
    int64_t index;
    if (!read_integer(part, index)) return false;
    if (index < 0) index += array.shape[d];
    if (index < 0 || index >= array.shape[d]) return false;
    return offset += index * array.strides()[d], true;
}

inline bool find_element(int64_t& offset, const Array& array, std::span<PyObject* const> parts) {
    if (int(parts.size()) != array.ndim) return false;
    offset = array.offset;
    for (int d = 0; d < array.ndim; ++d) {
        if (!add_index(offset, array, d, parts[d])) return false;
    }
    return true;
}

struct View {
    int ndim = 0;
    int64_t offset;
    intptr_t shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];

    // False unless the key is valid, and only has integers, slices, None and an ellipsis.
    bool find(const Array& array, std::span<PyObject* const> parts) {
        int taken = 0, ellipses = 0, d = 0;
        for (PyObject* part : parts) {
            if (int64_t index; PySlice_Check(part) || read_integer(part, index)) {
                ++taken;
            } else if (part != Py_None && (part != Py_Ellipsis || ellipses++)) {
                return false;
            }
        }
        if (parts.size() + array.ndim > NPY_MAXDIMS || taken > array.ndim) return false;
        offset = array.offset;
        auto keep_until = [&](int end) {
            for (; d < end; ++d) add(array.shape[d], array.strides()[d]);
        };
        for (PyObject* part : parts) {
            if (PySlice_Check(part)) {
                const auto [start, length, step] = range_of(part, array.shape[d]);
                offset += start * array.strides()[d];
                add(length, uint64_t(step) * array.strides()[d++]);
            } else if (part == Py_None) {
                add(1, 0);
            } else if (part == Py_Ellipsis) {
                keep_until(d + array.ndim - taken);
            } else if (!add_index(offset, array, d++, part)) {
                return false;
            }
        }
        keep_until(array.ndim);
        return true;
    }
    void add(intptr_t length, intptr_t stride) { shape[ndim] = length, strides[ndim++] = stride; }
    nb::object of(Array& array) const { return make_view(array, ndim, shape, strides, offset); }

    // `a[i:j] += b` ends by assigning the view to itself.
    bool is_already(const Array* value, const Array& array) const {
        if (!value || value->storage != array.storage || value->type != array.type ||
            value->offset != offset || value->ndim != ndim)
            return false;
        for (int d = 0; d < ndim; ++d) {
            if (value->shape[d] != shape[d] || value->strides()[d] != strides[d]) return false;
        }
        return true;
    }
};

bool is_worthwhile(const Array& array) {
    return array.count >= limits.tile / 2 ||
           (array.count >= limits.smallest_recorded && ranks::counts_as_pending(array));
}

bool read_mask(Argument& mask, const Array& array, PyObject* key) {
    const bool is_large = array.count >= limits.smallest_recorded;
    return array.ndim && (is_large || as_lazy(key)) && mask.read(key) && mask.array &&
           mask.type == NPY_BOOL && mask.array->has_shape_of(array) &&
           ((is_at_hand(array) && is_at_hand(*mask.array)) ||
            (is_large && (is_worthwhile(array) || is_worthwhile(*mask.array))));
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
    if (!indices || source.ndim != 1 || indices->ndim != 1 || indices->count >= limits.tile / 2 ||
        !source.storage->is_ready(false) || !indices->storage->is_ready(false))
        return {};
    const auto take = indices->type == NPY_INT64    ? take_now<int64_t>
                      : indices->type == NPY_INT32  ? take_now<int32_t>
                      : indices->type == NPY_UINT32 ? take_now<uint32_t>
                                                    : nullptr;
    if (!take) return {};
    if (!indices->count) return make_empty(source.type);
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
    return make_scalar(array.type, array.storage->buffer.memory->data + offset);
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
    if (View view; view.find(array, parts)) return view.of(array);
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
        View found;
        const bool is_view = found.find(array, parts);
        if (is_view && array.is_writeable && found.is_already(as_lazy(value), array)) return;
        const nb::object view = is_view ? found.of(array) : nb::object();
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
