#include "python/session/quick_calls.hpp"

#include "pool/pages.hpp"
#include "python/arguments/captures.hpp"
#include "python/calls/digest.hpp"
#include "python/session/session.hpp"
#include "python/session/shield.hpp"

namespace starloom {
namespace {

// An instance of a subclass could hold data of its own.
bool is_builtin_scalar(PyObject* object) {
    return is_scalar(object) && !PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE);
}

// Whether it can share memory with nothing that the body was given.
bool is_plain_result(PyObject* result) {
    if (!PyArray_CheckExact(result)) return is_builtin_scalar(result);
    return has_one_reference(result) && is_ordinary_array(result, Mode::Out) &&
           PyArray_CHKFLAGS(as_array(result), NPY_ARRAY_OWNDATA);
}

// The pool has to hear of the first write to one of its blocks; see FirstWrites.
bool may_be_first_write(PyArrayObject* array, Mode mode) {
    return mode == Mode::Out &&
           reinterpret_cast<uintptr_t>(PyArray_DATA(array)) % pages::kHugePage == 0;
}

// Equal for calls that have the same profile. Zero if the call can't be quick.
uint64_t key_of(const Call& call) {
    if (call.callable.body_owner) return 0;  // it has options
    Digest digest;
    digest.add(call.callable.body->id);
    digest.add(reinterpret_cast<uintptr_t>(&call.plan));
    for (const Parameter& parameter : call.plan.parameters) {
        PyObject* argument = call.argument_for(parameter);
        if (parameter.in_footprint) return 0;
        if (is_ordinary_array(argument, parameter.mode)) {
            if (may_be_first_write(as_array(argument), parameter.mode)) return 0;
            digest.add(as_array(argument));
        } else if (!writes(parameter.mode) && is_builtin_scalar(argument)) {
            digest.add(uint64_t{0});
        } else {
            return 0;
        }
    }
    return digest.hash;
}

}  // namespace

// What the body gets, and what it would be ordered by.
struct QuickCalls::Arguments {
    SmallVector<PyObject*, 8> given;  // strong references
    Accesses accesses;

    ~Arguments() {
        for (PyObject* object : given) Py_DECREF(object);
    }

    // False if an array is given twice and written, which takes a merging of modes.
    bool add(const Call& call, const Parameter& parameter) {
        PyObject* argument = call.argument_for(parameter);
        if (!PyArray_CheckExact(argument)) {
            if (parameter.declared && argument != Py_None)
                accesses.push_back({Layout::identity(argument), parameter.mode, nullptr});
            return given.push_back(Py_NewRef(argument)), true;
        }
        for (uint32_t i = 0; i < given.size(); ++i) {
            const Parameter& earlier = call.plan.parameters[i];
            if (call.argument_for(earlier) != argument) continue;
            given.push_back(Py_NewRef(given[i]));
            return !writes(earlier.mode) && !writes(parameter.mode);
        }
        auto* array = reinterpret_cast<PyArrayObject*>(argument);
        accesses.push_back({layout_of(array), parameter.mode, nullptr});
        if (accesses.back().layout.empty()) accesses.pop_back();
        if (writes(parameter.mode) || !PyArray_ISWRITEABLE(array))
            return given.push_back(Py_NewRef(argument)), true;
        given.push_back(checked(PyArray_View(array, nullptr, nullptr)).release().ptr());
        PyArray_CLEARFLAGS(reinterpret_cast<PyArrayObject*>(given.back()), NPY_ARRAY_WRITEABLE);
        return true;
    }

    bool have_their_shapes(const Call& call) const {
        for (uint32_t i = 0; i < given.size(); ++i) {
            PyObject* argument = call.argument_for(call.plan.parameters[i]);
            if (given[i] != argument && !PyArray_SAMESHAPE(as_array(given[i]), as_array(argument)))
                return false;
        }
        return true;
    }
};

