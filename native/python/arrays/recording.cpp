#include "python/arrays/recording.hpp"

#include <numpy/arrayscalars.h>

#include "array/exceptions.hpp"
#include "array/items.hpp"
#include "array/rows.hpp"
#include "python/arrays/ranks/splitting.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/task_group.hpp"
#include "python/arrays/ufuncs.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays {
namespace {

using array::limits;
using array::Operand;
using array::Operation;

// Small operations on pending arrays are recorded, as the boundary of a stencil needs. But a loop
// of nothing else is quicker once the arrays are there.
constexpr int kMostSmallInARow = 256;
constexpr int kShortcutsInARow = 64;
constexpr int64_t kLargestSnapshot = 256 << 10;  // bytes

int small_in_a_row = 0;

char* address_of(Operand& operand) {
    return operand.buffer ? operand.buffer->memory->data + operand.offset : operand.constant;
}

// Points a contiguous input at a converted copy, which `buffer` then has. The caller frees that.
bool convert_now(const Operation& operation, Operand& input, array::Buffer& buffer) {
    intptr_t count = 1;
    for (int d = operation.ndim; d-- > 0;) {
        if (input.strides[d] && input.strides[d] != count * input.size) return false;
        if (input.strides[d]) count *= operation.shape[d];
    }
    const array::Loop& cast = *input.cast;
    const intptr_t steps[] = {input.size, cast.result_size()};
    buffer.memory = array::Memory::allocate(count * steps[1]);
    char* arguments[] = {address_of(input), buffer.memory->data};
    clear_float_errors();
    cast.function(arguments, &count, steps, cast.data);
    for (int64_t& stride : input.strides) stride = stride / steps[0] * steps[1];
    input.buffer = &buffer, input.cast = nullptr, input.offset = 0, input.size = steps[1];
    return !array::take_exceptions();
}

bool run_now(Operation& operation);

bool convert_and_run_now(Operation operation) {
    struct Copy : array::Buffer {
        ~Copy() {
            if (memory) memory->destroy();
        }
    } copies[array::kMostInputs];
    for (int i = 0; i < operation.input_count; ++i) {
        if (operation.in[i].cast && !convert_now(operation, operation.in[i], copies[i]))
            return false;
    }
    return run_now(operation);
}

// Straight through the loop, for a small operation whose arrays are ready.
bool run_now(Operation& operation) {
    Operand& out = operation.out;
    const int inputs = operation.input_count;
    if (operation.kind > Operation::Kind::Copy || out.cast) return false;
    if (std::ranges::any_of(operation.inputs(), &Operand::cast))
        return convert_and_run_now(operation);
    array::LoopBox box;
    for (int d = 0; d < operation.ndim; ++d) {
        std::array<int64_t, array::kMostLoopArguments> strides{};
        for (int i = 0; i < inputs; ++i) {
            if (operation.in[i].buffer) strides[i] = operation.in[i].strides[d];
        }
        strides[inputs] = out.strides[d];
        box.add_inner(operation.shape[d], strides);
    }
    const array::Loop* loop = operation.loop;
    if (loop && (loop->outputs > 1 || (!loop->is_exact && box.ndim > 1))) return false;
    if (!out.buffer->memory) out.buffer->memory = array::Memory::allocate(out.buffer->bytes);
    if (!loop) {
        Operand& in = operation.in[0];
        const array::Extents nowhere{};
        array::copy_box(address_of(out), out.strides.data(), address_of(in),
                        (in.buffer ? in.strides : nowhere).data(), operation.shape.data(),
                        operation.ndim, out.size);
        return true;
    }

    char* first[array::kMostLoopArguments];
    for (int i = 0; i < inputs; ++i) first[i] = address_of(operation.in[i]);
    first[inputs] = address_of(out);
    auto run = [&] { array::run_over(*loop, first, box); };
    loop->may_warn ? run_watched(loop->name.c_str(), operation.defines, run) : run();
    return true;
}

// Points the operand at a private copy of the bytes that the array spans. Null if they are many.
nb::object take_snapshot(Operand& operand, Array& array) {
    const Layout layout = array.layout();
    const intptr_t bytes = layout.extent();
    if (bytes > std::min(kLargestSnapshot, limits.tile * 4) || array.storage->buffer.is_unwritten())
        return {};
    nb::object copy = make_array(NPY_UINT8, 1, &bytes);
    allocate(lazy(copy));
    std::memcpy(lazy(copy).data(), operand.buffer->memory->data + layout.start, bytes);
    operand.buffer = &lazy(copy).storage->buffer;
    operand.offset -= layout.start;
    return copy;
}

bool run_unrecorded(Operation& operation, std::span<Array* const> arrays) {
    for (Array* array : arrays) {
        if (array) array->storage->buffer.note_read();
    }
    return run_now(operation);
}

// A line whose result was read before anything could be fused with it gains nothing by waiting.
bool is_better_now(const Operation& operation, std::span<Array* const> arrays, Line& line) {
    if (!line.ran_alone || operation.count() >= limits.tile / 2 ||
        operation.kind > Operation::Kind::Copy)
        return false;
    for (size_t i = operation.defines; i < arrays.size(); ++i) {
        if (arrays[i] && !arrays[i]->storage->is_ready(i == 0)) return false;
    }
    return line.ran_alone = ++line.shortcuts % kShortcutsInARow, true;
}

bool record(Operation& operation, std::span<Array* const> arrays) {
    if (is_inside_task()) return false;
    Line& line = current_line();
    if (is_better_now(operation, arrays, line)) return run_unrecorded(operation, arrays);
    if (line.timing == Timing::InNumPy && may_warn(operation)) return false;
    return append(operation, arrays, line, {}), true;
}

}  // namespace

