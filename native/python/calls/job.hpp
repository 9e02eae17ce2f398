// One call to a task, from submission until its references are dropped.
#pragma once

#include <memory>
#include <vector>

#include "exec/c_call.hpp"
#include "exec/executor.hpp"
#include "python/arguments/description.hpp"
#include "python/calls/future.hpp"
#include "python/pooled_arrays.hpp"

namespace starloom {

class Delivery;
class Results;

// Work of the runtime's own that has no arguments and no result, such as a tile of an array kernel.
class NativeWork {
  public:
    virtual ~NativeWork() = default;  // with the GIL
    virtual void run() noexcept = 0;  // without it
};

// Its life is a TaskState. The GIL guards the fields, but while it runs a native body its worker
// alone uses `c_call` and `c_result`, and reads what was set before the submission.
struct Job : Work {
    struct BufferUse {
        const void* owner;
        int references;  // to the owner, that are there because of this use
    };

    // Of a body that has run before the job was described; see QuickCalls.
    struct Returned {
        struct Holder {
            PyObject *object, *parts;
        };
        PyObject* const* given;           // by parameter
        std::span<const Holder> holders;  // those among them, with the parts that the body found
        nb::object value;
        std::optional<nb::python_error> error;
    };

    struct Recycle {
        void operator()(Job* job) const;
    };
    using Owner = std::unique_ptr<Job, Recycle>;
    static Owner make();
    ~Job();

    // A job with neither is a barrier, which only carries an order.
    Body* body = nullptr;
    std::unique_ptr<NativeWork> native;
    const Plan* plan = nullptr;
    nb::object callable;
    nb::object future_object;
    nb::object context;       // the submitter's context variables, NumPy's error state among them
    nb::object policy_error;  // what a policy written in Python raised for it
    nb::object on_result;     // if set, it turns a CPU body's result into the task's, and may defer
    nb::object code;          // with `instruction`, where it was submitted
    int instruction = 0;
    Kinds kinds = 0;
    int pinned_implementation = -1;
    bool on_one_rank = false;  // of several
    bool has_ticket = false;   // its body has called `defer`, and the ticket has not been used

    Description description;                // at the call
    std::unique_ptr<Description> reopened;  // at the start, if some of it was not known before
    nb::object captures;                    // see captures.hpp
    SmallVector<Future*, 2> needs;
    SmallVector<BufferUse, 2> buffers;

    std::optional<CCall> c_call;  // set if a native body's arguments were all known
    FirstWrites first_writes;
    uint64_t c_result = 0;
    const Returned* returned = nullptr;
    nb::object result;  // until it is published

    Future& future() const { return *reinterpret_cast<Future*>(future_object.ptr()); }
    Description& current() { return reopened ? *reopened : description; }
    const Description& current() const { return reopened ? *reopened : description; }
    nb::object site() const;
    void begin(const Call& call);
    // Null for a call that runs inline.
    Session* session() const { return future_object ? future().session : nullptr; }
    // Describes the arguments again as it starts, if earlier tasks may have changed them.
    void reopen();
    // Before it goes to a worker; see references.hpp.
    void share_references() const;
    // The cause of whatever keeps it from running, or null. Needs no GIL.
    PyObject* failed_dependency() const;
    bool may_run() const { return !cancelled && !failed_dependency() && !policy_error; }
    // Ends its future with the error for a failed dependency.
    void skip_because_of(nb::handle cause) const;
    // Calls an internal body's `on_skip`.
    void report_skip() const;
    // Makes what the job was to write bad, and keeps that memory from being reused meanwhile.
    Fault make_fault(nb::handle cause) const;

    // Calls the body with the GIL held, and returns its result or throws its exception.
    nb::object invoke(Delivery& delivery, int kind, int64_t& result_bytes);
    // Calls a prepared native body without the GIL. False means it failed: see `native_result`.
    bool invoke_native() noexcept;
    nb::object native_result() const;
    // Gives the future the result of a finished job, unless it has its outcome already.
    void publish_result();

  private:
    // The implementation that the scheduler chose, or else the first for that kind of device.
    int implementation_for(int kind) const {
        return option ? option->implementation : body->first_of_kind[kind];
    }
    // Null for a native body.
    nb::handle function(const Delivery& delivery, int kind) const;
    nb::object call_body(const Delivery& delivery, int kind);
    nb::object call_with_retries(const Delivery& delivery, int kind);
    void keep_changes(const Delivery& delivery, Results& results);
    nb::object keep_result(nb::handle value, const Delivery& delivery, Results& results);

    bool out_of_memory_ = false;
};

// Null if it raised.
PyObject* call_planned(nb::handle function, const Plan& plan, PyObject* const* values);

PyObject* cause_of(const Fault& fault);
// Drops the references of faults that the engine no longer has.
void free_dropped_faults();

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