void QuickCalls::remember(const Call& call, const Job& job) {
    const Body& body = *job.body;
    if (parts_.core.recorder() || body.address || body.retries || body.returns_holders ||
        job.on_result || job.profile->options.size() != 1)
        return;
    const uint64_t key = key_of(call);
    if (!key) return;
    slot_of(key) = {key, job.profile};
    is_worth_trying_ = true;
}

nb::object QuickCalls::run(const Call& call) {
    const uint64_t key = key_of(call);
    const Known known = slot_of(key);
    if (!key || known.key != key || call.callable.body->returns_holders) return {};
    Arguments arguments;
    for (const Parameter& parameter : call.plan.parameters) {
        if (!arguments.add(call, parameter)) return {};
    }
    nb::object future = new_future();
    bool has_run = false;
    shielded([&] { has_run = run_shielded(call, *known.profile, arguments, *as_future(future)); });
    is_worth_trying_ = has_run;
    return has_run ? future : nb::object();
}

bool QuickCalls::run_shielded(const Call& call, Profile& profile, Arguments& arguments,
                              Future& future) {
    nb::object context = contexts_.copy_of(contexts_.snapshot());
    Job::Owner job = spare_ ? std::move(spare_) : Job::make();
    job->begin(call);
    job->profile = &profile;
    job->interpreted = job->runs_at_call = true;

    // No Python runs from these checks until the executor knows of the call.
    Body& body = *job->body;
    Executor& executor = parts_.core.executor();
    job->captures = nb::borrow(current_captures(body));
    if (!job->captures || body.caller_runs != CallerRuns::Always || parts_.core.closed() ||
        parts_.devices.hold_anything() || !parts_.arguments.moved.empty())
        return false;
    const int worker =
        executor.begin_quick_call(*job, {arguments.accesses.begin(), arguments.accesses.size()});
    if (worker == kNoWorker) return false;

    future.session = &session_;
    parts_.activation.object().inc_ref();
    future.classes = classes_of(*job).release().ptr();
    Job::Returned returned{arguments.given.begin(), {}, {}};
    {
        const Activation::AsWorker as_worker(parts_.activation, worker);
        const InsideTask inside(kCpuKind);
        const nb::handle function = copied_function(*job, body.first_of_kind[kCpuKind]);
        const bool is_entered = PyContext_Enter(context.ptr()) == 0;
        const Clock::time_point start = Clock::now();
        if (is_entered)
            returned.value = nb::steal(call_planned(function, call.plan, returned.given));
        const Clock::time_point end = Clock::now();
        if (is_entered) PyContext_Exit(context.ptr());
        if (!returned.value) returned.error.emplace();
        job->end_ns = nanoseconds(end);
        job->seconds = Seconds(end - start).count();
    }

    const bool is_plain = returned.value && is_plain_result(returned.value.ptr());
    body.returns_holders |= returned.value && !is_plain;
    const bool is_over = is_plain && arguments.have_their_shapes(call) && has_its_definitions(*job);
    if (!executor.end_quick_call(*job, is_over))
        return conclude(std::move(job), call, future, returned), true;
    future.set(Future::State::Succeeded, std::move(returned.value));
    drop(job->callable), drop(job->code), drop(job->captures);
    spare_ = std::move(job);
    contexts_.recycle(std::move(context));
    return true;
}

// The job goes the usual way from here, but takes what the body returned in place of calling it.
void QuickCalls::conclude(Job::Owner owner, const Call& call, Future& future,
                          const Job::Returned& returned) {
    Job& job = *owner.release();
    future.job = &job;
    future.sequence = job.sequence;
    job.future_object = nb::borrow(future.object());
    job.returned = &returned;
    job.policy_error = exception_from([&] {
        Opener opener(job.description, nullptr, Opener::Purpose::Order);
        for (const Parameter& parameter : call.plan.parameters)
            opener.add_argument(call.argument_for(parameter), parameter);
    });
    runner_.run_for_caller(job);
}

}  // namespace starloom
