#include "split/slabs.hpp"

#include <cstdlib>
#include <optional>
#include <utility>

#include "split/pieces.hpp"

namespace starloom::split {
namespace {

using array::Extents;
using array::Operand;
using array::Operation;

constexpr int64_t kUnitsForEachRank = 4, kFewestUnits = 32;
constexpr int64_t kShortestOwnRun = 256 << 10;  // bytes; pages are kept or left whole

// The blocks of a reduction, so that what feeds one is cut as it is.
Extents units_for(const Extents& shape, int ndim) {
    return array::block_for(shape, ndim, 2 * array::limits.block);
}

// The outermost axis that has enough units, or else the one with the most.
Slabs with_enough_units(const Extents& shape, const Extents& unit, int ndim, int ranks) {
    Slabs best{0, Spread::even(shape[0], unit[0], ranks)};
    const int64_t enough = std::max(kFewestUnits, kUnitsForEachRank * ranks);
    for (int d = 1; d < ndim && best.spread.units < enough; ++d) {
        const Spread spread = Spread::even(shape[d], unit[d], ranks);
        if (spread.units > best.spread.units) best = {d, spread};
    }
    return best;
}

// The slabs with which each rank would come only to its own rows of the operand.
std::optional<Slabs> aligned_with(const Operation& operation, const Operand& operand,
                                  const Home& home) {
    const int64_t plane = home.plane_bytes(), first = operand.offset % plane / home.row_bytes;
    int64_t reach = operand.size;
    int axis = -1;
    for (int d = 0; d < operation.ndim; ++d) {
        const int64_t stride = std::abs(operand.strides[d]);
        if (stride % plane == 0) continue;
        reach += stride * (operation.shape[d] - 1);
        if (axis < 0 || stride > std::abs(operand.strides[axis])) axis = d;
    }
    if (axis >= 0 && operand.strides[axis] % home.row_bytes == 0) {
        const int64_t step = operand.strides[axis] / home.row_bytes, count = operation.shape[axis];
        const int64_t last = first + step * (count - 1);
        if (0 <= last && last < home.rows.length)
            return Slabs{axis, home.rows.slice(first, step, count)};
    }
    if (reach > home.bytes_of(home.rows.owner(first)).length() / 2 && reach > home.row_bytes)
        return {};
    return Slabs{0, home.rows.slice(first, 0, operation.shape[0])};
}

// The shifted views of a stencil must all be cut alike, or their operations could not be fused. So
// slabs that are nearly even become so, and the few rows between travel.
std::optional<Slabs> evened_out(const Operation& operation, const Slabs& slabs) {
    const Spread& spread = slabs.spread;
    const int64_t unit = units_for(operation.shape, operation.ndim)[slabs.axis];
    const Slabs even{slabs.axis, Spread::even(spread.length, unit, spread.ranks)};
    const int64_t places = spread.units * spread.unit;
    const int64_t slack = std::max({4 * spread.step, 2 * spread.unit, places / spread.ranks / 16});
    const bool is_near = spread.step > 0 && spread.offset <= slack &&
                         places - spread.offset - spread.step * spread.length <= slack &&
                         unit <= slack;
    return is_near ? std::optional(even) : std::nullopt;
}

int64_t distinct_elements(const Operation& operation, const Operand& operand) {
    int64_t count = 1;
    for (int d = 0; d < operation.ndim; ++d) count *= operand.strides[d] ? operation.shape[d] : 1;
    return count;
}

// Whether each rank would hold no more of a large result than of its input.
bool suits_large_result(const Operation& operation, const Slabs& slabs, bool is_broadcast) {
    int64_t run = operation.out.size * slabs.spread.length / slabs.spread.ranks;
    for (int d = slabs.axis + 1; d < operation.ndim; ++d) run *= operation.shape[d];
    return !is_broadcast && slabs.spread.step >= 0 && (!slabs.axis || run >= kShortestOwnRun);
}

std::optional<Slabs> following_inputs(const Operation& operation,
                                      std::span<const Home* const> homes, int ranks) {
    std::optional<Slabs> best;
    int64_t best_score = 0;
    for (int i = 0; i < operation.input_count; ++i) {
        const Operand& input = operation.in[i];
        if (!homes[i] ||
            !(operation.is_pointwise(input) || operation.kind == Operation::Kind::Roll))
            continue;
        const std::optional<Slabs> aligned = aligned_with(operation, input, *homes[i]);
        if (!aligned) continue;
        const std::optional<Slabs> even = evened_out(operation, *aligned);
        const int64_t count = distinct_elements(operation, input), score = 2 * count + bool(even);
        const bool suits = operation.count() < smallest_split(ranks) ||
                           suits_large_result(operation, *aligned, count < operation.count());
        if (suits && score > best_score) best = even ? even : aligned, best_score = score;
    }
    return best;
}

// Its blocks and segments are never cut, so its bits are those of one process.
Slabs for_reduction(const Operation& reduction, const std::optional<Slabs>& wanted, int ranks) {
    if (wanted && wanted->is_on_one_rank())
        return {wanted->axis, wanted->spread.slice(0, 0, wanted->spread.length)};
    Extents unit{};
    for (int d = 0; d < reduction.ndim; ++d)
        unit[d] = std::max(reduction.block[d], reduction.segments[d]);
    const Slabs best = with_enough_units(reduction.shape, unit, reduction.ndim, ranks);
    if (!wanted) return best;
    const int axis = wanted->axis;
    const Spread spread = Spread::even(reduction.shape[axis], unit[axis], ranks);
    return spread.units >= std::min<int64_t>(best.spread.units, ranks) ? Slabs{axis, spread} : best;
}

}  // namespace

int64_t smallest_split(int ranks) { return std::max(4, ranks / 16) * array::limits.tile; }

Slabs even_slabs(const Extents& shape, int ndim, int ranks) {
    return with_enough_units(shape, units_for(shape, ndim), ndim, ranks);
}

Slabs choose_slabs(const Operation& operation, std::span<const Home* const> homes, int ranks) {
    std::optional<Slabs> slabs;
    if (operation.defines) {
        slabs = following_inputs(operation, homes.subspan(1), ranks);
    } else if ((slabs = aligned_with(operation, operation.out, *homes[0]))) {
        slabs = evened_out(operation, *slabs).value_or(*slabs);
    }
    if (operation.kind == Operation::Kind::Reduce) return for_reduction(operation, slabs, ranks);
    return slabs ? *slabs : even_slabs(operation.shape, operation.ndim, ranks);
}

Home home_of_result(const Operation& operation, const Slabs& slabs) {
    const Operand& out = operation.out;
    const int64_t stride = out.strides[slabs.axis];
    if (!stride || slabs.is_on_one_rank())
        return {slabs.spread.slice(0, 0, 1), int64_t(out.buffer->bytes)};
    const int64_t segment = operation.kind == Operation::Kind::Reduce
                                ? std::max<int64_t>(operation.segments[slabs.axis], 1)
                                : 1;
    return {slabs.spread.slice(0, segment, ceiling_of(slabs.spread.length, segment)), stride};
}

Operation slab_of(Operation operation, int axis, Range range) {
    auto move = [&](Operand& operand, int64_t rows) {
        operand.offset += rows * operand.strides[axis];
    };
    const int64_t length = std::exchange(operation.shape[axis], range.length());
    const bool is_segmented = operation.kind == Operation::Kind::Reduce && operation.segments[axis];
    move(operation.out, is_segmented ? range.begin / operation.segments[axis] : range.begin);
    for (Operand& input : operation.inputs()) {
        if (input.buffer && operation.is_pointwise(input)) move(input, range.begin);
    }
    if (operation.kind != Operation::Kind::Roll) return operation;

    const int64_t first = (range.begin - operation.shifts[axis] + length) % length;
    if (first + range.length() > length) {
        operation.shifts[axis] = length - first;
        operation.gaps[axis] = length - range.length();
    } else {
        move(operation.in[0], first);
        operation.shifts[axis] = 0;
        if (operation.shifts == Extents{}) operation.kind = Operation::Kind::Copy;
    }
    return operation;
}

}  // namespace starloom::split
