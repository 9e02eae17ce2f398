// The life of a task, and so of a call. docs/architecture.md draws it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace starloom {

// A task that is cancelled, or whose input is bad, takes the same path, but its body is not called.
enum class TaskState : uint8_t {
    Waiting,         // for earlier tasks that use its data
    Ready,           // for a worker
    Running,         // on a worker; or, for the program's own access, granted
    InFlight,        // launched on a device, where the next users of its data can queue behind it
    Deferred,        // its body has returned, and it keeps its data until it is completed
    CompletedEarly,  // its completion was reported before its worker came back from the body
    Finished,
};

inline bool is_allowed(TaskState from, TaskState to) {
    using enum TaskState;
    constexpr auto any_of = [](auto... states) { return ((1u << int(states)) | ...); };
    static constexpr unsigned kNext[] = {
        /* Waiting */ any_of(Ready, Running),
        /* Ready */ any_of(Ready, Running),  // the Backlog may queue it again
        /* Running */ any_of(Ready, InFlight, Deferred, CompletedEarly, Finished),
        /* InFlight */ any_of(Finished),
        /* Deferred */ any_of(Finished),
        /* CompletedEarly */ any_of(Finished),
        /* Finished */ 0,
    };
    return kNext[int(from)] & any_of(to);
}

[[noreturn, gnu::cold]] inline void throw_illegal_transition(TaskState from, TaskState to) {
    const char* names[] = {"Waiting",  "Ready",          "Running", "InFlight",
                           "Deferred", "CompletedEarly", "Finished"};
    throw std::logic_error(std::string("internal error: a task went from ") + names[int(from)] +
                           " to " + names[int(to)]);
}

}  // namespace starloom
