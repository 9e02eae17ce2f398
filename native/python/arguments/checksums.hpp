// Memory that can't be made read-only is summed before and after a body, to notice a write.
#pragma once

#include <unordered_map>

#include "exec/work.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/hashing.hpp"

namespace starloom {

inline uint64_t checksum(PyArrayObject* array) {
    uint64_t hash = 0;
    layout_of(array).any_run([&](int64_t begin, int64_t end) {
        return hash = hash_bytes(reinterpret_cast<void*>(begin), end - begin, hash), false;
    });
    return hash;
}

// Summing a large array would cost more than most bodies do. So a task sums one in its first call,
// and then only in as many as take about a twentieth of the time.
inline bool is_turn_to_sum(PyArrayObject* array, uint64_t body) {
    constexpr double kBytesPerSecond = 2e8;
    constexpr size_t kMostRemembered = 1024;
    static auto& next_turns = *new std::unordered_map<uint64_t, Clock::time_point>;
    if (next_turns.size() > kMostRemembered) next_turns.clear();
    Clock::time_point& next =
        next_turns[reinterpret_cast<uint64_t>(PyArray_DATA(array)) ^ body << 48];
    const Clock::time_point now = Clock::now();
    if (now < next) return false;
    next = now + std::chrono::duration_cast<Clock::duration>(
                     Seconds(PyArray_NBYTES(array) / kBytesPerSecond));
    return true;
}

// With `is_suspect`, the body may write even an array that is read-only.
inline bool needs_checksum(const Node& node, bool is_suspect, uint64_t body) {
    constexpr int64_t kLargeArgument = 16 << 20, kLargeGlobal = 64 << 10;
    if (node.kind != Kind::Array || !(node.has(kWatched) || is_suspect) || writes(node.mode))
        return false;
    PyArrayObject* array = node.array();
    if (!(is_suspect || PyArray_ISWRITEABLE(array)) || !PyArray_SIZE(array) ||
        layout_of(array).kind != Layout::Kind::Exact)
        return false;
    return node.has(kMoved) ||
           PyArray_NBYTES(array) <= (node.has(kArgument) ? kLargeArgument : kLargeGlobal) ||
           is_turn_to_sum(array, body);
}

}  // namespace starloom
