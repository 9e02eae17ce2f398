// What a session knows about the arguments of its unfinished calls. The GIL guards all of it.
#pragma once

#include "python/arguments/moved_data.hpp"
#include "python/arguments/pending_writes.hpp"
#include "python/arguments/reductions.hpp"
#include "python/session/buffers.hpp"

namespace starloom {

struct PendingArguments {
    explicit PendingArguments(int workers) : buffers(workers), reductions(workers) {}

    Buffers buffers;
    Reductions reductions;
    PendingWrites writes;
    MovedData moved;
};

}  // namespace starloom