bool may_warn(const Operation& operation) {
    auto warns = [](const array::Loop* loop) { return loop && loop->may_warn; };
    return warns(operation.loop) || warns(operation.out.cast) ||
           std::ranges::any_of(operation.inputs(), warns, &Operand::cast);
}

void append(Operation& operation, std::span<Array* const> arrays, Line& line,
            std::span<const Operation> following) {
    operation.site = &line;
    nb::object snapshots[array::kMostInputs];
    SmallVector<array::Demand, 4> demands;
    const bool is_out_exposed = arrays[0]->storage->is_exposed();
    for (size_t i = 1; i < arrays.size(); ++i) {
        if (!arrays[i] || !arrays[i]->storage->is_exposed()) continue;
        Operand& operand = operation.in[i - 1];
        if (!is_out_exposed && operation.is_pointwise(operand))
            snapshots[i - 1] = take_snapshot(operand, *arrays[i]);
        if (!snapshots[i - 1]) demands.push_back({operand.buffer, true});
    }
    const bool awaits_inputs = !demands.empty();
    if (is_out_exposed || (line.timing == Timing::AtItsLine && may_warn(operation)))
        demands.push_back({operation.out.buffer, is_out_exposed});
    log.append(operation);
    for (const Operation& other : following) log.append(other);
    if (demands.empty()) return make_room();
    settle_without_fail({demands.begin(), demands.size()},
                        is_out_exposed || awaits_inputs
                            ? "a plain NumPy array shares its memory"
                            : "the warning filters ask for its warnings at once");
}

bool Argument::read(PyObject* object) {
    if ((array = as_lazy(object))) return type = array->type, true;
    PyTypeObject* kind = Py_TYPE(object);
    scalar = object;
    if (kind == &PyFloat_Type) return type = kPythonFloat, true;
    if (kind == &PyDoubleArrType_Type) return type = NPY_DOUBLE, true;
    if (kind == &PyLong_Type) {
        int overflow;
        PyLong_AsLongLongAndOverflow(object, &overflow);
        return type = kPythonInt, !overflow;
    }
    if (kind == &PyComplex_Type) return type = kPythonComplex, true;
    if (kind == &PyBool_Type) return type = NPY_BOOL, true;
    if (kind == &PyArray_Type) {
        owned = adopt(as_array(object));
        return owned && read(owned.ptr());
    }
    for (type = 0; type < kTypeCount; ++type) {
        if (dtypes[type] && dtypes[type]->typeobj == kind) return true;
    }
    return false;
}

bool set_constant(Operand& operand, PyObject* scalar, int type) {
    operand.buffer = nullptr;
    operand.cast = nullptr;
    operand.size = PyDataType_ELSIZE(dtypes[type]);
    if (type == NPY_DOUBLE && PyFloat_Check(scalar)) {
        const double value = PyFloat_AS_DOUBLE(scalar);
        return std::memcpy(operand.constant, &value, sizeof value), true;
    }
    if (PyArray_Pack(dtypes[type], operand.constant, scalar) == 0) return true;
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();
    return false;
}

