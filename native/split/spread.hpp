// Which rank has each index of an axis, and each byte of a buffer. Both are formulas, so a rank
// finds its peers without looking at the others.
#pragma once

#include <algorithm>
#include <cstdint>

namespace starloom::split {

inline int64_t floor_of(int64_t a, int64_t b) { return a / b - (a % b < 0); }  // b is positive
inline int64_t ceiling_of(int64_t a, int64_t b) { return -floor_of(-a, b); }

struct Range {
    int64_t begin = 0, end = 0;

    bool empty() const { return begin >= end; }
    int64_t length() const { return end - begin; }
    Range within(Range other) const {
        return {std::max(begin, other.begin), std::min(end, other.end)};
    }
};

// The ranks take equal shares of `units * unit` places, in whole units. Index i is at the place
// `offset + step * i`, so a slice of an axis stays where its elements are.
struct Spread {
    int64_t length, offset, step, unit, units;
    int ranks;

    static Spread even(int64_t length, int64_t unit, int ranks) {
        return {length, 0, 1, unit, ceiling_of(length, unit), ranks};
    }
    Spread slice(int64_t first, int64_t stride, int64_t count) const {
        return {count, offset + step * first, step * stride, unit, units, ranks};
    }

    int owner(int64_t index) const {
        return (((offset + step * index) / unit + 1) * ranks - 1) / units;
    }
    Range share(int rank) const {
        const int64_t low = units * rank / ranks * unit - offset;
        const int64_t high = units * (rank + 1) / ranks * unit - offset;
        const Range all{0, length};
        if (!step) return low <= 0 && 0 < high ? all : Range{};
        return all.within(step > 0 ? Range{ceiling_of(low, step), ceiling_of(high, step)}
                                   : Range{floor_of(-high, -step) + 1, floor_of(-low, -step) + 1});
    }
    template <class Visit>
    void for_each_owner(Range range, Visit&& visit) const {
        for (range = range.within({0, length}); !range.empty();) {
            const int rank = owner(range.begin);
            visit(rank);
            range.begin = share(rank).end;
        }
    }
};

// A buffer is one or more planes, each of the same rows. The owner of a row always has its values.
struct Home {
    Spread rows;
    int64_t row_bytes;

    int64_t plane_bytes() const { return rows.length * row_bytes; }
    // In each plane.
    Range bytes_of(int rank) const {
        const Range own = rows.share(rank);
        return own.empty() ? Range{} : Range{own.begin * row_bytes, own.end * row_bytes};
    }
};

}  // namespace starloom::split
