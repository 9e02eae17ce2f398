// One call to a task, from submission until its references are dropped.
#pragma once

#include <memory>
#include <vector>

#include "bind/callable.hpp"
#include "bind/future.hpp"
#include "exec/c_call.hpp"
#include "exec/executor.hpp"

namespace starloom {

class Delivery;
class Devices;
class Reductions;

// An array among a call's arguments.
struct Leaf {
    PyArrayObject* array;  // for a resident, its footprint
    const Parameter* parameter;
    PyObject* resident;  // set if it lives on a device
    Future* via;         // the future that it came from, if any

    nb::handle object() const { return reinterpret_cast<PyObject*>(array); }
};

// A call as the user made it.
struct Call {
    nb::handle object;  // of the callable
    Callable& callable;
    const Plan& plan;
    PyObject* const* given;

    PyObject* argument_for(const Parameter& parameter) const {
        return parameter.source < 0 ? parameter.default_value.ptr() : given[parameter.source];
    }
};

struct Job : Work {
    struct Argument {
        PyObject* object;  // a strong reference
        bool plain;        // no array, future or runtime data in it: the body gets it as it is
    };
    struct BufferUse {
        PyObject* owner;  // the array that owns the memory
        int references;   // to the owner, that are there because of this use
    };

    struct Recycle {
        void operator()(Job* job) const;
    };
    using Owner = std::unique_ptr<Job, Recycle>;
    static Owner make();
    ~Job();

    // Null for the runtime's own jobs, which only carry an order.
    Body* body = nullptr;
    const Plan* plan = nullptr;
    nb::object callable;
    nb::object future_object;
    nb::object context;  // the submitter's context variables, NumPy's error state among them
    nb::object code;     // with `instruction`, where it was submitted
    int instruction = 0;
    nb::object refusal;  // what a policy written in Python raised for it
    Kinds kinds = 0;
    int pinned_implementation = -1;
    bool deferred = false;    // its body has taken a ticket that has not been used
    bool binds_late = false;  // some argument is known only when it starts

    SmallVector<Argument, 6> arguments;  // one per parameter of the plan
    std::vector<nb::object> kept;        // whatever else must stay alive
    std::vector<std::pair<nb::object, const Parameter*>> copied_containers;
    SmallVector<PyObject*, 2> written;
    SmallVector<Future*, 2> needs;
    SmallVector<BufferUse, 4> buffers;

    std::optional<CCall> c_call;  // set if a native body's arguments were all known
    uint64_t c_result = 0;
    nb::object result;  // until it is published

    Future& future() const { return *reinterpret_cast<Future*>(future_object.ptr()); }
    nb::object site() const;
    // Before it goes to a worker; see references.hpp.
    void share_references() const;
    // The cause of whatever keeps it from running, or null. Needs no GIL.
    PyObject* obstacle() const;
    void report_skip() const;
    // Makes what the job was to write bad, and keeps that memory from being reused meanwhile.
    Fault make_fault(nb::handle cause) const;

    // Calls the body with the GIL held, and returns its result or throws its exception.
    nb::object invoke(Reductions* reductions, const Devices* devices, int64_t& result_bytes);
    // The implementation that was chosen, or else the first for that kind; null for a native body.
    nb::handle function(int kind) const;
    // The same for a Python function, or with none for the native body.
    nb::object call_body(nb::handle function, Delivery& delivery, int64_t& result_bytes);
    // Calls a prepared native body without the GIL. False means it failed: see `native_result`.
    bool invoke_native() noexcept;
    nb::object native_result() const;
    // Gives the future the result of a finished job, unless it has its outcome already.
    void publish_result();

  private:
    bool out_of_memory_ = false;
};

PyObject* cause_of(const Fault& fault);
// Drops the references of faults that the engine has let go of.
void bury_faults();

// The kind of device whose task body this thread is inside, or -1.
int running_kind();
inline bool in_task() { return running_kind() >= 0; }

class InsideTask {
  public:
    explicit InsideTask(int kind);
    ~InsideTask();

  private:
    int outer_kind_;
};

nb::object run_inline(const Call& call);

}  // namespace starloom
