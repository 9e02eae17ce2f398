#include "bind/job.hpp"

#include "bind/delivery.hpp"
#include "bind/marshal.hpp"
#include "bind/references.hpp"
#include "bind/scanner.hpp"
#include "engine/pool.hpp"
#include "exec/stopwatch.hpp"

namespace starloom {
namespace {

// Never destroyed: a job may outlive static destructors.
Pool<Job>& job_pool = *new Pool<Job>;

struct FaultRecord {
    nb::object cause;
    std::vector<nb::object> pinned;
    FaultRecord* next_dead = nullptr;
};

// The engine drops faults under the executor's mutex and without the GIL, so they wait here.
std::atomic<FaultRecord*> dead_faults{nullptr};

thread_local int current_kind = -1;

PyObject* call_planned(nb::handle function, const Plan& plan, PyObject* const* values) {
    PyObject* keywords = plan.keywords.ptr();
    size_t positional_count = plan.parameters.size() - (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    return stop_here_at_shutdown(
        [&] { return PyObject_Vectorcall(function.ptr(), values, positional_count, keywords); });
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
    nb::handle function =
        call.callable.body->functions[call.callable.body->first_of_kind[current_kind]];
    PyObject* returned = [&] {
        Unlocked parallel;
        return call_planned(function, call.plan, values.begin());
    }();
    return done_future(checked(returned));
}

}  // namespace

Job::Owner Job::make() { return Owner(job_pool.make()); }

void Job::Recycle::operator()(Job* job) const { job_pool.recycle(job); }

Job::~Job() {
    if (future_object) future().job = nullptr;
    for (Argument& argument : arguments) Py_DECREF(argument.object);
}

// The job may be retired as soon as this calls into Python.
nb::object Job::site() const {
    const nb::object name = body->name, where = code ? code : nb::none();
    const int offset = instruction;
    return hook("describe_site")(name, where, offset);
}

void Job::share_references() const {
    share_reference(callable);
    for (const Argument& argument : arguments) share_reference(argument.object);
    for (const nb::object& object : kept) share_reference(object);
}

PyObject* Job::obstacle() const {
    for (Future* needed : needs) {
        if (needed->cause) return needed->cause;
    }
    return fault ? cause_of(fault) : nullptr;
}

void Job::report_skip() const {
    if (!body->on_skip) return;
    nb::list given;
    for (const Argument& argument : arguments) given.append(nb::handle(argument.object));
    body->on_skip(nb::handle(future().cause), *given);
}

Fault Job::make_fault(nb::handle cause) const {
    auto* record = new FaultRecord{nb::borrow(cause), {}};
    for (PyObject* object : written) record->pinned.push_back(nb::borrow(object));
    return std::shared_ptr<FaultRecord>(record, [](FaultRecord* dead) {
        dead->next_dead = dead_faults.load();
        while (!dead_faults.compare_exchange_weak(dead->next_dead, dead)) {
        }
    });
}

PyObject* cause_of(const Fault& fault) {
    return static_cast<FaultRecord*>(fault.get())->cause.ptr();
}

void bury_faults() {
    if (!dead_faults.load(std::memory_order_relaxed)) return;
    for (FaultRecord* dead = dead_faults.exchange(nullptr); dead;) {
        delete std::exchange(dead, dead->next_dead);
    }
}

nb::object Job::invoke(Reductions* reductions, const Devices* devices, int64_t& result_bytes) {
    InsideTask inside(kCpuKind);
    Delivery delivery(*this, reductions, devices);
    delivery.fetch_inputs();
    return call_body(function(kCpuKind), delivery, result_bytes);
}

nb::handle Job::function(int kind) const {
    const int index = option ? option->implementation : body->first_of_kind[kind];
    return body->address && index == 0 ? nb::handle() : body->functions[index];
}

nb::object Job::call_body(nb::handle function, Delivery& delivery, int64_t& result_bytes) {
    SmallVector<PyObject*, 8> values;
    for (uint32_t i = 0; i < arguments.size(); ++i) {
        const Argument& argument = arguments[i];
        values.push_back(argument.plain ? argument.object
                                        : delivery.deliver(argument.object, plan->parameters[i]));
    }

    if (!function) {
        marshal(*plan, values.begin(), c_call);
        {
            WithoutGil unlocked;
            invoke_native();
        }
        delivery.finish();
        return native_result();
    }

    nb::object own_context = context ? checked(PyContext_Copy(context.ptr())) : nb::object();
    if (context && PyContext_Enter(own_context.ptr()) < 0) throw nb::python_error();
    PyObject* returned = [&] {
        Unlocked parallel;
        Stopwatch stopwatch(current_kind == kCpuKind ? this : nullptr);
        return call_planned(function, *plan, values.begin());
    }();
    if (context) PyContext_Exit(own_context.ptr());
    nb::object value = checked(returned);
    delivery.finish();
    if (!is_scalar(value)) value = delivery.detach(value, result_bytes);
    share_reference(value);
    return value;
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

int running_kind() { return current_kind; }
InsideTask::InsideTask(int kind) : outer_kind_(std::exchange(current_kind, kind)) {}
InsideTask::~InsideTask() { current_kind = outer_kind_; }

nb::object run_inline(const Call& call) {
    if (current_kind > kCpuKind) return run_inline_on_device(call);
    Job::Owner job = Job::make();
    Scanner scanner(*job, nullptr);
    scanner.add_call(call);
    if (PyObject* cause = job->obstacle()) {
        raise(hook("dependency_error")(job->site(), nb::handle(cause)));
    }
    scanner.commit();
    int64_t result_bytes = 0;
    return done_future(job->invoke(nullptr, nullptr, result_bytes));
}

}  // namespace starloom
