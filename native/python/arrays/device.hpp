// Runs the log's kernels on a device where that is faster, and brings their results back.
//
// While a device is open, each launch is held until the plan has been committed, and then starts
// on one side or the other. The device's queue is in order, so a launch that has joined it is over
// as far as the log is concerned: only `Memory::is_behind` still says that there is more to wait
// for.
#pragma once

#include <functional>
#include <memory>

#include "python/arrays/array.hpp"

namespace starloom::arrays::device {

inline bool is_open = false;
// The work that the CPUs must still be given before looking for a device is worth it.
inline double work_to_go_ns = 0;

// Finds which device the open runtime allows, if any. It may run Python.
void follow_runtime();
// Whether the bulk of the work goes there at present.
bool is_preferred();
// Whether it is large and probably there, so that even a few elements are worth a kernel.
bool has(const Array& array);

// What the tiles of one launch have taken. It is learned from when the last of them drops it.
struct CpuTime {
    std::atomic<int64_t> nanoseconds{0};
    virtual ~CpuTime() = default;
};
struct OnCpus {
    std::function<void(std::unique_ptr<array::Launch>, std::shared_ptr<CpuTime>)> start;
    int tiles, cores;
    bool has_profile;      // so the engine stores what its tiles take
    nb::object traced_in;  // a session, or null
};

// Call it while the plan is being committed, and `start_held` afterwards.
void hold(std::unique_ptr<array::Launch> launch, const array::Fusion& fusion,
          const array::Plan& plan, OnCpus on_cpus);
bool has_held();

// All of these may run Python.
void start_held();
void finish_through(uint64_t launch);
// Makes the host's bytes current, and for writing the only ones. False if they already were.
bool fetch(std::span<const array::Demand> demands);
// Each makes only that much current, for reading. False if it is better to settle the whole buffer.
bool fetch_element(Array& array, int64_t offset);
bool fetch_view(Array& array);

void bind(nb::module_& module);

}  // namespace starloom::arrays::device
