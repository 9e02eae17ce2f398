#include "python/arrays/elementwise.hpp"

#include "python/arrays/device.hpp"
#include "python/arrays/recording.hpp"
#include "python/arrays/settle.hpp"

namespace starloom::arrays {
namespace {

using array::kMostInputs;
using array::Operand;
using array::Operation;

constexpr int64_t kLongestInexactStride = 1 << 20;  // beyond it, NumPy stops using vectors
constexpr int64_t kFewestRepeats = 32;

bool can_be_written(const Array& array) {
    return array.is_writeable &&
           (array.ndim == 1 ? std::abs(array.strides()[0]) >= array.item_size
                            : !overlaps_itself({nullptr, array.item_size, array.ndim, array.shape,
                                                array.strides()}));
}

bool is_same_view(const Array& a, const Array& b) {
    return a.storage == b.storage && a.offset == b.offset && a.item_size == b.item_size &&
           a.ndim == b.ndim && std::equal(a.shape, a.shape + 2 * a.ndim, b.shape);
}

bool spans_meet(const Layout& a, const Layout& b) { return a.start < b.end() && b.start < a.end(); }

// Whether the input has gaps along the output's rows, in which such a row could lie.
bool straddles_rows(const Array& input, const Array& out) {
    for (int own = input.ndim, d = out.ndim; own-- > 0 && d-- > 0;) {
        if (out.strides()[d] == out.item_size && input.shape[own] > 1 &&
            std::abs(input.strides()[own]) > input.item_size)
            return true;
    }
    return false;
}

// NumPy reads all of an input before it writes, so one that overlaps the output is copied first.
// With `is_delicate`, what NumPy does for an input near the output can't be matched.
// Two storages can have the same memory only if it came from a plain array.
bool separate(Argument& input, Array& out, bool is_delicate) {
    Array* array = input.array;
    if (!array || is_same_view(*array, out)) return true;
    if (array->storage != out.storage) {
        const array::Memory *a = array->storage->buffer.memory, *b = out.storage->buffer.memory;
        if (!a || !b || a->data >= b->data + b->bytes || b->data >= a->data + a->bytes) return true;
        return !spans_meet(array->layout(a->data), out.layout(b->data));
    }
    const Layout read = array->layout(), written = out.layout();
    if (!overlap(read, written))
        return !(is_delicate && spans_meet(read, written) && straddles_rows(*array, out));
    if (is_delicate) return false;
    nb::object copy = copy_of(*array, array->type, 'K');
    return copy && (input.replace(std::move(copy)), true);
}

// NumPy copies vectors element by element, even where their strides make it read what it wrote.
bool copies_in_turn(const Array& source, const Array& target) {
    return target.ndim == 1 && (source.type != target.type || !source.has_shape_of(target) ||
                                source.strides()[0] != target.strides()[0]);
}

bool describe_input(Operand& operand, const Frame& frame, const Argument& input, int type) {
    if (!input.array) return set_constant(operand, input.scalar, type);
    frame.describe(operand, *input.array);
    return is_same_type(input.type, type) || (operand.cast = cast_between(input.type, type));
}

// Whether NumPy would take the same code for these strides as it does for a block.
bool keeps_bits(const Operation& operation, const Resolution& resolution) {
    if (operation.loop->is_exact) return true;
    const int inner = operation.ndim - 1;
    if (operation.count() == 1 || operation.out.strides[inner] != operation.out.size) return false;
    return std::ranges::all_of(operation.inputs(), [&](const Operand& input) {
        if (!input.buffer || input.strides == array::Extents{}) return true;
        return std::ranges::all_of(input.strides, [](int64_t stride) { return stride >= 0; }) &&
               input.strides[inner] < kLongestInexactStride &&
               (input.strides[inner] || !resolution.takes_no_broadcast);
    });
}

bool is_natural(const Argument& exponent) {
    return !exponent.array &&
           PyObject_RichCompareBool(exponent.scalar, nb::int_(0).ptr(), Py_GE) > 0;
}

// One stride that leads through all its elements, or zero.
int64_t step_through(const Array& array) {
    return array.ndim == 1 ? array.strides()[0] : array.is_contiguous() ? array.item_size : 0;
}

bool lies_apart(const Array& a, int64_t a_step, const Array& b, int64_t b_step) {
    auto is_below = [](const Array& low, int64_t low_step, const Array& high, int64_t high_step) {
        return low.data() + std::max<int64_t>(low_step, 0) * (low.count - 1) + low.item_size <=
               high.data() + std::min<int64_t>(high_step, 0) * (high.count - 1);
    };
    return is_below(a, a_step, b, b_step) || is_below(b, b_step, a, a_step);
}

// The usual small operation is one call of the loop. Its arrays are ready, and have one shape and
// the loop's types.
nb::object apply_at_once(const Resolution& resolution, std::span<Argument> inputs, Array* out,
                         const Array& model) {
    const array::Loop& loop = resolution.loops[0];
    const size_t last = inputs.size();
    char* data[array::kMostLoopArguments];
    intptr_t steps[array::kMostLoopArguments];
    auto take = [&](Array& array, size_t i) {
        if (array.type != resolution.types[i] || !array.has_shape_of(model) ||
            !array.storage->is_ready(i == last))
            return false;
        array.storage->buffer.note_read();
        data[i] = array.data(), steps[i] = step_through(array);
        return steps[i] && (loop.is_exact || steps[i] == array.item_size);
    };
    if (loop.outputs > 1 || resolution.needs_natural_exponent) return {};
    if (out && !(take(*out, last) && out->is_writeable && steps[last] >= out->item_size)) return {};
    if (out && loop.needs_packed_output && steps[last] != out->item_size) return {};
    Operand constants[kMostInputs];
    for (size_t i = 0; i < last; ++i) {
        Array* array = inputs[i].array;
        if (!array) {
            if (!copy_constant(constants[i], inputs[i], resolution.types[i])) return {};
            data[i] = constants[i].constant, steps[i] = 0;
        } else if (!take(*array, i) ||
                   (out && array != out && !lies_apart(*array, steps[i], *out, steps[last]))) {
            return {};
        }
    }
    nb::object result = out ? nb::borrow(out->object())
                            : make_array(resolution.types[last], model.ndim, model.shape);
    if (!out) {
        allocate(lazy(result));
        data[last] = lazy(result).data(), steps[last] = lazy(result).item_size;
    }
    const intptr_t count = model.count;
    auto run = [&] { loop.function(data, &count, steps, loop.data); };
    loop.may_warn ? run_watched(loop.name.c_str(), !out, run) : run();
    return result;
}

// A row or a column that is repeated many times gets a copy, if it has gaps or is a part of a large
// array. Loops can then use vectors, and a later write to that array can join their kernel.
void copy_if_repeated(Argument& input, const Frame& frame) {
    Array* array = input.array;
    int64_t count = 1;
    for (int d = 0; d < frame.ndim; ++d) count *= frame.shape[d];
    if (!array || array->count < 2 || array->count * kFewestRepeats > count || has_joined_ranks ||
        device::is_open)
        return;
    const int inner = frame.order[frame.ndim - 1];
    const bool has_gaps = std::abs(frame.stride_of(*array, inner)) > array->item_size;
    const bool is_part = count >= array::limits.smallest_recorded &&
                         array->storage->buffer.bytes >= size_t(count) * array->item_size;
    if (!has_gaps && !is_part) return;
    if (nb::object copy = copy_of(*array, array->type, 'K')) input.replace(std::move(copy));
}

}  // namespace

nb::object apply(Ufunc& ufunc, std::span<PyObject* const> objects, PyObject* out_object,
                 NPY_CASTING casting) {
    const int count = objects.size();
    Argument inputs[kMostInputs], out;
    int types[kMostInputs];
    const Array* model = nullptr;
    for (int i = 0; i < count; ++i) {
        if (!inputs[i].read(objects[i])) return {};
        types[i] = inputs[i].type;
        if (inputs[i].array) model = inputs[i].array;
    }
    if (out_object && !(out.read(out_object) && out.array)) return {};
    const Resolution* resolution =
        model || out.array ? ufunc.resolve({types, size_t(count)}) : nullptr;
    if (!resolution) return {};
    if (model && model->count > 1 && model->count < array::limits.smallest_recorded &&
        !has_joined_ranks && !out.owned) {
        if (nb::object result =
                apply_at_once(*resolution, {inputs, size_t(count)}, out.array, *model))
            return result;
    }

    Frame frame;
    for (int i = 0; i < count; ++i) {
        if (inputs[i].array && !frame.broadcast(*inputs[i].array)) return {};
    }
    if (out_object && !(frame.broadcast(*out.array) &&
                        std::ranges::equal(std::span(frame.shape, frame.ndim),
                                           std::span(out.array->shape, out.array->ndim)) &&
                        can_be_written(*out.array)))
        return {};
    if (!frame.ndim || (resolution->needs_natural_exponent && !is_natural(inputs[1]))) return {};
    const int outputs = resolution->loops[0].outputs;
    if (out_object && outputs > 1) return {};

    Array* arrays[1 + kMostInputs] = {out.array};
    for (int i = 0; i < count; ++i) {
        if (out.array && !separate(inputs[i], *out.array, !resolution->loops[0].is_exact))
            return {};
        arrays[1 + i] = inputs[i].array;
    }
    frame.order_like({arrays, out.array ? 1 : size_t(1 + count)});
    Operation operation;
    if (!frame.begin(operation, Operation::Kind::Call)) return {};
    operation.input_count = count;
    operation.defines = !out.array;
    for (int i = 0; i < count && frame.ndim > 1 && resolution->loops[0].is_exact; ++i) {
        copy_if_repeated(inputs[i], frame);
        arrays[1 + i] = inputs[i].array;
    }

    nb::object results[2];
    for (int k = 0; k < outputs; ++k) {
        for (int i = 0; i < count; ++i) {
            if (!describe_input(operation.in[i], frame, inputs[i], resolution->types[i])) return {};
        }
        const int type = resolution->types[count + k];
        results[k] = out_object ? nb::borrow(out_object)
                                : make_array(type, frame.ndim, frame.shape, frame.order);
        if (!results[k]) return {};
        if (!out_object) arrays[0] = &lazy(results[k]);
        frame.describe(operation.out, *arrays[0]);
        if (out_object && !is_same_type(type, out.type) &&
            !(PyArray_CanCastTypeTo(dtypes[type], dtypes[out.type], casting) &&
              (operation.out.cast = cast_between(type, out.type))))
            return {};
        operation.loop = &resolution->loops[k];
        if (!keeps_bits(operation, *resolution) || !perform(operation, {arrays, size_t(1 + count)}))
            return {};
    }
    return outputs == 1 ? std::move(results[0]) : nb::make_tuple(results[0], results[1]);
}

bool assign(Array& target, PyObject* value, bool defines) {
    Argument source;
    Frame frame;
    if (!source.read(value) || !frame.broadcast(target) || !(defines || can_be_written(target)))
        return false;
    if (source.array) {
        if (is_same_view(*source.array, target) && source.type == target.type) return true;
        if (!frame.broadcast(*source.array) ||
            !std::ranges::equal(std::span(frame.shape, frame.ndim),
                                std::span(target.shape, target.ndim)) ||
            !separate(source, target, copies_in_turn(*source.array, target)))
            return false;
    }
    Array* arrays[] = {&target, source.array};
    frame.order_like({arrays, 1});
    Operation operation;
    if (!frame.begin(operation, Operation::Kind::Copy) ||
        !describe_input(operation.in[0], frame, source, target.type))
        return false;
    operation.defines = defines;
    frame.describe(operation.out, target);
    return perform(operation, arrays);
}

nb::object make_like(Array& array, int type, char order) {
    if (!array.count) return {};
    if (order == 'C' || array.is_contiguous()) return make_array(type, array.ndim, array.shape);
    int axes[NPY_MAXDIMS];
    const bool is_fortran = array.is_contiguous(false);
    for (int d = 0; d < array.ndim; ++d) axes[d] = is_fortran ? array.ndim - 1 - d : d;
    if (!is_fortran) {
        std::stable_sort(axes, axes + array.ndim, [&](int a, int b) {
            return std::abs(array.strides()[a]) > std::abs(array.strides()[b]);
        });
    }
    return make_array(type, array.ndim, array.shape, axes);
}

nb::object copy_of(Array& array, int type, char order) {
    nb::object copy = make_like(array, type, order);
    return copy && assign(lazy(copy), array.object(), true) ? copy : nb::object();
}

nb::object roll(Array& array, std::span<const int64_t> shifts) {
    Frame frame;
    const nb::object result = make_like(array, array.type, 'K');
    if (!result || !frame.broadcast(array)) return {};
    Array* arrays[] = {&lazy(result), &array};
    frame.order_like({arrays, 1});
    Operation operation;
    if (!frame.begin(operation, Operation::Kind::Roll)) return {};
    operation.defines = true;
    operation.shifts = operation.gaps = {};
    frame.for_each_axis([&](int d, int axis) {
        operation.shifts[axis] = (shifts[d] % frame.shape[d] + frame.shape[d]) % frame.shape[d];
    });
    if (operation.shifts == array::Extents{}) operation.kind = Operation::Kind::Copy;
    frame.describe(operation.out, lazy(result));
    frame.describe(operation.in[0], array);
    return perform(operation, arrays) ? result : nb::object();
}

}  // namespace starloom::arrays
