#include "python/arrays/selections.hpp"

#include "array/items.hpp"
#include "python/arrays/device.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/ranks/job.hpp"
#include "python/arrays/recording.hpp"
#include "python/arrays/reductions.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays {
namespace {

using array::Operation;

void describe_whole(array::Operand& operand, Array& array) {
    operand = {&array.storage->buffer, nullptr, array.item_size, array.offset, {}};
    operand.strides = {array.strides()[0]};
}

intptr_t count_at_hand(Array& mask) {
    mask.storage->buffer.note_read();
    int64_t total = 0;
    char* arguments[] = {reinterpret_cast<char*>(&total), mask.data()};
    const intptr_t count = mask.count, steps[] = {0, 1, 0};
    return array::count_loop().function(arguments, &count, steps, nullptr), total;
}

// The blocks of a contiguous array follow each other in its memory.
nb::object count_now(Array& mask) {
    Frame frame;
    Operation operation;
    frame.broadcast(mask);
    frame.keep_c_order();
    if (!frame.begin(operation, Operation::Kind::Reduce)) return {};
    divide_reduction(operation, ~0u);
    int cut = operation.ndim - 1;
    int64_t inner = 1;
    for (; cut > 0 && operation.block[cut] >= operation.shape[cut]; --cut)
        inner *= operation.shape[cut];
    const int64_t row = inner * operation.shape[cut], block = inner * operation.block[cut];
    const intptr_t blocks = mask.count / row * array::divide_up(row, block), steps[] = {0, 1, 0};
    nb::object counts = make_array(NPY_INT64, 1, &blocks);
    allocate(lazy(counts), true);
    char* arguments[] = {lazy(counts).data(), mask.data()};
    for (int64_t done = 0; done < mask.count; arguments[0] += sizeof(int64_t)) {
        const intptr_t count = std::min(block, row - done % row);
        array::count_loop().function(arguments, &count, steps, nullptr);
        arguments[1] += count, done += count;
    }
    return counts;
}

// It may replace the mask by a copy, which no other library can change.
nb::object count_in_blocks(Argument& mask) {
    Storage& storage = *mask.array->storage;
    if (storage.is_ready(false) && !storage.is_exposed() && mask.array->is_contiguous() &&
        mask.array->ndim <= kMostDimensions && !device::has(*mask.array))
        return count_now(*mask.array);
    nb::object copy = copy_of(*mask.array, NPY_BOOL, 'C');
    if (!copy) return {};
    mask.replace(std::move(copy));
    const int64_t zero = 0;
    nb::object counts = reduce_segments(
        nullptr, *mask.array, ~0u,
        checked(PyArray_Scalar(const_cast<int64_t*>(&zero), dtypes[NPY_INT64], nullptr)), true);
    if (!counts) return {};
    const array::Demand demands[] = {{&lazy(counts).storage->buffer, false},
                                     {&mask.array->storage->buffer, false}};
    if (device::is_open) flush({demands});  // the mask may stay on the device
    settle_without_fail({demands, device::is_open ? 1u : 2u},
                        "a mask decides the size of the result");
    return counts;
}

// Where each block's chosen elements start among all of them, and then their total. The program
// needs that for the result's shape, so it waits.
nb::object find_offsets(Argument& mask) {
    if (ranks::splits_here() || ranks::is_split(*mask.array)) return {};
    const nb::object counts = count_in_blocks(mask);
    if (!counts) return {};
    const intptr_t blocks = lazy(counts).count, length = blocks + 1;
    nb::object offsets = make_array(NPY_INT64, 1, &length);
    allocate(lazy(offsets));
    auto* to = reinterpret_cast<int64_t*>(lazy(offsets).data());
    const auto* from = reinterpret_cast<int64_t*>(lazy(counts).data());
    to[0] = 0;
    for (intptr_t i = 0; i < blocks; ++i) to[i + 1] = to[i] + from[i];
    return offsets;
}

intptr_t total_in(Array& offsets) {
    return reinterpret_cast<int64_t*>(offsets.data())[offsets.count - 1];
}

void begin_selection(Operation& operation, Operation::Kind kind, Frame& frame, Array& mask,
                     Array& offsets) {
    frame.broadcast(mask);
    frame.keep_c_order();
    frame.begin(operation, kind);
    operation.defines = true;
    divide_reduction(operation, ~0u);
    describe_whole(operation.in[2], offsets);
}

// An array of the mask's shape, with the values at its true positions.
nb::object expand(Argument& mask, Argument& values, int type) {
    if (!is_same_type(values.type, type) || !values.array->is_contiguous()) {
        nb::object copy = copy_of(*values.array, type, 'C');
        if (!copy) return {};
        values.replace(std::move(copy));
    }
    const nb::object result = make_like(*mask.array, type, 'C');
    if (!result) return {};
    if (is_at_hand(*mask.array) && is_at_hand(*values.array)) {
        if (count_at_hand(*mask.array) != values.array->count) return {};
        values.array->storage->buffer.note_read();
        allocate(lazy(result));
        array::expand(lazy(result).data(), values.array->data(), mask.array->data(),
                      mask.array->count, values.array->count, values.array->item_size);
        return result;
    }
    const nb::object offsets = find_offsets(mask);
    if (!offsets || total_in(lazy(offsets)) != values.array->count) return {};
    Frame frame;
    Operation operation;
    begin_selection(operation, Operation::Kind::Expand, frame, *mask.array, lazy(offsets));
    frame.describe(operation.out, lazy(result));
    frame.describe(operation.in[0], *mask.array);
    describe_whole(operation.in[1], *values.array);
    Array* arrays[] = {&lazy(result), mask.array, values.array, &lazy(offsets)};
    return perform(operation, arrays) ? result : nb::object();
}

}  // namespace

