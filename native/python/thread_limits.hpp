// The parts of runtime/library_threads.py and runtime/numba_threads.py that run for every task,
// import statement or parallel loop.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstdint>
#include <utility>

namespace starloom {

// Some libraries have a limit for each thread, which only that thread can set.
inline std::atomic<uint64_t> thread_limits_version = 0;

// True once on each thread after Python has announced new limits. It needs no GIL.
inline bool thread_limits_changed() {
    thread_local uint64_t seen = 0;
    const uint64_t now = thread_limits_version.load(std::memory_order_relaxed);
    return std::exchange(seen, now) != now;
}

void bind_thread_limits(nanobind::module_& module);

}  // namespace starloom
