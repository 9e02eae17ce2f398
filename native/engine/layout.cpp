#include "engine/layout.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>

namespace starloom {
namespace {

using Axis = Layout::Axis;
constexpr int kMaxViewAxes = 64;  // NumPy's limit

int64_t reach(const Axis& axis) { return (axis.count - 1) * axis.stride; }

void insert_by_stride(Axis* axes, int& count, Axis axis) {
    int at = count++;
    for (; at > 0 && axes[at - 1].stride > axis.stride; --at) axes[at] = axes[at - 1];
    axes[at] = axis;
}

// The axes longer than one, made positive and sorted. Returns -1 for an empty view.
int sorted_axes(const View& view, Axis* axes, int64_t& start) {
    start = reinterpret_cast<int64_t>(view.data);
    int count = 0;
    for (int i = view.ndim - 1; i >= 0; --i) {
        if (view.shape[i] == 0) return -1;
        if (view.shape[i] == 1) continue;
        Axis axis{view.shape[i], std::abs(view.strides[i])};
        if (view.strides[i] < 0) start -= reach(axis);
        insert_by_stride(axes, count, axis);
    }
    return view.item_size ? count : -1;
}

// Decides whether some sum of index * stride, one index per axis, falls in a range.
// The problem is NP-complete, so the search has a budget; slices need only a few steps.
class OffsetSearch {
  public:
    void add(Axis axis) {
        for (int i = 0; i < count_; ++i) {
            if (axes_[i].stride != axis.stride) continue;
            axes_[i].count += axis.count - 1;
            return;
        }
        insert_by_stride(axes_, count_, axis);
    }

    bool may_reach(int64_t low, int64_t high) {
        reach_[0] = divisor_[0] = 0;
        for (int i = 0; i < count_; ++i) {
            reach_[i + 1] = reach_[i] + reach(axes_[i]);
            divisor_[i + 1] = std::gcd(divisor_[i], axes_[i].stride);
        }
        return search(count_, low, high);
    }

  private:
    bool search(int axes, int64_t low, int64_t high) {
        low = std::max<int64_t>(low, 0);
        high = std::min(high, reach_[axes]);
        if (low > high) return false;
        if (axes == 0) return true;
        if (high / divisor_[axes] * divisor_[axes] < low) return false;
        if (axes == 1) return true;
        const Axis& axis = axes_[axes - 1];
        int64_t shortfall = std::max<int64_t>(low - reach_[axes - 1], 0);
        int64_t last = std::min(high / axis.stride, axis.count - 1);
        for (int64_t i = (shortfall + axis.stride - 1) / axis.stride; i <= last; ++i) {
            if (--budget_ < 0) return true;
            if (search(axes - 1, low - i * axis.stride, high - i * axis.stride)) return true;
        }
        return false;
    }

    Axis axes_[kMaxViewAxes];
    int64_t reach_[kMaxViewAxes + 1];    // of the first i axes together
    int64_t divisor_[kMaxViewAxes + 1];  // of the first i strides
    int count_ = 0;
    int budget_ = 20000;
};

}  // namespace

Layout Layout::of(const View& view) {
    Layout layout;
    layout.kind = Kind::Exact;
    layout.axis_count = 0;
    Axis axes[kMaxViewAxes];
    int count = sorted_axes(view, axes, layout.start);
    layout.run = count < 0 ? 0 : view.item_size;

    int kept = 0;
    for (int i = 0; i < count; ++i) {
        if (kept == 0 && axes[i].stride <= layout.run) {
            layout.run += reach(axes[i]);
        } else if (kept && axes[i].stride == axes[kept - 1].stride * axes[kept - 1].count) {
            axes[kept - 1].count *= axes[i].count;
        } else {
            axes[kept++] = axes[i];
        }
    }
    for (int i = 0; i < kept; ++i) {
        if (kept - i > kMaxAxes) {
            layout.run += reach(axes[i]);
            layout.kind = Kind::Superset;
        } else {
            layout.axes[layout.axis_count++] = axes[i];
        }
    }
    return layout;
}

Layout Layout::identity(const void* object) {
    return {reinterpret_cast<int64_t>(object), 1, Kind::Identity, 0, {}};
}

int64_t Layout::extent() const {
    int64_t total = run;
    for (int i = 0; i < axis_count; ++i) total += reach(axes[i]);
    return total;
}

int64_t Layout::run_count() const {
    int64_t total = 1;
    for (int i = 0; i < axis_count; ++i) {
        if (__builtin_mul_overflow(total, axes[i].count, &total)) {
            return std::numeric_limits<int64_t>::max();
        }
    }
    return total;
}

bool Layout::operator==(const Layout& other) const {
    if (start != other.start || run != other.run || kind != other.kind) return false;
    return std::equal(
        axes, axes + axis_count, other.axes, other.axes + other.axis_count,
        [](const Axis& a, const Axis& b) { return a.count == b.count && a.stride == b.stride; });
}

size_t LayoutHash::operator()(const Layout& layout) const {
    uint64_t hash = 0;
    auto mix = [&](int64_t value) {
        hash = (hash ^ static_cast<uint64_t>(value)) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 32;
    };
    mix(layout.start);
    mix(layout.run);
    for (int i = 0; i < layout.axis_count; ++i) {
        mix(layout.axes[i].count);
        mix(layout.axes[i].stride);
    }
    return hash;
}

bool overlap(const Layout& a, const Layout& b) {
    if (a.empty() || b.empty()) return false;
    if (a.kind == Layout::Kind::Identity || b.kind == Layout::Kind::Identity) return a == b;
    if (a.end() <= b.start || b.end() <= a.start) return false;
    if (a.axis_count == 0 && b.axis_count == 0) return true;
    // Counting a's bytes up from its first and b's down from its last makes every term positive.
    OffsetSearch search;
    for (int i = 0; i < a.axis_count; ++i) search.add(a.axes[i]);
    for (int i = 0; i < b.axis_count; ++i) search.add(b.axes[i]);
    int64_t distance = b.end() - 1 - a.start;
    return search.may_reach(distance - (a.run - 1) - (b.run - 1), distance);
}

bool overlaps_itself(const View& view) {
    Axis axes[kMaxViewAxes];
    int64_t start;
    int count = sorted_axes(view, axes, start);
    int64_t inner_reach = 0;
    for (int i = 0; i < count; inner_reach += reach(axes[i++])) {
        if (axes[i].stride >= inner_reach + view.item_size) continue;
        if (axes[i].stride < view.item_size) return true;
        // Can a step forward on this axis be undone by steps either way on the inner ones?
        OffsetSearch search;
        search.add({axes[i].count - 1, axes[i].stride});
        for (int j = 0; j < i; ++j) search.add({2 * axes[j].count - 1, axes[j].stride});
        int64_t centre = inner_reach - axes[i].stride;
        if (search.may_reach(centre - view.item_size + 1, centre + view.item_size - 1)) return true;
    }
    return false;
}

}  // namespace starloom
