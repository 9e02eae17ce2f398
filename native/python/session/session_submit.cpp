#include <cmath>

#include "python/arguments/captures.hpp"
#include "python/arguments/claims.hpp"
#include "python/arguments/marshal.hpp"
#include "python/arguments/placement.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

constexpr size_t kRetirementBatch = 64;
constexpr int kMostAttempts = 16;

// A full window that does not move may be waiting for something the submitter has yet to do, so
// it doubles after a while. The patience grows faster, lest one long task let it grow unchecked.
double window_patience_s(int stretch) { return std::max(0.1, std::ldexp(0.004, 2 * stretch)); }

}  // namespace

nb::object Session::submit(const Call& call, int attempt) {
    Executor& executor = usable_executor();
    nb::object keep_alive = nb::borrow(self_);
    if (closer_ != std::thread::id() && closer_ != std::this_thread::get_id() &&
        may_block_submitter()) {
        wait_until_closed();
    }
    limit_library_threads(modules_seen_.back());

    Job::Owner job = Job::make();
    nb::object future_object = new_future();
    job->begin(call);
    Description& description = job->description;
    const uint64_t moves = pending_writes_.moves();
    Opener opener(description, this, Opener::Purpose::Call);
    open_call(opener, *job, call, !pending_writes_.has_variables());
    if (opener.met_stray()) {
        wait_for_strays();
        return submit(call);
    }
    as_future(future_object)->classes = classes_of(opener, *job).release().ptr();
    Claims claims(*job, this);
    if (call.callable.after) {
        for (nb::handle future : call.callable.after) claims.add_after(*as_future(future));
    }
    job->kind = &job->body->kind;
    job->counted = !job->body->internal;
    job->urgent = job->body->internal;
    job->priority = call.callable.priority;
    const Kinds kinds = job->body->kinds & call.callable.allowed_kinds;
    const Places places = devices_.places_for(kinds) & call.callable.allowed_places;
    if (!places) raise(hook("no_device")(job->body->name, kinds));
    job->places = devices_.narrow(places, description, job->body->name);
    job->interpreted = !job->body->address || job->body->has_cpu_choice || description.binds_late ||
                       claims.has_resident || claims.reduces || claims.changes_holders ||
                       job->on_result;
    job->kinds = kinds;
    job->pinned_implementation = call.callable.pinned_implementation;
    if (job->counted) job->profile = &profiles_.of(*job, !description.binds_late || simulator_);
    if (recorder_) job->site_number = site_of(*job);
    if (lifetimes_) std::shared_ptr(lifetimes_)->watch(*job);
    if (simulator_) {
        prepare_simulated(*job);
    } else if (!job->body->address || job->body->has_cpu_choice ||
               job->places != place_bit(kHost)) {
        job->context = contexts_.snapshot();
    }
    if (!job->interpreted && !simulator_ && (job->places & place_bit(kHost))) {
        SmallVector<PyObject*, 16> values;
        for (size_t i = 0; i < call.plan.parameters.size(); ++i)
            values.push_back(description.resolved(i).ptr());
        marshal(call.plan, values.begin(), job->c_call);
    }
    // A program that draws from a generator itself can't run ahead of the tasks that do.
    const bool must_wait = claims.draws && !simulator_ && may_block_submitter() &&
                           hook("program_draws_from")(generators_of(*job)).is(Py_True);
    std::vector<UndeclaredWrite> undeclared;
    if (recorder_ && !description.is_flat) undeclared = undeclared_writes(description);
    if (closed_) return {};
    // A body that handed data on meanwhile could not know of this call.
    if (moves != pending_writes_.moves()) {
        if (attempt >= kMostAttempts && may_block_submitter()) wait_for_strays();
        return submit(call, attempt + 1);
    }
    opener.commit();
    if (closed_) return {};

    // No other thread gets in from here to the submission, so none can retire these jobs.
    job->share_references();
    SmallVector<Task*, 4> after;
    for (Future* needed : job->needs) {
        if (needed->job && needed->session == this) after.push_back(needed->job);
    }
    Future& future = *as_future(future_object);
    future.job = job.get();
    if (platform_.nodes > 1 && !job->on_every_node) future.origin = origin_of(0, job->node);
    job->companion = &future;
    future.session = this;
    self_.inc_ref();
    job->future_object = future_object;
    buffers_.add(*job);
    if (!simulator_) job->first_writes.find(description);
    if (!description.is_flat && !simulator_) pending_writes_.add(description);
    // Large copies of lists are dropped at once, so that the next ones reuse their memory.
    const size_t retirement_batch =
        description.plain_bytes < MemoryAllowance::kSmallestCounted ? kRetirementBatch : 1;
    const bool needs_gil = job->interpreted && job->places == place_bit(kHost);
    const uint64_t pending = executor.submit(*job, claims.accesses(), {after.begin(), after.end()},
                                             nullptr, claims.producers());
    if (claims.reduces && !simulator_) reductions_.join(*job, executor);
    future.sequence = job.release()->sequence;
    if (!undeclared.empty()) record(undeclared, future.sequence, must_wait);
    if (must_wait) future.wait();

    if (pending <= window_ / 2) window_stretch_ = 0;
    if (executor.unretired_count() >= retirement_batch) retire_finished();
    if ((pending >> window_stretch_) > window_ || buffers_.due_for_check()) {
        make_room();
    } else if (needs_gil && gil_sharing_.is_workers_turn(executor, pending)) {
        Wait turn(executor, Wait::For::Room, nullptr, GilSharing::kLeftOver);
        gil_sharing_.note_turn(may_block_submitter() && take_turn(turn, GilSharing::kLongestTurn));
    } else if (!simulator_) {
        gil_sharing_.after_submission(executor);
    }
    return future_object;
}

