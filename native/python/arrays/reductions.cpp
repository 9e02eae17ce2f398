#include "python/arrays/reductions.hpp"

#include <bit>

#include "array/items.hpp"
#include "array/rows.hpp"
#include "python/arrays/fallback.hpp"
#include "python/arrays/ranks/job.hpp"
#include "python/arrays/recording.hpp"
#include "python/arrays/settle.hpp"

namespace starloom::arrays {
namespace {

using array::limits;
using array::Operation;

constexpr int64_t kMostFinished = 1 << 14;  // partial results, which every rank gets

// As a mask. Zero if there are none, or if NumPy would refuse them.
unsigned read_axes(PyObject* const& axis, int ndim) {
    if (axis == Py_None) return (1u << ndim) - 1;
    std::span<PyObject* const> listed(&axis, 1);
    if (PyTuple_CheckExact(axis)) listed = {PySequence_Fast_ITEMS(axis), size_t(Py_SIZE(axis))};
    unsigned mask = 0;
    for (PyObject* each : listed) {
        if (!PyLong_CheckExact(each) && !Py_IS_TYPE(each, &PyLongArrType_Type)) return 0;
        const Py_ssize_t d = PyNumber_AsSsize_t(each, nullptr);
        if (d < -ndim || d >= ndim) return 0;
        mask |= 1u << (d + ndim) % ndim;
    }
    return std::popcount(mask) == int(listed.size()) ? mask : 0;
}

// For a result that nothing else refers to.
void drop_axes(Array& array, unsigned axes) {
    intptr_t shape[kMostDimensions], strides[kMostDimensions];
    int ndim = 0;
    for (int d = 0; d < array.ndim; ++d) {
        if (!(axes >> d & 1)) shape[ndim] = array.shape[d], strides[ndim++] = array.strides()[d];
    }
    array.set_dimensions(ndim, shape, strides);
}

// For a small array that is ready. The bits are NumPy's.
nb::object reduce_now(Ufunc& ufunc, Array& array, unsigned axes, bool keeps_axes, bool is_exact,
                      nb::handle identity) {
    const int types[] = {array.type, array.type};
    const Resolution* resolution = ufunc.resolve(types);
    array::Operand start;
    if (!resolution || resolution->types[0] != array.type || resolution->types[2] != array.type ||
        !resolution->loops[0].numpys_function || !set_constant(start, identity.ptr(), array.type) ||
        !array.storage->is_ready(false))
        return {};
    intptr_t shape[kMostDimensions];
    int64_t outer_stride = INT64_MAX;
    int long_axes = 0;
    for (int d = 0; d < array.ndim; ++d) {
        shape[d] = axes >> d & 1 ? 1 : array.shape[d];
        if (array.shape[d] == 1) continue;
        const int64_t stride = array.strides()[d];
        if (stride <= 0 || stride >= std::exchange(outer_stride, stride) ||
            ++long_axes > array::kMaxAxes)
            return {};
    }
    nb::object object = make_array(array.type, array.ndim, shape);
    Array& result = lazy(object);
    array::LoopBox box;
    for (int d = 0; d < array.ndim; ++d) {
        const int64_t stride = axes >> d & 1 ? 0 : result.strides()[d];
        box.add_inner(array.shape[d], {stride, array.strides()[d], stride});
    }
    // NumPy may copy rows together before it adds them in pairs.
    if (!is_exact && box.ndim > 1 && !box.inner().strides[0] && !array.is_contiguous()) return {};
    allocate(result);
    const int64_t step = result.item_size, nowhere = 0;
    array::copy_box(result.data(), &step, start.constant, &nowhere, &result.count, 1, step);
    array.storage->buffer.note_read();
    const array::Loop& loop = resolution->loops[0];
    if (loop.may_warn) clear_float_errors();
    array::reduce_over(loop, result.data(), array.data(), box);
    if (loop.may_warn) give_float_errors("reduce");
    if (!keeps_axes) drop_axes(result, axes);
    return result.ndim ? object : make_scalar(result.type, result.data());
}

nb::object finish(Ufunc& ufunc, nb::object partial, unsigned axes, nb::handle identity) {
    while (lazy(partial).count >= kMostFinished) {
        nb::object fewer = reduce_segments(&ufunc, lazy(partial), axes, identity);
        if (!fewer) break;
        partial = std::move(fewer);
    }
    PyObject* values[] = {partial.ptr(), Py_None,
                          reinterpret_cast<PyObject*>(lazy(partial).dtype())};
    return call_numpy(nb::getattr(ufunc.object(), "reduce").ptr(), {values, 3}, {.only_reads = 1},
                      "a reduction to one number");
}

}  // namespace

nb::object reduce(Ufunc& ufunc, Array& array, PyObject* axis, bool keeps_axes,
                  nb::handle identity) {
    static PyObject* add = nullptr;
    if (!add) add = array_hook("add").release().ptr();
    Argument start;
    const unsigned axes = array.ndim <= kMostDimensions ? read_axes(axis, array.ndim) : 0;
    if (!axes || !array.count || !start.read(identity.ptr())) return {};
    const bool adds = ufunc.object() == add, is_total = std::popcount(axes) == array.ndim;
    // If it is not, the way that it is done must not depend on timing.
    const bool is_exact = !adds || PyTypeNum_ISINTEGER(start.type) || start.type == NPY_BOOL;
    // `any` and `all` stop at the first element that decides.
    const bool is_worthwhile = is_total ? array.count >= 2 * limits.tile && start.type != NPY_BOOL
                                        : array.count >= limits.tile / 16;
    if (!is_worthwhile && !(is_exact && ranks::counts_as_pending(array))) {
        return array.count < limits.smallest_recorded && start.type == array.type
                   ? reduce_now(ufunc, array, axes, keeps_axes, is_exact, identity)
                   : nb::object();
    }
    int64_t kept = 1;
    for (int d = 0; d < array.ndim; ++d) kept *= axes >> d & 1 ? 1 : array.shape[d];
    const bool counts = adds && array.type == NPY_BOOL && start.type == NPY_INT64;
    nb::object result = reduce_segments(counts ? nullptr : &ufunc, array, axes, identity);
    if (result && is_total && !keeps_axes) return finish(ufunc, std::move(result), axes, identity);
    while (result && lazy(result).count > kept)
        result = reduce_segments(&ufunc, lazy(result), axes, identity);
    if (result && !keeps_axes) drop_axes(lazy(result), axes);
    return result;
}

nb::object reduce_segments(Ufunc* ufunc, Array& array, unsigned reduced, nb::handle identity,
                           bool in_c_order) {
    Argument start;
    Frame frame;
    if (!start.read(identity.ptr()) || !frame.broadcast(array)) return {};
    const int types[] = {start.type, start.type};
    const Resolution* resolution = ufunc ? ufunc->resolve(types) : nullptr;
    if (ufunc && !resolution) return {};
    const Array* model = &array;
    frame.order_like({&model, in_c_order ? 0u : 1u});
    Operation operation;
    if (!frame.begin(operation, Operation::Kind::Reduce)) return {};
    operation.defines = true;
    operation.loop = ufunc ? &resolution->loops[0] : &array::count_loop();

    unsigned axes = array.count == 1;
    frame.for_each_axis([&](int d, int axis) { axes |= (reduced >> d & 1) << axis; });
    divide_reduction(operation, axes);
    intptr_t shape[kMostDimensions];
    std::copy_n(frame.shape, frame.ndim, shape);
    frame.for_each_axis([&](int d, int axis) {
        if (axes >> axis & 1) shape[d] = array::divide_up(shape[d], operation.segments[axis]);
    });
    const nb::object result = make_array(start.type, frame.ndim, shape, frame.order);
    if (!result) return {};
    frame.describe(operation.out, lazy(result));
    frame.describe(operation.in[0], array);
    if (ufunc && !is_same_type(array.type, start.type) &&
        !(operation.in[0].cast = cast_between(array.type, start.type)))
        return {};
    set_constant(operation.in[1], identity.ptr(), start.type);
    Array* arrays[] = {&lazy(result), &array, nullptr};
    return perform(operation, arrays) ? result : nb::object();
}

}  // namespace starloom::arrays
