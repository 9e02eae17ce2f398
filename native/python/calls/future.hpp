// sl.Future. One is made per task, so it is a plain C type: nanobind would register each instance.
#pragma once

#include <optional>
#include <vector>

#include "python/python.hpp"

namespace starloom {

struct Job;
class Session;

struct Future {
    enum class State : uint8_t { Pending, Succeeded, Failed, Skipped, Cancelled };

    // The GIL guards all fields. A worker may read `cause` without it, but only for a task that
    // waited for this future's job, and by then it no longer changes.
    PyObject ob_base;
    Job* job;             // until the job is retired
    Session* session;     // a strong reference; null after an inline call
    PyObject* value;      // the result, or the exception if Failed or Skipped
    PyObject* cause;      // a hooks.Cause, exactly if it ended without a result
    PyObject* callbacks;  // a list, or null
    // Set if the result holds objects of the program's. It maps their ids to each and its parts at
    // the call, for the tasks that took this future before it was done.
    PyObject* snapshots;
    PyObject* classes;                       // see `classes_of`
    std::vector<Layout>* written_on_device;  // until `result` has brought that back
    PyObject* weak_references;
    uint64_t sequence;
    int64_t origin;  // for a layer over several processes: where the value is
    State state;

    // Until a result exists, tasks that take it are ordered by the future's identity. Once it is
    // exposed, they are ordered by the value's memory like any other argument.
    bool used_by_identity;
    bool exposed;
    bool given_for_writing;
    bool must_run;  // other processes run the same call, so it can't be cancelled

    nb::handle object() { return &ob_base; }
    bool done();
    void set(State outcome, nb::object result, nb::object why = {});
    // Waits for the task itself.
    void wait(std::optional<double> timeout_s = {});
    // For a future that succeeded: exposes the value and waits for the tasks that update it.
    void settle_value(std::optional<double> timeout_s = {});
    void run_callbacks();
};

inline PyTypeObject* future_type = nullptr;

inline Future* as_future(nb::handle object) {
    return Py_IS_TYPE(object.ptr(), future_type) ? reinterpret_cast<Future*>(object.ptr())
                                                 : nullptr;
}

nb::object new_future();
void bind_future(nb::module_& module);

}  // namespace starloom
