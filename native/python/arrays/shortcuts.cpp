#include "python/arrays/shortcuts.hpp"

#include <map>

#include "python/arrays/device.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/ranks/splitting.hpp"
#include "python/arrays/recording.hpp"
#include "python/arrays/reductions.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays {
namespace {

using array::limits;

int64_t largest_product() { return limits.tile / 2; }  // multiplications, made with the GIL
// Larger zeros take no memory until they are written, as in NumPy.
constexpr size_t kLargestFilledZeros = 32 << 20;

struct Shape {
    int ndim = 0;
    intptr_t lengths[kMostDimensions];

    // From one integer, a sequence of them, or several.
    bool read(std::span<PyObject* const> values) {
        if (values.size() == 1 && (PyTuple_CheckExact(values[0]) || PyList_CheckExact(values[0])))
            values = {PySequence_Fast_ITEMS(values[0]),
                      size_t(PySequence_Fast_GET_SIZE(values[0]))};
        if (values.size() > kMostDimensions) return false;
        for (PyObject* value : values) {
            if (!PyLong_CheckExact(value) && !PyArray_IsScalar(value, Long)) return false;
            lengths[ndim++] = PyNumber_AsSsize_t(value, nullptr);
        }
        return true;
    }
    bool has_elements() const {
        return std::all_of(lengths, lengths + ndim, [](intptr_t n) { return n > 0; });
    }
};

bool repeats_default(PyObject* name, PyObject* value, const char* order) {
    if (value == Py_None) return is_text(name, "shape") || is_text(name, "device");
    return PyBool_Check(value) ? is_text(name, "subok")
                               : is_text(name, "order") && is_text(value, order);
}

// NumPy's own functions pass the order on.
bool has_only_c_order(Arguments arguments) {
    return !arguments.keywords ||
           (arguments.keyword_count() == 1 && is_text(arguments.keyword(0), "order") &&
            is_text(arguments.values[arguments.count], "C"));
}

// For `f(x)` and `f(x, dtype)`, with keywords that only repeat the defaults. Otherwise -1.
int type_after_first(Arguments arguments, int otherwise, const char* default_order = "K") {
    if (!arguments.count || arguments.count > 2) return -1;
    PyObject* dtype = arguments.count == 2 ? arguments.values[1] : nullptr;
    for (size_t i = 0; i < arguments.keyword_count(); ++i) {
        PyObject *name = arguments.keyword(i), *value = arguments.values[arguments.count + i];
        if (is_text(name, "dtype") && !dtype) {
            dtype = value;
        } else if (!repeats_default(name, value, default_order)) {
            return -1;
        }
    }
    return type_number(dtype, otherwise);
}

Array* first_array(Arguments arguments) {
    return arguments.count ? as_lazy(arguments.values[0]) : nullptr;
}

enum class Contents { Arbitrary, Zeros, Ones };

nb::object fill_with(nb::object made, int value) {
    return assign(lazy(made), nb::int_(value).ptr(), true) ? made : nb::object();
}

nb::object fill(nb::object made, Contents contents) {
    if (!made || is_inside_task()) return {};
    Array& array = lazy(made);
    const bool is_small = array.count < limits.smallest_recorded;
    if (has_joined_ranks && contents != Contents::Ones && ranks::splits_here()) {
        const bool is_zeros = contents == Contents::Zeros;
        const size_t share = array.storage->buffer.bytes / ranks::job->ranks;
        if (is_zeros && !is_small && share <= kLargestFilledZeros)
            return fill_with(std::move(made), 0);
        // Ranks compare the arrays that they all have, so those can't be arbitrary.
        if (!ranks::split_new(array, is_zeros)) allocate(array, true);
    } else if (contents == Contents::Arbitrary) {
        if (is_small) allocate(array);
    } else if (contents == Contents::Zeros &&
               (is_small || array.count < limits.tile / 4 ||
                (array.storage->buffer.bytes > kLargestFilledZeros && !device::is_preferred()))) {
        allocate(array, true);
    } else {
        return fill_with(std::move(made), contents == Contents::Ones);
    }
    return made;
}

template <Contents kContents>
nb::object create(PyObject*, Arguments arguments) {
    Shape shape;
    const int type = type_after_first(arguments, NPY_DOUBLE, "C");
    if (type < 0 || !shape.read({arguments.values, 1}) || !shape.has_elements()) return {};
    return fill(make_array(type, shape.ndim, shape.lengths), kContents);
}

nb::object full(PyObject*, Arguments arguments) {
    Shape shape;
    Argument value;
    if (arguments.count != 2 || !value.read(arguments.values[1]) || value.array ||
        !shape.read({arguments.values, 1}) || !shape.has_elements() || is_inside_task())
        return {};
    constexpr int kOfPython[] = {NPY_LONG, NPY_DOUBLE, NPY_CDOUBLE};
    const int own = value.type < kTypeCount ? value.type : kOfPython[value.type - kPythonInt];
    const int type = type_after_first({arguments.values + 1, 1, arguments.keywords}, own, "C");
    if (type != own && !(type == NPY_DOUBLE && own == NPY_LONG) &&
        !(type == NPY_FLOAT && own == NPY_DOUBLE))
        return {};
    const nb::object made = make_array(type, shape.ndim, shape.lengths);
    return made && assign(lazy(made), value.scalar, true) ? made : nb::object();
}

template <Contents kContents>
nb::object create_like(PyObject*, Arguments arguments) {
    Array* model = first_array(arguments);
    const int type = model ? type_after_first(arguments, model->type) : -1;
    return type < 0 ? nb::object() : fill(make_like(*model, type, 'K'), kContents);
}

template <char kOrder>
nb::object copy(PyObject*, Arguments arguments) {
    Array* array = first_array(arguments);
    return array && arguments.total() == 1 ? copy_of(*array, array->type, kOrder) : nb::object();
}

nb::object convert(PyObject*, Arguments arguments) {
    Array* array = first_array(arguments);
    const int type = array ? type_after_first(arguments, array->type) : -1;
    return type < 0 ? nb::object() : copy_of(*array, type, 'K');
}

nb::object astype(PyObject* original, Arguments arguments) {
    const bool has_type = arguments.count == 2 && arguments.values[1] != Py_None;
    return has_type ? convert(original, arguments) : nb::object();
}

nb::object asarray(PyObject* original, Arguments arguments) {
    Array* array = first_array(arguments);
    const int type = array ? type_after_first(arguments, array->type) : -1;
    if (type < 0) return {};
    if (type == array->type) return nb::borrow(array->object());
    return is_same_type(type, array->type) ? nb::object() : convert(original, arguments);
}

nb::object reshape(PyObject*, Arguments arguments) {
    Array* array = first_array(arguments);
    if (!array || !has_only_c_order(arguments) || arguments.count < 2) return {};
    const Arguments shape{arguments.values + 1, arguments.count - 1};
    if (nb::object view = reshaped_view(*array, shape)) return view;
    const nb::object copy =
        array->is_contiguous() ? nb::object() : copy_of(*array, array->type, 'C');
    return copy ? reshaped_view(lazy(copy), shape) : nb::object();
}

template <bool kCopies>
nb::object flatten(PyObject*, Arguments arguments) {
    Array* array = first_array(arguments);
    if (!array || arguments.count != 1 || !has_only_c_order(arguments) || !array->count) return {};
    const intptr_t length = array->count, stride = array->item_size;
    if (!kCopies && array->is_contiguous())
        return make_view(*array, 1, &length, &stride, array->offset);
    const nb::object copy = copy_of(*array, array->type, 'C');
    if (copy) lazy(copy).set_dimensions(1, &length, &stride);
    return copy;
}

nb::object where(PyObject* original, Arguments arguments) {
    if (arguments.count != 3 || arguments.keywords || is_inside_task()) return {};
    return apply(Ufunc::of(original), {arguments.values, 3});
}

// For short contiguous arrays of one type, along their first axis.
nb::object concatenate(PyObject*, Arguments arguments) {
    PyObject* list = arguments.total() == 1 && arguments.count ? arguments.values[0] : Py_None;
    if (!PyTuple_CheckExact(list) && !PyList_CheckExact(list)) return {};
    const std::span parts(PySequence_Fast_ITEMS(list), PySequence_Fast_GET_SIZE(list));
    const Array* first = parts.empty() ? nullptr : as_lazy(parts[0]);
    if (!first || !first->ndim || is_inside_task()) return {};
    intptr_t shape[NPY_MAXDIMS];
    std::copy_n(first->shape, first->ndim, shape);
    shape[0] = 0;
    for (PyObject* each : parts) {
        const Array* part = as_lazy(each);
        if (!part || part->type != first->type || !part->count || part->count >= limits.tile / 2 ||
            !std::equal(shape + 1, shape + first->ndim, part->shape + !!part->ndim,
                        part->shape + part->ndim) ||
            !part->ndim || !part->is_contiguous() || !part->storage->is_ready(false))
            return {};
        shape[0] += part->shape[0];
    }
    nb::object result = make_array(first->type, first->ndim, shape);
    if (!result || (lazy(result).count >= limits.tile && ranks::splits_here())) return {};
    allocate(lazy(result));
    char* to = lazy(result).data();
    for (PyObject* each : parts) {
        const Array& part = lazy(each);
        part.storage->buffer.note_read();
        to = std::copy_n(part.data(), part.count * part.item_size, to);
    }
    return result;
}

// A reduction of all elements is NumPy's up to this size, as in reductions.cpp.
nb::object total(PyObject* original, Arguments arguments) {
    Array* array = arguments.total() == 1 ? first_array(arguments) : nullptr;
    if (!array || array->count >= 2 * limits.tile || !array->storage->is_ready(false)) return {};
    return call_numpy(original, arguments, {.only_reads = 1}, "a short reduction");
}

constexpr const char* kReducers[] = {"add", "minimum", "maximum"};

// For `sum`, `min` and `max`, with an axis and `keepdims` at most.
template <int kReducer>
nb::object reduction(PyObject* original, Arguments arguments) {
    static Ufunc* ufunc = nullptr;
    static PyObject* identities[kTypeCount] = {};
    Array* array = arguments.count <= 2 ? first_array(arguments) : nullptr;
    if (!array || is_inside_task()) return {};
    PyObject *axis = arguments.count == 2 ? arguments.values[1] : Py_None, *keepdims = Py_False;
    for (size_t i = 0; i < arguments.keyword_count(); ++i) {
        PyObject *name = arguments.keyword(i), *value = arguments.values[arguments.count + i];
        if (arguments.count == 1 && is_text(name, "axis")) {
            axis = value;
        } else if (is_text(name, "keepdims") && PyBool_Check(value)) {
            keepdims = value;
        } else {
            return {};
        }
    }
    if (!ufunc) ufunc = &Ufunc::of(array_hook(kReducers[kReducer]).ptr());
    PyObject*& identity = identities[array->type];
    if (!identity) {
        const nb::handle dtype = reinterpret_cast<PyObject*>(array->dtype());
        identity = array_hook("identity_of")(nb::handle(ufunc->object()), dtype).release().ptr();
    }
    nb::object result = reduce(*ufunc, *array, axis, keepdims == Py_True, identity);
    return result ? result : total(original, arguments);
}

nb::object flip(PyObject*, Arguments arguments) {
    Array* array = arguments.total() == 1 ? first_array(arguments) : nullptr;
    if (!array || !array->ndim || !array->count) return {};
    intptr_t strides[NPY_MAXDIMS];
    int64_t offset = array->offset;
    for (int d = 0; d < array->ndim; ++d)
        offset -= (array->shape[d] - 1) * (strides[d] = -array->strides()[d]);
    return make_view(*array, array->ndim, array->shape, strides, offset);
}

nb::object dot(PyObject*, Arguments arguments) {
    if (arguments.count != 2 || arguments.keywords) return {};
    return small_product(arguments.values[0], arguments.values[1], "dot");
}

nb::object dot_of_vectors(Array& a, Array& b, const char* name) {
    a.storage->buffer.note_read(), b.storage->buffer.note_read();
    alignas(16) char sum[array::kLargestItem];
    run_watched(name, true, [&] {
        PyDataType_GetArrFuncs(a.dtype())->dotfunc(a.data(), a.strides()[0], b.data(),
                                                   b.strides()[0], sum, a.count, nullptr);
    });
    return make_scalar(a.type, sum);
}

// For NumPy's functions in C that look at no element and call no Python with the array. They get
// a plain array at a made-up address, so that nothing has to be computed.
nb::object only_views(PyObject* original, Arguments arguments) {
    constexpr uintptr_t kMadeUp = uintptr_t{1} << 62;
    Array* array = first_array(arguments);
    if (!array || arguments.total() > NPY_MAXDIMS) return {};
    const nb::object stand_in =
        plain_view_at(*array, reinterpret_cast<char*>(kMadeUp + array->offset));
    PyObject* values[NPY_MAXDIMS];
    std::copy_n(arguments.values, arguments.total(), values);
    values[0] = stand_in.ptr();
    nb::object result =
        checked(PyObject_Vectorcall(original, values, arguments.count, arguments.keywords));
    if (result.is(stand_in)) return nb::borrow(array->object());
    PyArrayObject* plain = as_array(result);
    if (!plain) return result;
    const int type = type_number(PyArray_DESCR(plain));
    if (type < 0 || !PyArray_ISALIGNED(plain) || PyArray_BASE(plain) != stand_in.ptr() ||
        PyDataType_ALIGNMENT(dtypes[type]) > PyDataType_ALIGNMENT(array->dtype()))
        return {};
    nb::object view =
        make_view(*array, PyArray_NDIM(plain), PyArray_DIMS(plain), PyArray_STRIDES(plain),
                  reinterpret_cast<uintptr_t>(PyArray_DATA(plain)) - kMadeUp);
    lazy(view).type = type;
    lazy(view).item_size = PyArray_ITEMSIZE(plain);
    lazy(view).is_writeable &= PyArray_ISWRITEABLE(plain);
    lazy(view).warns_of_writes &= PyArray_ISWRITEABLE(plain);
    return view;
}

// Finds strides for `shape` over the array's memory. Each run of its dimensions that merges or
// splits must be contiguous.
bool find_strides(const Array& array, const Shape& shape, intptr_t* strides) {
    int from = array.ndim - 1;
    int64_t left = 1, stride = array.item_size;  // of the run that is being used up
    for (int d = shape.ndim; d-- > 0;) {
        for (; left % shape.lengths[d] && from >= 0; --from) {
            if (array.shape[from] == 1) continue;
            if (left == 1) stride = array.strides()[from];
            if (array.strides()[from] != stride * left) return false;
            left *= array.shape[from];
        }
        strides[d] = stride;
        stride *= shape.lengths[d];
        left /= shape.lengths[d];
    }
    return true;
}

}  // namespace

