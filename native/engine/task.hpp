// The nodes of the dependency graph.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <memory>

#include "engine/layout.hpp"
#include "engine/small_vector.hpp"
#include "engine/task_state.hpp"

namespace starloom {

class Profile;
struct Option;
struct Region;
struct Task;

enum class Mode : uint8_t { In, Out, InOut, Commute, Reduce };

constexpr bool writes(Mode mode) { return mode != Mode::In; }
constexpr bool reads(Mode mode) { return mode != Mode::Out; }
// A reduction works on a private copy.
constexpr bool needs_contents(Mode mode) { return reads(mode) && mode != Mode::Reduce; }

// Where a task can run. All CPU workers share the place kHost; each accelerator is a place of its
// own, with one worker.
using Places = uint64_t;
constexpr int kHost = 0;
constexpr Places place_bit(int place) { return Places{1} << place; }

template <class Visit>
void for_each_place(Places places, Visit&& visit) {
    for (; places; places &= places - 1) visit(std::countr_zero(places));
}

// Why some data is bad. The engine only passes it on, and may drop it under the caller's lock.
using Fault = std::shared_ptr<void>;

struct Access {
    Layout layout;
    Mode mode;
    const void* reduction;  // Reduce accesses run together only if this is the same
};
using Accesses = SmallVector<Access, 8>;

// Unfinished accesses to one region that need no order among themselves: some readers, some
// commuting or reducing updates, or a single writer. Tasks wait for whole groups, so n readers
// followed by m updates cost n + m edges.
struct Group {
    Region* region;
    const void* reduction;
    Mode mode;
    bool sealed = false;  // something waits for it, so a new member could close a cycle
    uint32_t unfinished = 0;
    uint32_t contributing = 0;  // members that have not yet called Engine::leave_reduction
    uint32_t ranked_in = 0;     // see Sweep
    float rank = 0;
    SmallVector<Task*, 4> waiting;
};

// What all calls of one function have in common.
struct TaskKind {
    int64_t result_bytes = 0;  // of its latest large result
};

// The driver owns each task, and derives from it to attach a body.
struct Task {
    using State = TaskState;

    // Set by the driver before submission.
    TaskKind* kind = nullptr;
    Profile* profile = nullptr;           // null if it costs nothing
    const void* prefetch_hint = nullptr;  // memory of the driver's that running it will touch
    int64_t priority = 0;
    int node = 0;
    uint16_t threads = 1;  // the cores that it asks for; 0 for any that are idle
    uint16_t cores = 0;    // set by the CoreBudget while it is on a CPU worker
    Places places = place_bit(kHost);
    bool interpreted = false;  // on a CPU, it needs the interpreter's lock
    bool urgent = false;       // for a CPU, ahead of all that the policy holds
    bool is_spilled = false;   // some of its data may be on the disk
    bool on_host = false;      // the program's own access: granted when ready, never scheduled
    // A CPU worker that should run it, and by how much another's task with a home may outrank it.
    int16_t home = -1;
    uint16_t slack = 0;

    // Set by the driver later.
    bool cancelled = false;
    bool failed = false;
    float seconds = std::numeric_limits<float>::quiet_NaN();  // if its body was timed

    // The policy's.
    uint32_t ranked_in = 0;
    uint32_t ranked_as = 0;
    float rank = 0;
    float work_s = 0;
    float urgency = 0;  // orders tasks of equal priority

    // The engine's.
  private:
    State state_ = State::Waiting;

  public:
    bool is_trial = false;     // it runs this way to be measured
    bool past_policy = false;  // it was taken from the SerialQueue
    bool serial = false;       // and no other from there ran beside it
    bool commutes = false;
    bool produces = false;  // counted by the Backlog while it runs
    bool admitted = false;  // the Backlog has let it go
    bool requeued = false;  // the Backlog has given it back to the policy
    uint32_t unmet = 0;     // groups and tasks that it still waits for
    uint32_t weight = 0;    // its share of the submission window
    int worker = -1;        // once running
    uint64_t sequence = 0;
    uint64_t turn = 0;  // see Backlog
    Profile* chosen_from = nullptr;
    Option* option = nullptr;  // set as it starts: which implementation runs it
    Fault fault;               // set as it starts, if it reads bad data
    SmallVector<Group*, 4> groups;
    SmallVector<Task*, 2> successors;

    int64_t expected_bytes() const { return kind ? kind->result_bytes : 0; }

    State state() const { return state_; }
    bool has_started() const { return state_ >= State::Running; }
    void move_to(State next) {
        if (!is_allowed(state_, next)) [[unlikely]]
            throw_illegal_transition(state_, next);
        state_ = next;
    }
};

}  // namespace starloom