nb::list Session::generators_of(const Job& job) const {
    nb::list states;
    for (const Node& node : job.description.nodes) {
        if (node.kind == Kind::Generator) states.append(nb::handle(node.extra));
    }
    return states;
}

bool Session::may_block_submitter() { return !served_ && !executor_->this_thread_holds(); }

void Session::make_room() {
    if (!may_block_submitter()) return;
    auto room_before_stall = [&](uint64_t weight, double patience_s) {
        Wait room(*executor_, Wait::For::Room, nullptr, weight);
        const Clock::time_point start = executor_->now();
        bool has_room;
        while (!(has_room = take_turn(room, kSignalInterval)) &&
               room.stalled_for().count() <= patience_s) {
        }
        executor_->record_pause(Recorder::kProgram, Recorder::Pause::HeldBack, start,
                                executor_->now());
        return has_room;
    };

    const uint64_t limit = window_ << window_stretch_;
    if (executor_->pending_weight() > limit &&
        !room_before_stall(limit / 2, window_patience_s(window_stretch_))) {
        ++window_stretch_;
    }

    retire_finished();
    if (!buffers_.due_for_check()) return;
    if (!buffers_.exceed_allowance(0)) buffer_stretch_ = 0;
    while (uint64_t pending = executor_->pending_weight()) {
        if (!buffers_.exceed_allowance(buffer_stretch_)) break;
        if (!room_before_stall(pending * 3 / 4, MemoryAllowance::patience_s(buffer_stretch_))) {
            ++buffer_stretch_;
        }
        retire_finished();
    }
}

void Session::cancel(Future& future) {
    Executor& executor = usable_executor();
    nb::object site = future.job->site();
    nb::object cause = hook("cancellation")(site);
    if (future.done() || !executor.cancel(*future.job)) return;
    future.set(Future::State::Cancelled, nb::none(), cause);
    future.run_callbacks();
}

// From now on the program can reach the value's memory directly, so tasks that it submits on that
// memory must follow those that took the future. Two empty jobs carry that order over.
void Session::expose(Future& future) {
    if (future.exposed) return;
    if (future.used_by_identity && !closed_ && !inherited() && !is_scalar(future.value)) {
        if (is_unsettled(future.object())) submit_bridge(future, true);
        if (is_in_use(future.object())) submit_bridge(future, false);
    }
    future.exposed = true;
}

void Session::submit_bridge(Future& future, bool for_writers) {
    Job::Owner job = Job::make();
    job->counted = false;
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
    if (closed_) return;
    job->needs.clear();
    job->interpreted = claims.changes_holders;
    buffers_.add(*job);
    if (!simulator_) pending_writes_.add(job->description);
    executor_->submit(*job.release(), claims.accesses(), {}, for_writers ? nullptr : &future);
}

bool Session::is_unsettled(nb::handle object) {
    return executor_->with_engine(
        [&](Engine& engine) { return engine.is_unsettled(object.ptr()); });
}

bool Session::is_in_use(nb::handle object) {
    return executor_->with_engine([&](Engine& engine) { return engine.is_in_use(object.ptr()); });
}

}  // namespace starloom
