#include "bind/job.hpp"

#include "bind/delivery.hpp"
#include "bind/marshal.hpp"
#include "bind/scanner.hpp"
#include "engine/pool.hpp"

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

thread_local int task_depth = 0;

struct InsideTask {
    InsideTask() { ++task_depth; }
    ~InsideTask() { --task_depth; }
};

}  // namespace

Job::Owner Job::make() { return Owner(job_pool.make()); }

void Job::Recycle::operator()(Job* job) const { job_pool.recycle(job); }

Job::~Job() {
    if (future_object) future().job = nullptr;
    for (Argument& argument : arguments) Py_DECREF(argument.object);
}

nb::object Job::site() const {
    return hook("describe_site")(body->name, code ? code : nb::none(), instruction);
}

PyObject* Job::obstacle() const {
    for (Future* needed : needs) {
        if (needed->cause) return needed->cause;
    }
    return fault ? cause_of(fault) : nullptr;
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

nb::object Job::invoke(Reductions* reductions, int64_t& result_bytes) {
    InsideTask inside;
    Delivery delivery(*this, reductions);
    SmallVector<PyObject*, 8> values;
    for (uint32_t i = 0; i < arguments.size(); ++i) {
        const Argument& argument = arguments[i];
        values.push_back(argument.plain ? argument.object
                                        : delivery.deliver(argument.object, plan->parameters[i]));
    }

    if (body->address) {
        c_call = marshal(*plan, values.begin());
        {
            WithoutGil unlocked;
            invoke_native();
        }
        return native_result();
    }

    PyObject* keywords = plan->keywords.ptr();
    size_t positional_count = values.size() - (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    if (context && PyContext_Enter(context.ptr()) < 0) throw nb::python_error();
    PyObject* returned = stop_here_at_shutdown([&] {
        return PyObject_Vectorcall(body->function.ptr(), values.begin(), positional_count,
                                   keywords);
    });
    if (context) PyContext_Exit(context.ptr());
    nb::object value = checked(returned);
    delivery.check_containers_unchanged();
    return is_scalar(value) ? value : delivery.detach(value, result_bytes);
}

bool Job::invoke_native() noexcept {
    InsideTask inside;
    try {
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

bool in_task() { return task_depth > 0; }

nb::object run_inline(const Call& call) {
    Job::Owner job = Job::make();
    Scanner scanner(*job, nullptr);
    scanner.add_call(call);
    if (PyObject* cause = job->obstacle()) {
        raise(hook("dependency_error")(job->site(), nb::handle(cause)));
    }
    scanner.commit();
    int64_t result_bytes = 0;
    nb::object result = job->invoke(nullptr, result_bytes);
    nb::object future = new_future();
    as_future(future)->set(Future::State::Succeeded, std::move(result));
    return future;
}

}  // namespace starloom
