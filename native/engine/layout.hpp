// Which bytes a strided view covers, and whether two views share any.
#pragma once

#include <cstddef>
#include <cstdint>

namespace starloom {

// A view as NumPy describes it. Strides are in bytes and may be negative or zero.
struct View {
    const void* data;
    int64_t item_size;
    int ndim;
    const intptr_t* shape;
    const intptr_t* strides;
};

// A set of bytes in canonical form: `run` contiguous bytes, repeated along each axis.
// A view, its transpose and its reversal all have the same layout.
struct Layout {
    struct Axis {
        int64_t count;
        int64_t stride;
    };
    enum class Kind : int32_t {
        Exact,
        Superset,  // the view had too many axes, so gaps between the inner ones count as covered
        Identity,  // not memory: stands for one object, and overlaps only itself
    };
    static constexpr int kMaxAxes = 6;

    int64_t start;
    int64_t run;  // zero for an empty view
    Kind kind;
    int32_t axis_count;
    Axis axes[kMaxAxes];  // by increasing stride

    static Layout of(const View& view);
    static Layout identity(const void* object);

    bool empty() const { return run == 0; }
    int64_t extent() const;
    int64_t end() const { return start + extent(); }
    // Saturates instead of overflowing.
    int64_t run_count() const;
    bool operator==(const Layout& other) const;
    // A superset with fewer runs: along its inner axes, gaps of under so many bytes are filled.
    Layout without_gaps_under(int64_t bytes) const {
        Layout wide = *this;
        wide.axis_count = 0;
        for (int d = 0; d < axis_count; ++d) {
            if (wide.axis_count || axes[d].stride - wide.run >= bytes) {
                wide.axes[wide.axis_count++] = axes[d];
            } else {
                wide.run += (axes[d].count - 1) * axes[d].stride;
            }
        }
        return wide;
    }

    // Calls `visit(begin, end)` for each run until it returns true; returns whether it did.
    template <class Visit>
    bool any_run(Visit&& visit) const {
        int64_t index[kMaxAxes] = {};
        for (int64_t at = start;;) {
            if (visit(at, at + run)) return true;
            int axis = 0;
            for (; axis < axis_count && ++index[axis] == axes[axis].count; ++axis) {
                at -= (axes[axis].count - 1) * axes[axis].stride;
                index[axis] = 0;
            }
            if (axis == axis_count) return false;
            at += axes[axis].stride;
        }
    }
};

struct LayoutHash {
    size_t operator()(const Layout& layout) const;
};

// Both are exact, except that a case too hard to decide quickly counts as overlapping.
bool overlap(const Layout& a, const Layout& b);
bool overlaps_itself(const View& view);

}  // namespace starloom
