// The fast path for a run of short tasks on one device.
//
// Once a task has left its arrays ready on the device, a following one that uses them in no
// stronger way changes nothing that the coherence code knows. It simply joins the first one's
// launch, and Python's bookkeeping, which costs more than a small kernel, is skipped.
#pragma once

#include "bind/python.hpp"

namespace starloom {

struct Streak {
    // View key to (device array, replica, whether it may be written). Python fills it while the
    // streak is open, and calls `forget` before it changes any replica on this device.
    nb::dict ready;
    nb::dict short_s;   // (task name, bytes) to device seconds, for tasks known to be short
    nb::object tokens;  // the open launch's list of jobs, or null
    uint64_t generation = 0;
    int budget = 0;  // tasks until one has to be timed again
    double estimated_s = 0;

    void forget() {
        ++generation;
        ready.clear();
    }

    // A launch's end can be marked only once nothing more can join it.
    void close(nb::handle its_tokens) {
        if (tokens.is(its_tokens)) open({});
    }

    void open(nb::object new_tokens) {
        tokens = std::move(new_tokens);
        forget();
    }

    bool join(nb::handle token) {
        if (tokens && PyList_Append(tokens.ptr(), token.ptr()) < 0) throw nb::python_error();
        return tokens.is_valid();
    }
};

}  // namespace starloom
