#include "python/arrays/ranks/splitting.hpp"

#include <cfenv>
#include <cstring>
#include <numeric>

#include "python/arrays/ranks/gathering.hpp"
#include "python/arrays/recording.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/ufuncs.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays::ranks {
namespace {

using array::Operand;
using array::Operation;
using Kind = Operation::Kind;

constexpr uint64_t kSplitAgain = 2000, kSplitNew = 2001;

// Their padding is arbitrary, so ranks could not compare them.
bool is_long_double(const Array* array) {
    return array && (array->type == NPY_LONGDOUBLE || array->type == NPY_CLONGDOUBLE);
}

// By the axes of the array that the buffer was made for, if that can be told.
split::Home home_for(const Array& given, bool is_by_rows = false) {
    const Array& array =
        given.base && lazy(given.base).storage == given.storage ? lazy(given.base) : given;
    const int64_t bytes = array.storage->buffer.bytes;
    std::vector<std::pair<int64_t, int64_t>> axes;
    for (int d = 0; d < array.ndim; ++d) {
        if (array.shape[d] > 1) axes.emplace_back(array.strides()[d], array.shape[d]);
    }
    std::ranges::sort(axes);
    int64_t covered = array.item_size;
    for (const auto& [stride, length] : axes) covered = stride == covered ? stride * length : 0;
    if (covered != bytes || axes.empty() || axes.size() > array::kMaxAxes) {
        const int64_t item = std::gcd<int64_t>(bytes, array.item_size);
        axes = {{item, bytes / item}};
    }
    std::ranges::reverse(axes);
    array::Extents shape{};
    for (size_t d = 0; d < axes.size(); ++d) shape[d] = axes[d].second;
    const split::Slabs slabs = is_by_rows
                                   ? split::Slabs{0, split::Spread::even(shape[0], 1, job->ranks)}
                                   : split::even_slabs(shape, axes.size(), job->ranks);
    return {slabs.spread, axes[slabs.axis].first};
}

// Each rank keeps its own part of a buffer that all have, unless other code can reach it on any.
void try_to_split(Array& array, const split::Home& home) {
    Storage& storage = *array.storage;
    array::Buffer& buffer = storage.buffer;
    job->has_split = true;
    job->mix(kSplitAgain), job->mix(buffer.bytes);
    job->end_step();
    settle_here(array, true, "it is split among the ranks");
    if (*job->meet(storage.lent_to || storage.is_exposed())) return;
    const array::Memory& whole = *buffer.memory;
    job->mix_bytes(whole.data, Layout::of({nullptr, int64_t(buffer.bytes), 0, nullptr, nullptr}));
    job->split(storage, home);
    const auto [begin, end, period] = buffer.part;
    if (!period) return;
    array::Memory* own = array::Memory::allocate(buffer.bytes, false, buffer.part);
    for (size_t at = begin; at < buffer.bytes; at += period)
        std::memcpy(own->data + at, whole.data + at, end - begin);
    log.release(buffer);
    buffer.memory = own;
    release_unused();
}

void mix_operand(const Operand& operand) {
    job->mix(operand.size + (operand.cast ? operand.cast->id : 0));
    if (!operand.buffer)
        return job->mix_bytes(operand.constant,
                              Layout::of({nullptr, operand.size, 0, nullptr, nullptr}));
    if (!operand.buffer->split) return;
    job->mix(operand.buffer->split->number), job->mix(operand.offset);
    for (int64_t stride : operand.strides) job->mix(stride);
}

void mix_operation(const Operation& operation) {
    job->mix(uint64_t(operation.kind) + (operation.loop ? operation.loop->id : 0));
    for (int d = 0; d < operation.ndim; ++d) {
        job->mix(operation.shape[d]);
        if (operation.kind == Kind::Roll) job->mix(operation.shifts[d]);
        if (operation.kind == Kind::Reduce) job->mix(operation.segments[d]);
    }
    mix_operand(operation.out);
    for (const Operand& input : operation.inputs()) mix_operand(input);
}

// One owner would otherwise send the same bytes to each rank in turn.
bool is_needed_by_all(const Operation& operation, const Operand& input, const split::Slabs& slabs) {
    if (!operation.is_pointwise(input) && operation.kind != Kind::Roll) return true;
    const split::Spread& spread = slabs.spread;
    return !input.strides[slabs.axis] &&
           std::abs(spread.owner(spread.length - 1) - spread.owner(0)) > 1;
}

split::Slabs slabs_for(const Operation& operation, std::span<Array* const> arrays) {
    const split::Home* homes[1 + array::kMostInputs] = {};
    for (size_t i = 0; i < arrays.size(); ++i) {
        if (arrays[i] && is_split(*arrays[i])) homes[i] = &arrays[i]->storage->buffer.split->home;
    }
    return split::choose_slabs(operation, {homes, arrays.size()}, job->ranks);
}

// A smaller array that is updated from split ones, such as an absorbing layer, goes where they are.
void follow_inputs(Operation operation, std::span<Array* const> arrays) {
    int64_t covered = operation.out.size;
    for (int d = operation.ndim; d-- > 0;)
        covered = operation.out.strides[d] == covered ? covered * operation.shape[d] : 0;
    if (covered != int64_t(operation.out.buffer->bytes) ||
        operation.count() < array::limits.smallest_recorded)
        return;
    operation.defines = true;
    try_to_split(*arrays[0], split::home_of_result(operation, slabs_for(operation, arrays)));
}

void record_slab(const Operation& operation, std::span<Array* const> arrays, Line& line) {
    const split::Slabs slabs = slabs_for(operation, arrays);
    bool is_fetched[array::kMostInputs] = {};
    for (int i = 0; i < operation.input_count; ++i) {
        Array* input = arrays[1 + i];
        if (!input) continue;
        if (!is_split(*input)) {
            settle(*input, false, "the ranks compare it");
            job->mix_bytes(input->storage->buffer.memory->data, input->layout());
            for (int64_t stride : operation.in[i].strides) job->mix(stride);
        } else if (is_needed_by_all(operation, operation.in[i], slabs)) {
            gather(*input, operation.kind == Kind::Take ? "indexing with arrays" : "broadcasting");
        } else {
            is_fetched[i] = true;
        }
    }
    if (operation.defines) job->split(*arrays[0]->storage, split::home_of_result(operation, slabs));
    mix_operation(operation);
    job->end_step();

    // From here on no Python runs until all is in the log, so Ctrl-C can't come between.
    std::vector<split::Message> messages;
    for (int i = 0; i < operation.input_count; ++i) {
        if (is_fetched[i])
            split::find_fetches(operation, operation.in[i], slabs, job->rank, messages);
    }
    std::vector<Operation> before = job->operations_for(messages, line);
    messages.clear();
    if (!operation.defines) {
        operation.out.buffer->split->note_write(operation.layout_of(operation.out));
        split::find_returns(operation, slabs, job->rank, messages);
    }
    const std::vector<Operation> after = job->operations_for(messages, line);
    for (const Operation& message : before) log.append(message);
    if (const split::Range own = slabs.spread.share(job->rank); !own.empty()) {
        Operation slab = split::slab_of(operation, slabs.axis, own);
        return append(slab, arrays, line, after);
    }
    for (const Operation& message : after) log.append(message);
    make_room();
}

// An error that must be raised at its line may be in one rank's slab, and all must raise it.
void record_and_check(const Operation& operation, std::span<Array* const> arrays) {
    static Line& checked = *new Line;
    checked.watched = FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID;
    checked.raised = 0;
    record_slab(operation, arrays, checked);
    settle_here(*arrays[0], false, "the error state asks for its errors at once");
    wait_through(log.last_launch());
    report_warnings();
    int flags = 0;
    while (const int others = *job->meet(checked.raised & ~flags)) flags |= others;
    const char* name = operation.kind == Kind::Reduce ? "reduce"
                       : operation.loop               ? operation.loop->name.c_str()
                                                      : "cast";
    if (flags) give_float_errors(name, flags);
}

}  // namespace