nb::object read_masked(Array& array, Array& given) {
    Argument mask;
    mask.array = &given;
    const bool is_now = is_at_hand(array) && is_at_hand(given);
    const nb::object offsets = is_now ? nb::object() : find_offsets(mask);
    if (!is_now && !offsets) return {};
    const intptr_t total = is_now ? count_at_hand(given) : total_in(lazy(offsets));
    if (!total) return make_empty(array.type);
    const nb::object result = make_array(array.type, 1, &total);
    if (!result) return {};
    if (is_now) {
        array.storage->buffer.note_read();
        allocate(lazy(result));
        array::compress(lazy(result).data(), array.data(), given.data(), array.count, total,
                        array.item_size);
        return result;
    }
    Frame frame;
    Operation operation;
    begin_selection(operation, Operation::Kind::Compress, frame, *mask.array, lazy(offsets));
    describe_whole(operation.out, lazy(result));
    frame.describe(operation.in[0], array);
    frame.describe(operation.in[1], *mask.array);
    Array* arrays[] = {&lazy(result), &array, mask.array, &lazy(offsets)};
    return perform(operation, arrays) ? result : nb::object();
}

bool write_masked(Array& array, Array& given, PyObject* value) {
    static Ufunc* where = nullptr;
    if (!where) where = &Ufunc::of(array_hook("where").ptr());
    Argument mask, source;
    mask.array = &given;
    if (!array.is_writeable || !source.read(value)) return false;
    nb::object chosen;
    if (source.array && source.array->ndim == 1 && source.array->count < 2 &&
        is_same_type(source.type, array.type) && device::has(array)) {  // so that it stays there
        if (!source.array->count) {
            const nb::object offsets = find_offsets(mask);
            return offsets && !total_in(lazy(offsets));
        }
        chosen = nb::borrow(source.array->object());
    } else if (source.array) {
        if (source.array->ndim != 1 || source.array->count < 2) return false;
        chosen = expand(mask, source, array.type);
    } else if (array::Operand constant; set_constant(constant, value, array.type)) {
        chosen = checked(PyArray_Scalar(constant.constant, array.dtype(), nullptr));
    }
    PyObject* inputs[] = {mask.array->object(), chosen.ptr(), array.object()};
    return chosen && apply(*where, inputs, array.object());
}

nb::object take(Array& source, Array& indices) {
    Frame frame;
    const nb::object result = make_like(indices, source.type, 'K');
    if (!result || !frame.broadcast(indices)) return {};
    Array* arrays[] = {&lazy(result), &indices, &source};
    frame.order_like({arrays, 1});
    Operation operation;
    if (!frame.begin(operation, Operation::Kind::Take)) return {};
    operation.defines = true;
    operation.length = source.count;
    frame.describe(operation.out, lazy(result));
    frame.describe(operation.in[0], indices);
    describe_whole(operation.in[1], source);
    return perform(operation, arrays) ? result : nb::object();
}

}  // namespace starloom::arrays
