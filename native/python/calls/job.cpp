#include "python/calls/job.hpp"

#include "engine/pool.hpp"
#include "exec/stopwatch.hpp"
#include "python/arguments/captures.hpp"
#include "python/arguments/claims.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/inspection.hpp"
#include "python/arguments/marshal.hpp"
#include "python/arguments/placement.hpp"
#include "python/arguments/results.hpp"
#include "python/calls/call_site.hpp"
#include "python/references.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

// Guarded by the GIL. It is never destroyed: a job may outlive static destructors.
Pool<Job>& job_pool = *new Pool<Job>;

struct FaultRecord {
    nb::object cause;
    std::vector<nb::object> pinned;
    FaultRecord* next = nullptr;
};

// The engine drops faults under the executor's mutex and without the GIL, so they wait here.
std::atomic<FaultRecord*> dropped_faults{nullptr};

thread_local int current_kind = -1;

// The router could not see one that is in a future's value, and other ranks have a copy of it.
void refuse_shared_generators(const Description& description) {
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        if (node.kind != Kind::Generator || node.has(kDeclared | kLocal)) continue;
        for (int at = node.parent; at >= 0; at = description.nodes[at].parent) {
            const Future* future = as_future(description.nodes[at].object);
            if (future && home_of(future->origin) == kEverywhere)
                raise(hook("generator_on_other_ranks")(description.name_of(i)));
        }
    }
}

nb::object done_future(nb::object result) {
    nb::object future = new_future();
    as_future(future)->set(Future::State::Succeeded, std::move(result));
    return future;
}

// Inside a body on an accelerator, the arguments are that device's arrays already.
nb::object run_inline_on_device(const Call& call) {
    SmallVector<PyObject*, 8> values;
    for (const Parameter& parameter : call.plan.parameters) {
        PyObject* value = call.argument_for(parameter);
        Future* future = as_future(value);
        values.push_back(future && !future->session ? future->value : value);
    }
    const int index = call.callable.body->first_of_kind[current_kind];
    const nb::object function = call.callable.functions ? nb::object(call.callable.functions[index])
                                                        : call.callable.body->functions[index];
    PyObject* returned = [&] {
        Unlocked parallel;
        return call_planned(function, call.plan, values.begin());
    }();
    return done_future(checked(returned));
}

}  // namespace

