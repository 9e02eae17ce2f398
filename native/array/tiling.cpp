// Cuts a kernel into tiles, and says which bytes each of them uses.
#include <cstdlib>

#include "array/kernel.hpp"

namespace starloom::array {
namespace {

using Reach = Stream::Reach;

Layout range_of(const char* begin, int64_t bytes) {
    return Layout::of({begin, bytes, 0, nullptr, nullptr});
}

}  // namespace

// Arrays of one shape are cut alike, and as far outside as will do, so that a tile depends on few
// tiles of the kernel before.
int Kernel::cut(int wanted, int workers, const Operation* fixes_blocks) {
    const bool is_compact = std::ranges::count(streams, Reach::Compact, &Stream::reach);
    int64_t most = 0;
    bool is_inside_block = false;
    for (int d = 0; d < (is_compact ? 1 : ndim) && most < wanted; ++d) {
        // A block stays contiguous only if it is cut along its outermost axis.
        int64_t unit = d == ndim - 1 || is_inside_block ? block[d] : 1;
        if (fixes_blocks) unit = std::max(block[d], fixes_blocks->segments[d]);
        int64_t units = divide_up(shape[d], unit), inside = 1;
        // Further inside, a tile has many pieces. Short ones are worse than fewer tiles.
        for (int inner = d; inner < ndim; ++inner) inside *= shape[inner];
        if (d) units = std::min(units, std::max<int64_t>(inside / (4 * limits.block), 2 * workers));
        if (units > most) most = units, cut_axis = d, cut_unit = unit;
        is_inside_block |= block[d] > 1;
    }
    return std::min<int64_t>(wanted, most);
}

Tile Kernel::tile(int index, int tiles) const {
    const int64_t length = shape[cut_axis], units = divide_up(length, cut_unit);
    return {units * index / tiles * cut_unit,
            std::min(units * (index + 1) / tiles * cut_unit, length)};
}

void Kernel::find_touches(Tile tile, bool may_widen, std::vector<Touch>& touches) const {
    touches.clear();
    // The shifted views of a stencil become one range, since the engine pays for each.
    auto add = [&](const Stream& stream, Layout layout) {
        if (layout.empty()) return;
        for (Touch& other : touches) {
            Layout& known = other.layout;
            if (known == layout) return void(other.writes |= stream.is_written);
            if (other.writes || stream.is_written || known.axis_count || layout.axis_count ||
                known.start > layout.end() || layout.start > known.end())
                continue;
            const int64_t end = std::max(known.end(), layout.end());
            known.start = std::min(known.start, layout.start);
            known.run = end - known.start;
            return;
        }
        touches.push_back({layout, stream.is_written});
    };
    auto add_box = [&](const Stream& stream, Extents extents, int64_t begin, int64_t end) {
        extents[cut_axis] = end - begin;
        const Layout exact = Layout::of({stream.data + begin * stream.strides[cut_axis],
                                         stream.size, ndim, extents.data(), stream.strides.data()});
        // Counting its gaps too must not make one tile wait for another of the same kernel.
        const bool is_outermost = std::ranges::none_of(stream.strides, [&](int64_t stride) {
            return std::abs(stride) > std::abs(stream.strides[cut_axis]);
        });
        const bool keeps_gaps =
            exact.empty() || !exact.axis_count || !is_outermost || stream.shares_written_memory;
        if (keeps_gaps && exact.axis_count && may_widen && !stream.memory->is_being_written())
            return add(stream, range_of(stream.memory->data, stream.memory->bytes));
        add(stream,
            keeps_gaps ? exact : range_of(reinterpret_cast<char*>(exact.start), exact.extent()));
    };

    for (const Stream& stream : streams) {
        if (stream.reach == Reach::Pointwise) {
            add_box(stream, shape, tile.begin, tile.end);
        } else if (stream.reach == Reach::Rolled) {
            Extents periods = shape;
            for (int d = 0; d < ndim; ++d) periods[d] += stream.gaps[d];
            const int64_t length = periods[cut_axis];
            const int64_t begin = (tile.begin - stream.extra[cut_axis] + length) % length;
            const int64_t end = begin + tile.end - tile.begin;
            add_box(stream, periods, begin, std::min(end, length));
            if (end > length) add_box(stream, periods, 0, end - length);
        } else if (stream.reach == Reach::Segments) {
            auto segments_in = [&](int64_t elements, int d) {
                return divide_up(elements, std::max<int64_t>(stream.extra[d], 1));
            };
            Extents extents{};
            for (int d = 0; d < ndim; ++d) extents[d] = segments_in(shape[d], d);
            add_box(stream, extents, segments_in(tile.begin, cut_axis),
                    segments_in(tile.end, cut_axis));
        } else if (stream.reach == Reach::Compact) {
            int64_t inner_blocks = 1;
            for (int d = 1; d < ndim; ++d) inner_blocks *= divide_up(shape[d], block[d]);
            const int64_t begin = stream.offsets[tile.begin / block[0] * inner_blocks];
            const int64_t end = stream.offsets[divide_up(tile.end, block[0]) * inner_blocks];
            add(stream, range_of(stream.data + begin * stream.size, (end - begin) * stream.size));
        } else {
            add(stream, range_of(stream.memory->data, stream.memory->bytes));
        }
    }
}

}  // namespace starloom::array
