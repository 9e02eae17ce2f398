#include "python/session/quick_calls.hpp"

#include "python/arguments/captures.hpp"
#include "python/session/quick_arguments.hpp"
#include "python/session/session.hpp"
#include "python/session/shield.hpp"

namespace starloom {
namespace {

// Whether it can share memory with nothing that the body was given.
bool is_plain_result(PyObject* result) {
    if (!PyArray_CheckExact(result)) return is_builtin_scalar(result);
    return has_one_reference(result) && is_ordinary_array(result, Mode::Out) &&
           PyArray_CHKFLAGS(as_array(result), NPY_ARRAY_OWNDATA);
}

}  // namespace

uint64_t QuickCalls::key_of(const Call& call, const Job& job) const {
    const Body& body = *job.body;
    if (parts_.core.recorder() || body.address || body.retries || body.returns_holders ||
        job.on_result)
        return 0;
    return QuickArguments(call).key();
}

void QuickCalls::remember(uint64_t key, Profile& profile) {
    if (!key || profile.options.size() != 1) return;
    slot_of(key) = {key, &profile};
    is_worth_trying_ = true;
}

nb::object QuickCalls::run(const Call& call) {
    if (call.callable.body->returns_holders) return {};
    QuickArguments arguments(call);
    const Known known = slot_of(arguments.key());
    if (!arguments.key() || known.key != arguments.key() || !arguments.deliver()) return {};
    nb::object future = new_future();
    bool has_run = false;
    shielded([&] { has_run = run_shielded(call, *known.profile, arguments, *as_future(future)); });
    is_worth_trying_ = has_run;
    return has_run ? future : nb::object();
}

bool QuickCalls::run_shielded(const Call& call, Profile& profile, QuickArguments& arguments,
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
        parts_.devices.hold_anything() || !parts_.arguments.moved.empty() ||
        !arguments.are_current())
        return false;
    const int worker = executor.begin_quick_call(*job, arguments.accesses());
    if (worker == kNoWorker) return false;
    arguments.count_writes(parts_.arguments.writes);

    future.session = &session_;
    parts_.activation.object().inc_ref();
    future.classes = classes_of(*job).release().ptr();
    Job::Returned returned{arguments.given(), arguments.holders(), {}, {}};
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
    const bool is_over = is_plain && arguments.are_unchanged() && has_its_definitions(*job);
    if (!executor.end_quick_call(*job, is_over))
        return conclude(std::move(job), arguments, future, returned), true;
    future.set(Future::State::Succeeded, std::move(returned.value));
    drop(job->callable), drop(job->code), drop(job->captures);
    spare_ = std::move(job);
    contexts_.recycle(std::move(context));
    return true;
}

// The job goes the usual way from here, but takes what the body returned in place of calling it.
void QuickCalls::conclude(Job::Owner owner, const QuickArguments& arguments, Future& future,
                          const Job::Returned& returned) {
    Job& job = *owner.release();
    future.job = &job;
    future.sequence = job.sequence;
    job.future_object = nb::borrow(future.object());
    job.returned = &returned;
    job.policy_error = exception_from([&] { arguments.describe(job.description); });
    runner_.run_for_caller(job);
}

}  // namespace starloom