nb::object reshaped_view(Array& array, Arguments given) {
    Shape shape;
    if (!array.count || !shape.read({given.values, given.count})) return {};
    intptr_t *unknown = nullptr, known = 1;
    for (intptr_t& length : std::span(shape.lengths, shape.ndim)) {
        if (length == -1 && !unknown) {
            unknown = &length;
        } else if (length < 1 || __builtin_mul_overflow(known, length, &known)) {
            return {};
        }
    }
    if (unknown) known *= * unknown = array.count / known;
    intptr_t strides[kMostDimensions];
    if (known != array.count || !find_strides(array, shape, strides)) return {};
    return make_view(array, shape.ndim, shape.lengths, strides, array.offset);
}

nb::object transposed(Array& array) {
    intptr_t shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    std::reverse_copy(array.shape, array.shape + array.ndim, shape);
    std::reverse_copy(array.strides(), array.strides() + array.ndim, strides);
    return make_view(array, array.ndim, shape, strides, array.offset);
}

nb::object small_product(PyObject* left, PyObject* right, const char* name) {
    static Ufunc* matmul = nullptr;
    Array *a = as_lazy(left), *b = as_lazy(right);
    if (a && b && a->ndim == 1 && b->ndim == 1 && a->count == b->count && a->type == b->type &&
        a->count <= largest_product() && PyTypeNum_ISFLOAT(a->type) && a->type != NPY_HALF &&
        a->strides()[0] >= 0 && b->strides()[0] >= 0 && a->storage->is_ready(false) &&
        b->storage->is_ready(false))
        return dot_of_vectors(*a, *b, name);
    for (Array* vector : {a, b}) {  // BLAS takes no negative stride
        if (!a || !b || vector->ndim != 1 || vector->strides()[0] >= 0 ||
            vector->count > largest_product())
            continue;
        const nb::object copy = copy_of(*vector, vector->type, 'C');
        return copy ? small_product(vector == a ? copy.ptr() : left,
                                    vector == a ? right : copy.ptr(), name)
                    : copy;
    }
    auto suits = [](const Array* array) {
        return array && !ranks::is_split(*array) && (array->ndim == 1 || array->ndim == 2) &&
               array->count && array->strides()[0] > 0 && array->strides()[array->ndim - 1] > 0;
    };
    if (!suits(a) || !suits(b) || a->type != b->type || a->shape[a->ndim - 1] != b->shape[0])
        return {};
    const bool has_rows = a->ndim == 2, has_columns = b->ndim == 2;
    const intptr_t m = has_rows ? a->shape[0] : 1, n = b->shape[0],
                   p = has_columns ? b->shape[1] : 1;
    if (double(m) * n * p > largest_product()) return {};
    if (!matmul) matmul = &Ufunc::of(array_hook("matmul").ptr());
    const int types[] = {a->type, a->type};
    const Resolution* resolution = matmul->resolve(types);
    if (!resolution) return {};
    settle(*a, false, name), settle(*b, false, name);
    if (a->storage->buffer.is_unwritten()) return {};  // another thread has come between

    const intptr_t shape[] = {has_rows ? m : p, p}, size = a->item_size;
    alignas(16) char scalar[array::kLargestItem];
    nb::object result;
    if (has_rows || has_columns)
        allocate(lazy(result = make_array(a->type, has_rows + has_columns, shape)));
    char* data[] = {a->data(), b->data(), result ? lazy(result).data() : scalar};
    // As for any generalised ufunc: the outer loop's length and steps come first.
    const intptr_t lengths[] = {1, m, n, p};
    const intptr_t steps[] = {0,
                              0,
                              0,
                              has_rows ? a->strides()[0] : 0,
                              a->strides()[a->ndim - 1],
                              b->strides()[0],
                              has_columns ? b->strides()[1] : 0,
                              has_rows ? p * size : 0,
                              has_columns ? size : 0};
    const array::Loop& loop = resolution->loops[0];
    run_watched(name, true, [&] {
        loop.function(data, lengths, steps, loop.data);
        if (PyErr_Occurred()) throw nb::python_error();
    });
    return result ? result : make_scalar(a->type, scalar);
}

Shortcut shortcut_named(std::string_view name) {
    static const std::map<std::string_view, Shortcut> all = {
        {"empty", create<Contents::Arbitrary>},
        {"zeros", create<Contents::Zeros>},
        {"ones", create<Contents::Ones>},
        {"full", full},
        {"empty_like", create_like<Contents::Arbitrary>},
        {"zeros_like", create_like<Contents::Zeros>},
        {"ones_like", create_like<Contents::Ones>},
        {"copy", copy<'K'>},
        {"copy_in_c_order", copy<'C'>},
        {"array", convert},
        {"astype", astype},
        {"asarray", asarray},
        {"reshape", reshape},
        {"ravel", flatten<false>},
        {"flatten", flatten<true>},
        {"where", where},
        {"dot", dot},
        {"concatenate", concatenate},
        {"total", total},
        {"sum", reduction<0>},
        {"min", reduction<1>},
        {"max", reduction<2>},
        {"flip", flip},
        {"only_views", only_views},
    };
    return all.at(name);
}

}  // namespace starloom::arrays
