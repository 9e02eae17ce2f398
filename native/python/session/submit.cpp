// The path of a call from the program to the executor.
#include "python/arguments/captures.hpp"
#include "python/arguments/claims.hpp"
#include "python/arguments/marshal.hpp"
#include "python/arguments/placement.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

constexpr int kMostAttempts = 16;

// Whether it could give a body a means to wait for the program. A function of a library, such as
// os.read, has no node of its own.
bool is_callable(PyObject* object) { return Py_TYPE(object)->tp_call; }
bool may_reach_out(const Node& node) {
    constexpr Py_ssize_t kMostSearched = 32;
    if (node.kind == Kind::Custom || node.kind == Kind::Function || node.has(kPending | kPinned) ||
        (node.kind == Kind::Instance && !node.rule()->has_members))
        return true;
    if (!node.parts) return false;
    PyObject** parts = PySequence_Fast_ITEMS(node.parts);
    return node.part_count() > kMostSearched ||
           std::any_of(parts, parts + node.part_count(), is_callable);
}

CallerRuns when_caller_runs(const Job& job) {
    const Description& description = job.description;
    if (!description.is_flat && std::ranges::any_of(description.nodes, &Node::is_handle))
        return CallerRuns::Never;
    if (!job.captures) return CallerRuns::IfAwaited;
    const bool reaches_out =
        std::ranges::any_of(description.roots, is_callable, &Description::Root::object) ||
        (!description.is_flat && std::ranges::any_of(description.nodes, may_reach_out));
    return std::min(job.body->caller_runs,
                    reaches_out ? CallerRuns::IfAwaited : CallerRuns::Always);
}

// A program that draws from a generator itself can't run ahead of the tasks that do.
bool program_shares_generator(const Description& description) {
    nb::list states;
    for (const Node& node : description.nodes) {
        if (node.kind == Kind::Generator) states.append(nb::handle(node.extra));
    }
    return hook("program_draws_from")(states).is(Py_True);
}

}  // namespace

nb::object Session::submit(const Call& call) {
    core_.usable_executor();
    if (closer_ != std::thread::id()) wait_while_closing();
    runner_.thread_limits().apply_after_imports(kNoWorker);
    if (quick_calls_.is_worth_trying() && !cluster_.router && caller_may_help()) {
        if (nb::object future = quick_calls_.run(call)) return future;
    }
    return submit_task(call);
}

nb::object Session::submit_task(const Call& call, int attempt) {
    // Find the data that the call uses.
    Job::Owner job = Job::make();
    nb::object future_object = new_future();
    Future& future = *as_future(future_object);
    job->begin(call);
    Description& description = job->description;
    const uint64_t moves = arguments_.moved.count();
    Opener opener(description, this, Opener::Purpose::Call);
    open_call(opener, *job, call, !arguments_.writes.has_variables());
    if (opener.met_moved_data()) {
        wait_for_submitted();
        return submit(call);
    }
    future.classes = classes_of(opener, *job).release().ptr();
    Claims claims(*job, this);
    if (call.callable.after) {
        for (nb::handle earlier : call.callable.after) claims.add_after(*as_future(earlier));
    }

    // Decide where and how it can run.
    choose_places(*job, call, claims);
    prepare_to_run(*job, call);
    const bool must_wait = claims.draws && !simulation_ && waiter_.may_block() &&
                           program_shares_generator(description);
    const uint64_t quick_key = job->runs_at_call ? quick_calls_.key_of(call, *job) : 0;
    Recording::UndeclaredWrites undeclared;
    if (core_.recorder() && !description.is_flat)
        undeclared = recording_.undeclared_writes(description);

    // All of that could run Python. So the runtime may have closed meanwhile, or a body may have
    // moved data without knowing of this call.
    if (core_.closed()) return {};
    if (moves != arguments_.moved.count()) {
        if (attempt >= kMostAttempts && waiter_.may_block()) wait_for_submitted();
        return submit_task(call, attempt + 1);
    }
    opener.commit();
    if (core_.closed()) return {};

    const bool needs_gil = job->interpreted && job->places == place_bit(kHost);
    const int64_t copied_bytes = description.plain_bytes;
    job->runs_at_call &=
        needs_gil && job->needs.empty() && !description.binds_late && !claims.reduces;
    const uint64_t pending = enqueue(std::move(job), future, claims);
    if (!undeclared.empty()) recording_.record(undeclared, future.sequence, must_wait);
    if (future.job->runs_at_call) {
        if (pending == 1) quick_calls_.remember(quick_key, *future.job->profile);
        run_at_call(*future.job);
        if (pending == 1) return future_object;
    }
    if (must_wait) future.wait();
    if (Executor& executor = core_.executor(); executor.has_full_batch())
        help([&] { return executor.take_for_caller(nullptr, 0); });
    back_pressure_.after_submission(pending, needs_gil, copied_bytes);
    return future_object;
}

