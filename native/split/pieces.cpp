#include "split/pieces.hpp"

#include <cstring>

namespace starloom::split {
namespace {

constexpr int64_t kMostHaloRows = 8, kMostHaloGrowth = 32;
constexpr int64_t kPageBytes = 4096;

Layout shifted(Layout layout, int64_t bytes) { return layout.start += bytes, layout; }

void add_axis(Layout& layout, Layout::Axis axis) {
    if (axis.count == 1) return;
    int at = layout.axis_count++;
    for (; at > 0 && layout.axes[at - 1].stride > axis.stride; --at)
        layout.axes[at] = layout.axes[at - 1];
    layout.axes[at] = axis;
}

// Along the outermost axis, the indices that lie wholly inside make one piece, and those at the
// two ends are cut in turn.
void clip(Layout view, Range bytes, std::vector<Layout>& pieces) {
    const Range inside = bytes.within({view.start, view.end()});
    if (inside.empty()) return;
    if (inside.length() == view.extent()) return pieces.push_back(view);
    if (!view.axis_count) {
        view.start = inside.begin, view.run = inside.length();
        return pieces.push_back(view);
    }
    const auto [count, stride] = view.axes[--view.axis_count];
    const int64_t first = std::max<int64_t>(floor_of(bytes.begin - view.end(), stride) + 1, 0);
    const int64_t last = std::min(ceiling_of(bytes.end - view.start, stride), count);
    if (first >= last) return;
    const int64_t begin = std::clamp(ceiling_of(bytes.begin - view.start, stride), first, last);
    const int64_t end = std::clamp(floor_of(bytes.end - view.end(), stride) + 1, begin, last);
    for (int64_t i = first; i < begin; ++i) clip(shifted(view, i * stride), bytes, pieces);
    if (begin < end) {
        pieces.push_back(shifted(view, begin * stride));
        add_axis(pieces.back(), {end - begin, stride});
    }
    for (int64_t i = end; i < last; ++i) clip(shifted(view, i * stride), bytes, pieces);
}

void widen(Layout& piece, int64_t row_bytes) {
    const int64_t first = piece.start / row_bytes,
                  rows = ceiling_of(piece.end(), row_bytes) - first;
    if (rows * row_bytes > bytes_in(piece) * (rows <= kMostHaloRows ? kMostHaloGrowth : 1)) return;
    piece.start = first * row_bytes, piece.run = rows * row_bytes, piece.axis_count = 0;
}

// Calls `copy(offset, size)` for each run. The usual sizes are constants, so that it is inlined.
template <class Copy>
void for_each_run(const Layout& view, Copy&& copy) {
    auto walk = [&](auto size) {
        view.any_run([&](int64_t at, int64_t) { return copy(at, size), false; });
    };
    view.run == 8   ? walk(std::integral_constant<size_t, 8>())
    : view.run == 4 ? walk(std::integral_constant<size_t, 4>())
                    : walk(size_t(view.run));
}

}  // namespace

int64_t bytes_in(const Layout& layout) { return layout.run * layout.run_count(); }

int64_t room_for(const Layout& view) {
    return std::min<double>(view.extent(), double(view.run + kPageBytes) * view.run_count());
}

Layout within_plane(Layout view, const Home& home) {
    view.axis_count = std::remove_if(view.axes, view.axes + view.axis_count,
                                     [&](const Layout::Axis& axis) {
                                         return axis.stride % home.plane_bytes() == 0;
                                     }) -
                      view.axes;
    return view;
}

void find_owners(const Layout& view, const Home& home, std::vector<int>& owners) {
    const Layout flat = within_plane(view, home);
    const int64_t length = home.rows.length, first = flat.start / home.row_bytes % length;
    const int64_t rows = ceiling_of(flat.end(), home.row_bytes) - flat.start / home.row_bytes;
    auto add = [&](int rank) { owners.push_back(rank); };
    home.rows.for_each_owner({first, first + rows}, add);
    home.rows.for_each_owner({0, std::min(first + rows - length, first)}, add);
}

void find_pieces(const Layout& view, const Home& home, int owner, bool widens,
                 std::vector<Layout>& pieces) {
    const Range own = home.bytes_of(owner);
    if (own.empty() || view.empty()) return;
    const Layout flat = within_plane(view, home);
    const int64_t plane = home.plane_bytes();
    const size_t first = pieces.size();
    for (int64_t at = flat.start / plane * plane; at < flat.end(); at += plane)
        clip(flat, {at + own.begin, at + own.end}, pieces);
    for (size_t i = first; i < pieces.size(); ++i) {
        if (widens) widen(pieces[i], home.row_bytes);
        for (int d = 0; d < view.axis_count; ++d) {
            if (view.axes[d].stride % plane == 0) add_axis(pieces[i], view.axes[d]);
        }
    }
}

void find_chunks(const Layout& view, int64_t most, std::vector<Layout>& chunks) {
    if (bytes_in(view) <= most) return chunks.push_back(view);
    Layout inner = view;
    if (!view.axis_count) {
        for (; inner.start < view.end(); inner.start += most) {
            inner.run = std::min(most, view.end() - inner.start);
            chunks.push_back(inner);
        }
        return;
    }
    const auto [count, stride] = inner.axes[--inner.axis_count];
    const int64_t together = std::max<int64_t>(most / bytes_in(inner), 1);
    for (int64_t i = 0; i < count; i += together) {
        Layout part = shifted(inner, i * stride);
        add_axis(part, {std::min(together, count - i), stride});
        find_chunks(part, most, chunks);
    }
}

void pack(char* to, const char* data, const Layout& view) {
    for_each_run(view,
                 [&](int64_t at, auto size) { std::memcpy(to, data + at, size), to += size; });
}

void unpack(char* data, const Layout& view, const char* from) {
    for_each_run(view,
                 [&](int64_t at, auto size) { std::memcpy(data + at, from, size), from += size; });
}

}  // namespace starloom::split