PyObject* call_planned(nb::handle function, const Plan& plan, PyObject* const* values) {
    PyObject* keywords = plan.keywords.ptr();
    size_t positional_count = plan.parameters.size() - (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    return stop_here_at_shutdown(
        [&] { return PyObject_Vectorcall(function.ptr(), values, positional_count, keywords); });
}

Job::Owner Job::make() { return Owner(job_pool.make()); }

void Job::Recycle::operator()(Job* job) const { job_pool.recycle(job); }

Job::~Job() {
    if (future_object) future().job = nullptr;
}

void Job::begin(const Call& call) {
    callable = nb::borrow(call.object);
    body = call.callable.body;
    plan = &call.plan;
    on_result = nb::borrow(call.routing.on_result);
    on_one_rank = call.routing.on_one_rank;
    kind = &body->kind;
    counted = !body->internal;
    urgent = body->internal;
    priority = call.callable.priority;
    pinned_implementation = call.callable.pinned_implementation;
    read_call_site(code, instruction);
}

void Job::reopen() {
    if (!description.binds_late) return;
    auto is_pending = [](const Node& node) { return node.has(kPending); };
    if (std::ranges::none_of(description.nodes, is_pending) && !late_holders_changed(description))
        return;
    Session* session = this->session();
    auto again = std::make_unique<Description>();
    Opener opener(*again, session, Opener::Purpose::Start);
    opener.continue_from(description, sequence);
    for (const Description::Root& root : description.roots) {
        root.parameter == &body->itself ? opener.add_body(root.object, *root.parameter)
                                        : opener.add_argument(root.object, *root.parameter);
    }
    opener.finish();
    opener.commit();
    if (reopened) session->pending_writes().remove(*reopened);
    session->pending_writes().add(*again, &description);
    reopened = std::move(again);
}

// The job may be retired as soon as this calls into Python.
nb::object Job::site() const {
    const nb::object name = body->name, where = code ? code : nb::none();
    const int offset = instruction;
    return hook("describe_site")(name, where, offset);
}

void Job::share_references() const {
    share_reference(callable);
    if (!kMakersFreeObjects) return;
    share_reference(captures);
    for (const Description::Root& root : description.roots) {
        if (root.node < 0) share_reference(root.object);
    }
    for (const Node& node : description.nodes) {
        if (node.kind == Kind::Array) {
            disown_array(node.object);
        } else if (is_holder(node.kind) && node.kind != Kind::Variable) {
            disown(node.object);  // the holder around it has a reference too
        } else {
            share_reference(node.object);
        }
        if (node.parts) disown(node.parts);
    }
}

PyObject* Job::failed_dependency() const {
    for (Future* needed : needs) {
        if (needed->cause) return needed->cause;
    }
    return fault ? cause_of(fault) : nullptr;
}

void Job::skip_because_of(nb::handle cause) const {
    Future& skipped = future();  // the job may be retired while Python runs
    skipped.set(Future::State::Skipped, hook("dependency_error")(site(), cause), nb::borrow(cause));
}

void Job::report_skip() const {
    if (!body->on_skip) return;
    nb::list given;
    for (size_t i = 0; i < plan->parameters.size(); ++i) given.append(description.resolved(i));
    body->on_skip(nb::handle(future().cause), *given);
}

Fault Job::make_fault(nb::handle cause) const {
    auto* record = new FaultRecord{nb::borrow(cause), {}};
    for (const Node& node : description.nodes) {
        if (writes(node.mode)) record->pinned.push_back(nb::borrow(node.object));
    }
    for (const Description::Root& root : description.roots) {
        if (root.node < 0 && writes(root.parameter->mode))
            record->pinned.push_back(nb::borrow(root.object));
    }
    return std::shared_ptr<FaultRecord>(record, [](FaultRecord* dropped) {
        dropped->next = dropped_faults.load();
        while (!dropped_faults.compare_exchange_weak(dropped->next, dropped)) {
        }
    });
}

PyObject* cause_of(const Fault& fault) {
    return static_cast<FaultRecord*>(fault.get())->cause.ptr();
}

void free_dropped_faults() {
    if (!dropped_faults.load(std::memory_order_relaxed)) return;
    for (FaultRecord* dropped = dropped_faults.exchange(nullptr); dropped;) {
        delete std::exchange(dropped, dropped->next);
    }
}

nb::object Job::invoke(Delivery& delivery, int kind, int64_t& result_bytes) {
    verify_definitions(*this);
    if (on_one_rank) refuse_shared_generators(delivery.description);
    delivery.prepare();
    if (returned) {
        delivery.adopt(returned->given);
        for (const Returned::Holder& holder : returned->holders)
            delivery.adopt_parts(holder.object, holder.parts);
    }
    const bool is_flat = delivery.description.is_flat;
    Results results(delivery);
    nb::object value;
    try {
        value = body->retries ? call_with_retries(delivery, kind) : call_body(delivery, kind);
    } catch (nb::python_error& error) {
        // What it changed before it raised stays changed, as in any function.
        if (!is_flat) exception_from([&] { keep_changes(delivery, results); });
        if (const nb::object explained = delivery.explain(error.value())) raise(explained);
        throw;
    }
    if (!is_flat) {
        keep_changes(delivery, results);
        delivery.verify();
    }
    delivery.verify_shapes();
    verify_definitions(*this);
    if (!value.is_none()) value = keep_result(value, delivery, results);
    result_bytes = results.bytes;
    share_reference(value);
    return value;
}

inline nb::handle Job::function(const Delivery& delivery, int kind) const {
    const int index = implementation_for(kind);
    if (body->address && index == 0) return {};
    return captures ? copied_function(*this, index)
                    : delivery.root(plan->parameters.size() + index);
}

inline nb::object Job::call_body(const Delivery& delivery, int kind) {
    if (returned) return returned->error ? throw *returned->error : returned->value;
    SmallVector<PyObject*, 8> values;
    for (size_t i = 0; i < plan->parameters.size(); ++i) values.push_back(delivery.root(i));

    const nb::handle implementation = function(delivery, kind);
    if (!implementation) {
        marshal(*plan, values.begin(), c_call);
        {
            WithoutGil unlocked;
            invoke_native();
        }
        return native_result();
    }

    nb::object intercepted;
    if (body->interceptor) {
        nb::list roots;
        for (size_t i = 0; i < delivery.description.roots.size(); ++i)
            roots.append(nb::handle(delivery.root(i)));
        intercepted = nb::make_tuple(implementation_for(kind), roots,
                                     nodes_of(delivery.description, &delivery));
    }

    nb::object own_context = context ? session()->contexts().copy_of(context) : nb::object();
    if (context && PyContext_Enter(own_context.ptr()) < 0) throw nb::python_error();
    PyObject* given_back = [&] {
        Unlocked parallel;
        Stopwatch stopwatch(kind == kCpuKind ? this : nullptr);
        if (!intercepted) return call_planned(implementation, *plan, values.begin());
        return stop_here_at_shutdown(
            [&] { return PyObject_CallObject(body->interceptor.ptr(), intercepted.ptr()); });
    }();
    if (context) PyContext_Exit(own_context.ptr());
    nb::object value = checked(given_back);
    if (context) session()->contexts().recycle(std::move(own_context));
    return value;
}

nb::object Job::call_with_retries(const Delivery& delivery, int kind) {
    const nb::handle worker = delivery.worker();
    const nb::object attempts =
        hook("attempts")(body->name, body->retries, nodes_of(delivery.description, &delivery),
                         worker ? worker.attr("device") : nb::none());
    for (;;) {
        try {
            return call_body(delivery, kind);
        } catch (nb::python_error& error) {
            if (!attempts.attr("start_again")(error.value()).is(Py_True)) throw;
        }
    }
}

void Job::keep_changes(const Delivery& delivery, Results& results) {
    Session* session = this->session();
    for (const Delivery::Change& change : delivery.finish()) {
        const Node& node = delivery.description.nodes[change.node];
        nb::list added;
        nb::object parts = results.write_back(change, added);
        if (!session) continue;
        session->pending_writes().update(node, std::move(parts));
        if (added.size()) session->moved_data().note_move();
        // Tasks that find it through something else are not counted as its users.
        const auto [is_used, is_written] = description.find(node.key()) >= 0
                                               ? session->pending_writes().other_users(node)
                                               : std::pair(true, true);
        if ((is_used || reopened) && added.size())
            session->moved_data().note(*this, session->core().executor(), node.key(), added,
                                       is_written);
    }
}

nb::object Job::keep_result(nb::handle value, const Delivery& delivery, Results& results) {
    Session* session = this->session();
    const bool is_awaited = session && future().used_by_identity;
    nb::object kept = results.detach(value, is_awaited, is_awaited && future().given_for_writing);
    if (!session || !results.has_aliases) return kept;
    session->moved_data().note_move();
    // From here on, later calls see the value itself. Earlier ones must not see the program's
    // later changes to what this task only read, unless tasks make those.
    nb::dict snapshots;
    future().snapshots = Py_NewRef(snapshots.ptr());
    if (!future().used_by_identity && !reopened) return kept;
    if (session->moved_data().note(*this, session->core().executor(), &future(),
                                   nb::make_tuple(kept), future().given_for_writing) ||
        !future().used_by_identity)
        return kept;
    for (int i = 0; i < delivery.description.size(); ++i) {
        const Node& node = delivery.description.nodes[i];
        if (node.is_mutable() && !node.is_written() && node.kind != Kind::Variable && node.parts)
            snapshots[checked(PyLong_FromVoidPtr(node.object))] =
                nb::make_tuple(nb::handle(node.object), nb::handle(node.parts));
    }
    return kept;
}

bool Job::invoke_native() noexcept {
    InsideTask inside(kCpuKind);
    try {
        Stopwatch stopwatch(this);
        c_result = narrow(c_call->invoke(body->address, body->returns.kind == 'f'), body->returns);
    } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
    }
    return !out_of_memory_ && !(body->error_for && c_result);
}

