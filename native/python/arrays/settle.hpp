// Brings an array's memory up to date, for code that reads or writes it directly.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// `cause` says in a report why the program had to wait.
void settle_now(Array& array, bool for_writing, const char* cause);
// Of an array that is split among ranks, only what this rank has.
void settle_here(Array& array, bool for_writing, const char* cause);
inline void settle(Array& array, bool for_writing, const char* cause) {
    if (!array.storage->is_ready(for_writing)) settle_now(array, for_writing, cause);
    array.storage->buffer.note_read();
}
// For memory that other code can reach, so a signal's exception comes only afterwards.
void settle_without_fail(std::span<const array::Demand> demands, const char* cause);
void settle_everything();

// Waits for the tasks that use the array, if it is lent. False inside a task, which has it.
bool reclaim(Array& array);
// A plain view that is safe to keep and to write.
nb::object expose(Array& array, const char* cause);
// The same for a task of `session`, which is null for a call that runs inline.
nb::object lend(Array& array, nb::handle session);

// Keeps the log within its bounds. Call it after recording, and before allocating much.
void make_room();
void make_room_for_allocation();

}  // namespace starloom::arrays
