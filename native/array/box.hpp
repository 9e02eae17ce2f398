// A nest of loops over several strided arrays at once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace starloom::array {

constexpr int64_t kLineBytes = 64;  // of the cache
constexpr int kMaxAxes = 6;         // longer than one; NumPy's own code takes arrays with more
struct Extents : std::array<int64_t, kMaxAxes> {
    // The planner compares many, and the standard's way calls the C library.
    bool operator==(const Extents& other) const {
        int64_t differences = 0;
        for (int d = 0; d < kMaxAxes; ++d) differences |= (*this)[d] ^ other[d];
        return !differences;
    }
};

template <size_t kArrays>
struct Box {
    using Offsets = std::array<int64_t, kArrays>;
    struct Axis {
        int64_t extent;
        Offsets strides;
    };

    Axis axes[kMaxAxes];  // outermost first
    int ndim = 0;

    Axis& inner() { return axes[ndim - 1]; }

    // It merges with the axis before it if every array allows that.
    void add_inner(int64_t extent, const Offsets& strides) {
        if (extent == 1) return;
        bool merges = ndim > 0;
        for (size_t i = 0; merges && i < kArrays; ++i)
            merges = inner().strides[i] == strides[i] * extent;
        if (merges) extent *= axes[--ndim].extent;
        axes[ndim++] = {extent, strides};
    }

    void add_outer_unit() {
        for (int d = ndim++; d > 0; --d) axes[d] = axes[d - 1];
        axes[0] = {1, {}};
    }

    void put_longest_inside() {
        for (int d = ndim - 1; d-- > 0;) {
            if (axes[d].extent > inner().extent) std::swap(axes[d], inner());
        }
    }

    // Gives each array's offset at each position.
    template <class Visit>
    void for_each(Visit&& visit) const {
        Extents index{};
        for (Offsets at{};;) {
            visit(at);
            int d = ndim - 1;
            for (; d >= 0 && ++index[d] == axes[d].extent; index[d--] = 0) {
                for (size_t i = 0; i < kArrays; ++i)
                    at[i] -= (axes[d].extent - 1) * axes[d].strides[i];
            }
            if (d < 0) return;
            for (size_t i = 0; i < kArrays; ++i) at[i] += axes[d].strides[i];
        }
    }
};

}  // namespace starloom::array