inline void Session::choose_places(Job& job, const Call& call, const Claims& claims) {
    Body& body = *job.body;
    job.kinds = body.kinds & call.callable.allowed_kinds;
    const Places places = devices_.places_for(job.kinds) & call.callable.allowed_places;
    if (!places) raise(hook("no_device")(body.name, job.kinds));
    job.places = devices_.narrow(places, job.description, body.name);
    job.interpreted = !body.address || body.has_cpu_choice || job.description.binds_late ||
                      claims.has_resident || claims.reduces || claims.changes_holders ||
                      job.on_result || body.retries;
    // The bits of a reduction must not depend on which cores happen to be idle.
    const int threads = call.callable.threads;
    if (!body.internal && (threads || !claims.reduces))
        job.threads = std::min(threads, std::max(core_.platform().cpus, 1));
}

inline void Session::prepare_to_run(Job& job, const Call& call) {
    const Body& body = *job.body;
    if (job.counted)
        job.profile = &profiles_.of(job, !job.description.binds_late || simulation_, job.threads);
    recording_.prepare(job);
    job.is_cancellable = !Activation::is_visiting();
    job.joins_batch = !Activation::on_runtime_thread() && !cluster_.router;
    if (job.joins_batch) job.caller_runs = when_caller_runs(job);
    job.runs_at_call = job.caller_runs == CallerRuns::Always && caller_may_help();
    if (simulation_) return simulation_->prepare(job);
    if (!body.address || body.has_cpu_choice || job.places != place_bit(kHost))
        job.context = contexts_.snapshot();
    if (job.interpreted || !(job.places & place_bit(kHost))) return;
    SmallVector<PyObject*, 16> values;
    for (size_t i = 0; i < call.plan.parameters.size(); ++i)
        values.push_back(job.description.resolved(i).ptr());
    marshal(call.plan, values.begin(), job.c_call);
}

// Returns the weight of all unfinished tasks. It runs no Python, so no other thread can retire this
// job, or those that it follows, meanwhile.
inline uint64_t Session::enqueue(Job::Owner job, Future& future, const Claims& claims) {
    job->share_references();
    SmallVector<Task*, 4> after;
    for (Future* needed : job->needs) {
        if (needed->job && needed->session == this) after.push_back(needed->job);
    }
    future.job = job.get();
    future.session = this;
    object().inc_ref();
    if (core_.platform().nodes > 1 && !job->on_every_node) future.origin = origin_of(0, job->node);
    job->prefetch_hint = &future;
    job->future_object = nb::borrow(future.object());
    const bool was_offered = job->runs_at_call;
    if (!was_offered) arguments_.buffers.add(*job);
    if (!simulation_) job->first_writes.find(job->description);
    if (!job->description.is_flat && !simulation_) arguments_.writes.add(job->description);

    Executor& executor = core_.executor();
    const uint64_t pending = executor.submit(*job, claims.accesses(), {after.begin(), after.end()},
                                             nullptr, claims.producers());
    if (was_offered && !job->runs_at_call) arguments_.buffers.add(*job);
    if (claims.reduces && !simulation_) arguments_.reductions.join(*job, executor);
    future.sequence = job.release()->sequence;
    return pending;
}

void Session::cancel(Future& future) {
    Executor& executor = core_.usable_executor();
    nb::object site = future.job->site();
    nb::object cause = hook("cancellation")(site);
    if (future.done() || !executor.cancel(*future.job)) return;
    future.set(Future::State::Cancelled, nb::none(), cause);
    future.run_callbacks();
}

// Tasks that the program now submits on the value's memory must follow those that took the future.
// Two barriers, which are jobs without a body, carry that order over.
void Session::expose(Future& future) {
    if (future.exposed) return;
    if (future.used_by_identity && core_.is_usable() && !is_scalar(future.value)) {
        if (core_.is_unsettled(future.object())) submit_barrier(future, true);
        if (core_.is_in_use(future.object())) submit_barrier(future, false);
    }
    future.exposed = true;
}

void Session::submit_barrier(Future& future, bool for_writers) {
    Job::Owner job = Job::make();
    job->counted = job->touches_data = false;
    job->places = devices_.everywhere();
    job->priority = std::numeric_limits<int64_t>::max();
    Parameter parameter;
    parameter.label = nb::str("a task's result");
    parameter.mode = for_writers ? Mode::InOut : Mode::In;
    Opener opener(job->description, this, Opener::Purpose::Order);
    opener.add_argument(future.value, job->description.own(std::move(parameter)));
    opener.finish();
    Claims claims(*job, this);
    if (for_writers) claims.add_identity(&future, Mode::In);
    if (core_.closed()) return;
    job->needs.clear();
    job->interpreted = claims.changes_holders;
    arguments_.buffers.add(*job);
    if (!simulation_) arguments_.writes.add(job->description);
    core_.executor().submit(*job.release(), claims.accesses(), {}, for_writers ? nullptr : &future);
}

}  // namespace starloom
