#include "engine/difference.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace starloom {
namespace {

// `count` copies of a layout, `stride` apart.
Layout repeated(const Layout& layout, int64_t count, int64_t stride) {
    intptr_t shape[Layout::kMaxAxes + 1] = {count}, strides[Layout::kMaxAxes + 1] = {stride};
    for (int i = 0; i < layout.axis_count; ++i) {
        shape[i + 1] = layout.axes[i].count;
        strides[i + 1] = layout.axes[i].stride;
    }
    return Layout::of({reinterpret_cast<const void*>(layout.start), layout.run,
                       layout.axis_count + 1, shape, strides});
}

// A layout along its outermost axis. The rows of a contiguous one are its bytes.
struct Rows {
    explicit Rows(const Layout& layout) : first(layout) {
        const Layout::Axis axis = layout.axis_count ? first.axes[--first.axis_count]
                                                    : Layout::Axis{std::exchange(first.run, 1), 1};
        count = axis.count;
        stride = axis.stride;
    }

    Layout slice(int64_t begin, int64_t end) const {
        Layout row = first;
        row.start += begin * stride;
        return repeated(row, end - begin, stride);
    }
    int64_t starting_before(int64_t address) const { return up_to(address - 1 - first.start); }
    int64_t ending_by(int64_t address) const { return up_to(address - first.end()); }

    Layout first;
    int64_t count;
    int64_t stride;

  private:
    int64_t up_to(int64_t offset) const {
        return offset < 0 ? 0 : std::min(offset / stride + 1, count);
    }
};

// Every call that `cut` makes has a smaller `a` or a smaller `b`.
struct Subtraction {
    int64_t steps;  // negative once it has given up

    void cut(const Layout& a, const Layout& b, std::vector<Layout>& pieces) {
        if (a.empty() || --steps < 0 || a == b) return;
        if (!overlap(a, b)) return pieces.push_back(a);
        if (b.axis_count == 0 && b.start <= a.start && a.end() <= b.end()) return;
        const Rows ours(a), theirs(b);

        // Rows that lie beyond the other's ends play no part.
        int64_t begin = theirs.ending_by(a.start), end = theirs.starting_before(a.end());
        if (end - begin < theirs.count) return cut(a, theirs.slice(begin, end), pieces);
        begin = ours.ending_by(b.start), end = ours.starting_before(b.end());
        if (end - begin < ours.count) {
            if (begin > 0) pieces.push_back(ours.slice(0, begin));
            if (end < ours.count) pieces.push_back(ours.slice(end, ours.count));
            return cut(ours.slice(begin, end), b, pieces);
        }

        // Where `b` looks as if its rows went on for ever, what is left of `a` repeats as well.
        begin = ours.starting_before(theirs.first.end() - theirs.stride);
        end = ours.ending_by(b.start + theirs.count * theirs.stride);
        const int64_t period = theirs.stride / std::gcd(theirs.stride, ours.stride);
        if (const int64_t periods = (end - begin) / period; periods > 1) {
            std::vector<Layout> once;
            cut(ours.slice(begin, begin + period), b, once);
            for (const Layout& piece : once) repeat(piece, periods, period * ours.stride, pieces);
            cut(ours.slice(0, begin), b, pieces);
            return cut(ours.slice(begin + periods * period, ours.count), b, pieces);
        }

        // Halve whichever has the longer rows.
        if (theirs.stride <= ours.stride) {
            cut(ours.slice(0, ours.count / 2), b, pieces);
            return cut(ours.slice(ours.count / 2, ours.count), b, pieces);
        }
        std::vector<Layout> rest;
        cut(a, theirs.slice(0, theirs.count / 2), rest);
        const Layout second_half = theirs.slice(theirs.count / 2, theirs.count);
        for (const Layout& piece : rest) cut(piece, second_half, pieces);
    }

    void repeat(Layout piece, int64_t count, int64_t stride, std::vector<Layout>& pieces) {
        const Layout all = repeated(piece, count, stride);
        if (all.kind == Layout::Kind::Exact) return pieces.push_back(all);
        for (; count-- && --steps >= 0; piece.start += stride) pieces.push_back(piece);
    }
};

}  // namespace

bool subtract(const Layout& a, const Layout& b, int64_t steps, std::vector<Layout>& pieces) {
    Subtraction subtraction{steps};
    subtraction.cut(a, b, pieces);
    return subtraction.steps >= 0;
}

}  // namespace starloom
