// Random views, and the set of bytes of each found by brute force.
#pragma once

#include <algorithm>
#include <random>
#include <set>
#include <vector>

#include "engine/task.hpp"

namespace starloom {

struct TestView {
    intptr_t offset;
    int64_t item_size;
    std::vector<intptr_t> shape, strides;

    View view() const {
        return {reinterpret_cast<void*>(offset), item_size, static_cast<int>(shape.size()),
                shape.data(), strides.data()};
    }
    Layout layout() const { return Layout::of(view()); }

    // With repeats, where the view overlaps itself.
    std::vector<intptr_t> all_bytes() const {
        std::vector<intptr_t> bytes;
        for (int i = 0; i < item_size; ++i) bytes.push_back(offset + i);
        for (size_t axis = 0; axis < shape.size(); ++axis) {
            std::vector<intptr_t> repeated;
            for (intptr_t i = 0; i < shape[axis]; ++i) {
                for (intptr_t byte : bytes) repeated.push_back(byte + i * strides[axis]);
            }
            bytes = repeated;
        }
        return bytes;
    }
    std::set<intptr_t> bytes() const {
        std::vector<intptr_t> all = all_bytes();
        return {all.begin(), all.end()};
    }
};

struct Random {
    std::mt19937 engine;
    explicit Random(unsigned seed) : engine(seed) {}
    int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine); }

    // Within the first 4096 addresses, and never empty.
    TestView view(int max_axes = 3) {
        TestView view{between(2000, 2200), 1 << between(0, 2), {}, {}};
        for (int axis = between(0, max_axes); axis > 0; --axis) {
            view.shape.push_back(between(1, max_axes > 3 ? 2 : 5));
            view.strides.push_back(between(0, 1) ? between(-60, 60) : 32 * between(-2, 2));
        }
        return view;
    }
};

inline bool share_a_byte(const std::set<intptr_t>& a, const std::set<intptr_t>& b) {
    return std::ranges::any_of(a, [&](intptr_t byte) { return b.contains(byte); });
}

inline Access bytes_at(intptr_t offset, int64_t count, Mode mode) {
    return {TestView{offset, count, {}, {}}.layout(), mode, nullptr};
}

}  // namespace starloom