std::optional<bool> perform(const Operation& operation, std::span<Array* const> arrays) {
    auto has_split = [&] {
        return std::ranges::any_of(arrays, [](Array* array) { return array && is_split(*array); });
    };
    const bool is_large = operation.count() >= split::smallest_split(job->ranks);
    if (!has_split() && !(is_large && splits_here())) return {};
    job->require_usable();
    Line& line = current_line();
    if (operation.kind > Kind::Take || std::ranges::any_of(arrays, is_long_double)) return false;
    const bool is_checked = line.timing != Timing::Later && may_warn(operation);

    for (size_t i = operation.defines; i < arrays.size(); ++i) {
        if (!arrays[i]) continue;
        Array& array = *arrays[i];
        split::Record* record = array.storage->buffer.split;
        if (record && record->open_views) {
            make_whole(array, "another library reads it");
        } else if (record) {
            if (is_large) record->gathering_cost = 0;
            trim(array);
        } else {
            const bool is_spread =
                !i ||
                ((operation.defines || is_split(*arrays[0])) &&
                 (operation.is_pointwise(operation.in[i - 1]) || operation.kind == Kind::Roll) &&
                 array.count == operation.count());
            is_large&& is_spread ? try_to_split(array, home_for(array)) : void(reclaim(array));
        }
    }
    if (!operation.defines && !is_large && !is_split(*arrays[0]) && has_split())
        follow_inputs(operation, arrays);
    if (operation.defines ? is_large || has_split() : is_split(*arrays[0]))
        return is_checked ? record_and_check(operation, arrays)
                          : record_slab(operation, arrays, line),
               true;

    if (is_checked && line.timing == Timing::InNumPy) return false;
    for (Array* input : arrays.subspan(1)) {
        if (input && is_split(*input)) gather(*input, "the result is not split");
    }
    Operation whole = operation;
    return append(whole, arrays, line, {}), true;
}

bool split_new(Array& array, bool zeroed, bool is_by_rows) {
    if (!splits_here() || is_long_double(&array) ||
        (array.count < split::smallest_split(job->ranks) && !is_by_rows))
        return false;
    job->split(*array.storage, home_for(array, is_by_rows));
    job->mix(kSplitNew + zeroed), job->mix_view(array.layout());
    job->mix(array.storage->buffer.split->home.row_bytes);
    job->end_step();
    if (zeroed) allocate(array, true);
    return true;
}

}  // namespace starloom::arrays::ranks