nb::object Job::native_result() const {
    if (out_of_memory_) return checked(PyErr_NoMemory());
    if (!body->error_for) return to_python(c_result, body->returns);
    if (c_result) raise(hook("native_error")(body->error_for, to_python(c_result, body->returns)));
    return nb::none();
}

void Job::publish_result() {
    if (future_object && future().state == Future::State::Pending) {
        future().set(Future::State::Succeeded, result ? std::move(result) : native_result());
    }
}

int running_kind() {
    return current_kind < 0 && Activation::starter_of_this_thread() ? kCpuKind : current_kind;
}

InsideTask::InsideTask(int kind) : outer_kind_(std::exchange(current_kind, kind)) {}
InsideTask::~InsideTask() { current_kind = outer_kind_; }

nb::object run_inline(const Call& call) {
    if (current_kind > kCpuKind) return run_inline_on_device(call);
    Job::Owner job = Job::make();
    job->begin(call);
    Opener opener(job->description, nullptr, Opener::Purpose::Call);
    open_call(opener, *job, call, true);
    if (job->description.binds_late || call.callable.after) {
        Claims claims(*job, nullptr);
        if (call.callable.after) {
            for (nb::handle future : call.callable.after) claims.add_after(*as_future(future));
        }
        if (PyObject* cause = job->failed_dependency())
            raise(hook("dependency_error")(job->site(), nb::handle(cause)));
    }
    opener.commit();
    InsideTask inside(kCpuKind);
    Delivery delivery(job->description, job.get(), nullptr, nullptr);
    int64_t result_bytes = 0;
    return done_future(job->invoke(delivery, kCpuKind, result_bytes));
}

}  // namespace starloom
