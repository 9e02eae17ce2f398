// Runs the log's kernels: as tasks of a runtime, or on the calling thread if that is quicker.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// Even short kernels go to the workers. One that the caller runs keeps the GIL, also while it waits
// for another rank, and that rank may be waiting for a thread of this one.
inline bool always_shares = false;

// Opens the runtime that serves while the program has none.
void start_default_workers();
// Plans and starts. It may run Python before it does so. With `is_awaited`, this thread is about to
// wait for the demands, or for everything if there are none, so it helps to run the tiles.
void flush(const array::Request& request, bool is_awaited = false);
// The latest unfinished launch that the demands must wait for, or zero.
uint64_t awaited_launch(std::span<const array::Demand> demands);
// The session in which tasks may join the kernels, or null if there is none.
nb::object session_for_tasks();
// Starts a launch with no code, which ends after the tasks so far that write its streams. Returns
// its number. `on_retire` gets that too, and whether the tasks succeeded.
uint64_t follow_tasks(nb::handle session, std::unique_ptr<array::Launch> launch,
                      std::function<void(uint64_t, bool)> on_retire);
// Returns once all launches up to that number have finished.
void wait_through(uint64_t launch);
// These two concern only what the engine has been given.
bool has_running_tiles();
void wait_for_tiles(uint64_t through_launch = UINT64_MAX);

// Whether this thread runs a task's body, or was started by one. Its arrays are then plain ones.
bool is_inside_task();
// Whether the tasks that may have the array must be waited for: not if their runtime has closed,
// nor if this thread has acquired it.
bool must_wait_for_tasks(Array& array);
// Whether this thread is inside an `acquire` of the runtime that the array is lent to.
bool holds_some_data(Array& array);
// Whether that runtime passes its calls to an extension, as it does under MPI.
bool is_routed(Array& array);

}  // namespace starloom::arrays