bool copy_constant(Operand& operand, const Argument& given, int type) {
    auto put = [&](auto value) {
        return std::memcpy(operand.constant, &value, sizeof value), true;
    };
    if (type == NPY_DOUBLE && (given.type == kPythonFloat || given.type == type))
        return put(PyFloat_AS_DOUBLE(given.scalar));
    if (given.type == type && !PyBool_Check(given.scalar))
        return PyArray_ScalarAsCtype(given.scalar, operand.constant), true;
    if (given.type != kPythonInt) return false;
    const int64_t value = PyLong_AsLongLong(given.scalar);
    return type == NPY_INT64 ? put(value) : type == NPY_DOUBLE && put(double(value));
}

bool Frame::broadcast(const Array& array) {
    if (array.ndim > kMostDimensions) return false;
    if (const int added = array.ndim - ndim; added > 0) {
        for (int d = array.ndim; d-- > 0;) shape[d] = d < added ? 1 : shape[d - added];
        ndim = array.ndim;
    }
    for (int own = 0, d = ndim - array.ndim; d < ndim; ++own, ++d) {
        if (shape[d] == 1) shape[d] = array.shape[own];
        if (array.shape[own] != 1 && array.shape[own] != shape[d]) return false;
    }
    return true;
}

void Frame::keep_c_order() {
    for (int d = 0; d < ndim; ++d) order[d] = d;
}

// An axis moves inwards past those that every array takes with a longer stride. Where they
// disagree, C's order wins.
void Frame::order_like(std::span<const Array* const> arrays) {
    keep_c_order();
    for (int i = ndim - 2; i >= 0; --i) {
        int place = i;
        for (int j = i + 1; j < ndim; ++j) {
            bool is_decided = false, moves = true;
            for (const Array* array : arrays) {
                if (!array) continue;
                const int64_t own = stride_of(*array, order[i]),
                              other = stride_of(*array, order[j]);
                if (!own || !other) continue;
                is_decided = true;
                moves &= std::abs(other) > std::abs(own);
            }
            if (is_decided && !moves) break;
            if (is_decided) place = j;
        }
        if (place != i) std::rotate(order + i, order + i + 1, order + place + 1);
    }
}

bool Frame::begin(Operation& operation, Operation::Kind kind) const {
    operation.kind = kind;
    operation.defines = operation.is_repeat = false;
    operation.age = 0;
    operation.loop = nullptr;
    operation.shape = {1};
    int axes = 0;
    for (int i = 0; i < ndim; ++i) {
        const int64_t length = shape[order[i]];
        if (length == 1) continue;
        if (!length || axes == array::kMaxAxes) return false;
        operation.shape[axes++] = length;
    }
    operation.ndim = std::max(axes, 1);
    return true;
}

void Frame::describe(Operand& operand, const Array& array) const {
    operand.buffer = &array.storage->buffer;
    operand.cast = nullptr;
    operand.size = array.item_size;
    operand.offset = array.offset;
    operand.strides = {};
    for_each_axis([&](int d, int axis) { operand.strides[axis] = stride_of(array, d); });
}

bool perform(Operation& operation, std::span<Array* const> arrays) {
    operation.input_count = arrays.size() - 1;
    const bool is_small = operation.count() < limits.smallest_recorded;
    if (has_unchecked_results && arrays[0]->storage->is_exposed()) check_task_groups();
    if (has_joined_ranks) {
        if (const std::optional<bool> is_done = ranks::perform(operation, arrays)) return *is_done;
    }
    bool is_ready = true;
    for (size_t i = operation.defines; i < arrays.size(); ++i) {
        Array* array = arrays[i];
        if (!array || array->storage->is_ready(i == 0)) continue;
        if (!reclaim(*array)) return false;
        const array::Buffer& buffer = array->storage->buffer;
        if (buffer.is_lost || (is_small && (!buffer.uses && !buffer.memory))) {
            settle_now(*array, i == 0, "");
        } else if (is_small && small_in_a_row > kMostSmallInARow) {
            settle_now(*array, i == 0, "many small operations follow a large one");
        }
        is_ready &= !(i == 0 ? buffer.is_in_use() : buffer.is_unwritten());
    }
    // The bits of a sum must not depend on whether its input happens to be ready.
    if (is_small && is_ready && operation.kind != Operation::Kind::Reduce)
        return run_unrecorded(operation, arrays);
    small_in_a_row = is_small ? small_in_a_row + 1 : 0;
    return record(operation, arrays);
}

}  // namespace starloom::arrays
