#include "array/operation.hpp"

namespace starloom::array {
namespace {

constexpr int64_t kMostSegments = 256;
constexpr int64_t kShortestSegment = 32;  // so that the partial results are few

}  // namespace

Layout Operation::layout_of(const Operand& operand) const {
    const bool is_view = is_pointwise(operand) || kind == Kind::Roll ||
                         (is_message() && (&operand == &out) == (kind == Kind::Receive));
    if (!is_view) return Layout::of({nullptr, int64_t(operand.buffer->bytes), 0, nullptr, nullptr});
    Extents extents = shape;
    for (int d = 0; kind == Kind::Roll && &operand == in && d < ndim; ++d) extents[d] += gaps[d];
    return Layout::of({reinterpret_cast<void*>(operand.offset), operand.size, ndim, extents.data(),
                       operand.strides.data()});
}

bool Operation::skips(const Operand& operand, const Layout& other) const {
    for (int d = 0; kind == Kind::Roll && &operand == in && d < ndim; ++d) {
        if (!gaps[d]) continue;
        auto meets = [&](int64_t first, int64_t count) {
            Extents extents = shape;
            extents[d] = count;
            const int64_t offset = operand.offset + first * operand.strides[d];
            return overlap(other, Layout::of({reinterpret_cast<void*>(offset), operand.size, ndim,
                                              extents.data(), operand.strides.data()}));
        };
        const int64_t unwrapped = shape[d] - shifts[d];
        return !meets(0, unwrapped) && !meets(unwrapped + gaps[d], shifts[d]);
    }
    return false;
}

Extents block_for(const Extents& shape, int ndim, int64_t most) {
    Extents block{};
    for (int d = ndim; d-- > 0;) {
        if (shape[d] <= most + most / 4) {
            block[d] = shape[d];
            most = std::max<int64_t>(most / shape[d], 1);
            continue;
        }
        block[d] = divide_up(shape[d], divide_up(shape[d], most));
        // Whole vectors keep the next block aligned.
        if (d == ndim - 1 && block[d] > 64) block[d] = divide_up(block[d], 64) * 64;
        most = 1;
    }
    return block;
}

// Along the innermost reduced axes NumPy adds in pairs, so there each block gets a partial result,
// and those are added in pairs again. Along the others it adds in turn, and so does a segment.
void divide_reduction(Operation& reduction, unsigned reduced) {
    const Extents& shape = reduction.shape;
    const Extents& block = reduction.block = block_for(shape, reduction.ndim, 2 * limits.block);
    reduction.segments = {};
    bool is_innermost = true;
    for (int d = reduction.ndim; d-- > 0;) {
        is_innermost &= reduced >> d & 1;
        if (!(reduced >> d & 1)) continue;
        int64_t& segment = reduction.segments[d] = is_innermost ? block[d] : shape[d];
        if (is_innermost || d > 0) continue;
        const int64_t most =
            std::min({kMostSegments, reduction.count() / limits.tile, shape[d] / kShortestSegment});
        segment = divide_up(divide_up(shape[d], std::max<int64_t>(most, 1)), block[d]) * block[d];
    }
}

}  // namespace starloom::array
