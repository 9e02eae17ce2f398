// What `@sl.task` makes. The GIL guards a Body and a Callable, and a Plan is constant. Workers read
// the `address` and C types of a native body without it, since those never change.
#pragma once

#include <memory>
#include <vector>

#include "engine/task.hpp"
#include "exec/work.hpp"
#include "python/python.hpp"

namespace starloom {

// Kinds of device, as starloom.devices.registry numbers them; a set has a bit for each.
using Kinds = unsigned;
constexpr int kKindCount = 16;  // at most
constexpr int kCpuKind = 0;
constexpr Kinds kAllKinds = (1 << kKindCount) - 1;

// A C parameter or result, as starloom.runtime.native describes it.
struct CType {
    char passing = 0;  // 'v' by value, '*' pointer, 'a' sl_array; 0 for a void result
    char kind = 0;     // NumPy's letter, 'S' for char, or 0 if unknown
    int size = 0;
};

// One argument of the body, for one way of calling it.
struct Parameter {
    nb::object label;  // "gemm() argument 'c'"
    Mode mode = Mode::In;
    bool declared = false;              // the mode is the user's, so any object is tracked
    bool inferred = false;              // the mode follows from the body's code
    bool reduction_is_special = false;  // it is not a sum
    bool in_footprint = false;          // a number that the cost depends on
    nb::object reduction;
    int source = -1;  // its place among the caller's arguments; -1 means `default_value`
    nb::object default_value;
    CType c_type;
};

// How a call with so many positional arguments and these keywords maps onto the body.
// Python works that out once; see starloom.tasks.signature.
struct Plan {
    nb::object description;
    std::vector<Parameter> parameters;
    nb::object keywords;  // names of the last parameters, or null
};

Parameter make_parameter(nb::handle label, nb::handle mode);
// For a value that is no argument.
const Parameter& plain_parameter();

struct Body {
    nb::object name;
    uint64_t id = 0;  // changes with the implementations, and is never used again
    // The implementations. For a native body, the first only keeps the code alive.
    std::vector<nb::object> functions;
    std::vector<int> kind_of;
    int first_of_kind[kKindCount] = {};
    bool has_cpu_choice = false;
    Kinds kinds = 0;
    nb::object planner;
    void* address = nullptr;  // set for a native body
    CType returns;
    nb::object error_for;  // makes an exception of a native body's non-zero result
    nb::object on_skip;    // for an internal body: called in its place if it can't run
    // If set, it is called in place of an implementation, with that one's number, all that the
    // roots were delivered as, and the call's `survey`.
    nb::object interceptor;
    nb::object retries;  // if set, the `attempts` hook gets it; see Job::call_with_retries
    TaskKind kind;
    bool internal = false;  // the runtime's own: first in line, and left out of counts and models

    Parameter itself;  // for what the functions reach by themselves
    // See captures.hpp.
    nb::object captures;
    uint64_t captured_in = 0;
    CallerRuns caller_runs = CallerRuns::Never;  // as far as `captures` tell
    bool has_state = false;
    bool returns_holders = false;  // or views, so QuickCalls would gain nothing

    const Plan& plan_for(size_t positional_count, nb::handle keywords);

  private:
    std::vector<std::unique_ptr<Plan>> positional_plans_;
    std::vector<std::unique_ptr<Plan>> keyword_plans_;
    nb::dict keyword_plan_index_;
};

// A body with per-call options.
struct Callable {
    Body* body = nullptr;
    std::unique_ptr<Body> owned_body;
    nb::object body_owner;  // the Callable that these options came from
    int64_t priority = 0;
    Kinds allowed_kinds = kAllKinds;
    int pinned_implementation = -1;
    Places allowed_places = ~Places{0};
    nb::object after;      // a tuple of futures, or null
    nb::object functions;  // a tuple to use in place of the body's, or null
    int threads = 0;       // 0 lets it borrow idle cores
};

using CallableRef = nb::pointer_and_handle<Callable>;

// The task itself, without options.
inline nb::object task_of(CallableRef callable) {
    return callable.p->body_owner ? callable.p->body_owner : nb::borrow(callable.h);
}

// A new Callable with the same body and options, which the caller then changes.
inline nb::object copy_call_options(CallableRef callable) {
    const Callable& from = *callable.p;
    auto* copy = new Callable{from.body,           nullptr,
                              task_of(callable),   from.priority,
                              from.allowed_kinds,  from.pinned_implementation,
                              from.allowed_places, from.after,
                              from.functions,      from.threads};
    return nb::cast(copy, nb::rv_policy::take_ownership);
}

// What a layer over several processes adds to a call.
struct Routing {
    nb::handle substitutes;  // see Opener::substitute
    nb::handle on_result;    // see Job
    bool on_one_rank = false;
};

// A call as the user made it. It belongs to the calling thread.
struct Call {
    // Raises if the arguments don't fit. They must outlive it.
    Call(PyObject* callable, PyObject* args, PyObject* kwargs);

    PyObject* argument_for(const Parameter& parameter) const {
        return parameter.source < 0 ? parameter.default_value.ptr() : given_[parameter.source];
    }

  private:
    const Plan& collect(PyObject* args, PyObject* kwargs);
    SmallVector<PyObject*, 16> given_;

  public:
    const nb::handle object;  // of the callable
    Callable& callable;
    const Plan& plan;
    Routing routing;
};

class Session;
// Submits a call to `chosen`, or else to the active runtime or its router, or runs it at once.
nb::object dispatch(PyObject* callable, PyObject* args, PyObject* kwargs, Session* chosen,
                    const Routing& routing = {});

void bind_callable(nb::module_& module);

}  // namespace starloom
