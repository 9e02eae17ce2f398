#include "python/session/session.hpp"

#include "python/arguments/claims.hpp"
#include "python/arguments/delivery.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/opener.hpp"
#include "python/references.hpp"
#include "python/session/setup.hpp"
#include "sched/policies.hpp"

namespace starloom {
namespace {

// Oldest first. Each holds a reference to its own Python object while it is here.
std::vector<Session*>& open_sessions = *new std::vector<Session*>;

bool has_marked_threads = false;

}  // namespace

Session::Session(nb::handle setup)
    : limit_threads_(setup.attr("limit_threads")),
      window_(nb::cast<uint64_t>(setup.attr("window"))),
      platform_(read_platform(setup)),
      devices_(setup),
      profiles_(setup.attr("describe")),
      buffers_(platform_.workers()),
      reductions_(platform_.workers()),
      modules_seen_(platform_.node_workers() + 1),
      device_busy_until_(platform_.places.size()),
      simulator_(make_simulator(platform_, setup)) {
    if (nb::object decide = setup.attr("decide"); !decide.is_none()) decide_ = decide;
    const std::string name = nb::cast<nb::str>(setup.attr("policy")).c_str();
    auto policies = make_policies(name, platform_);
    if (simulator_ && (name == "eager" || name == "ws")) simulator_->take_when_full();
    policy_ = simulator_ ? simulator_->combine(std::move(policies)) : std::move(policies[0]);

    const bool traces = nb::cast<bool>(setup.attr("traces"));
    if (traces || nb::cast<bool>(setup.attr("records")))
        recorder_ = std::make_unique<Recorder>(traces);
    instruments_.thread_times = traces;
    if (traces || simulator_) {
        lifetimes_ = Lifetimes::make([this](const Layout& memory) { forget(memory); });
    }

    executor_ = std::make_unique<Executor>(*this, platform_, *policy_, recorder_.get());
    if (traces) {
        executor_->with_engine([&](Engine& engine) {
            recorder_->position = [this, &engine] {
                return std::pair(nanoseconds(executor_->now()), engine.next_sequence());
            };
        });
    }
    if (simulator_) {
        simulator_->attach(*executor_, *this);
        return;
    }
    hook("watch_thread_starts")();
    limit_library_threads(modules_seen_.back());
    WithoutGil unlocked;
    executor_->start();
}

Session::~Session() {
    if (inherited()) {
        std::ignore = executor_.release();  // its threads can't be joined here
    } else if (!closed_) {
        WithoutGil unlocked;
        executor_->stop();
    }
}

void Session::open(nb::handle self, bool shared) {
    self_ = self.inc_ref();
    opener_ = std::this_thread::get_id();
    shared_ = shared;
    open_sessions.push_back(this);
}

void Session::set_resting(bool resting) {
    opener_ = resting ? std::thread::id() : std::this_thread::get_id();
    if (resting) contexts_.clear();
}

Session* Session::active() {
    if (in_task()) return nullptr;
    Session* shared = nullptr;
    bool ambiguous = false;
    for (size_t i = open_sessions.size(); i-- > 0;) {
        Session* session = open_sessions[i];
        if (session->opened_by_this_thread()) return session;
        if (!session->shared_) continue;
        if (!shared) shared = session;
        ambiguous |= shared->opener_ != session->opener_ && !session->inherited();
    }
    if (served_) return served_->closed_ ? nullptr : served_;
    if (ambiguous) raise(hook("ambiguous_runtime")());
    return shared;
}

Session* Session::that_started_this_thread() {
    thread_local PyObject* mark = nullptr;  // the thread's own object keeps it alive
    if (served_ || !has_marked_threads) return nullptr;
    if (!mark) mark = hook("mark_of_this_thread")().ptr();
    Session* session = mark == Py_None ? nullptr : nb::inst_ptr<Session>(mark);
    return session && !session->closed_ && !session->inherited() ? session : nullptr;
}

nb::object Session::for_new_thread() {
    const Session* session = served_ ? served_ : that_started_this_thread();
    if (!session || !in_task()) return nb::none();
    has_marked_threads = true;
    return nb::borrow(session->self_);
}

Executor& Session::usable_executor() {
    if (inherited()) raise(hook("inherited_runtime")());
    return *executor_;
}

void Session::close(bool cancel, bool at_exit) {
    if (closed_) return;
    if (!inherited()) {
        if (runs_this_thread()) raise(hook("closed_from_within")());
        // A daemon thread could add work for ever, so at exit or after Ctrl-C its calls wait for
        // the end. At other times they go on, because a running task may be waiting for that
        // thread.
        if (at_exit || cancel) closer_ = std::this_thread::get_id();
        struct Reopen {
            std::thread::id& closer;
            ~Reopen() { closer = {}; }
        } reopen_if_interrupted{closer_};
        uint64_t submitted;
        do {
            submitted = executor_->counts().submitted;
            executor_->revoke_holds(at_exit);
            if (cancel) executor_->cancel_unstarted();
            drain();
            simulate_fetch(nullptr);
            // Other threads' calls will run inline, so their data must be on the host by then.
            if (!closed_ && devices_.offload()) devices_.offload().attr("bring_all_home")();
        } while (!closed_ && (executor_->counts().submitted != submitted ||
                              executor_->pending_weight() || !callbacks_due_.empty()));
        if (closed_) return;
    }
    closed_ = true;
    std::erase(open_sessions, this);
    nb::object last_reference = nb::steal(self_);
    if (inherited()) return;
    {
        WithoutGil unlocked;
        executor_->stop();
    }
    forgive();
    contexts_.clear();
    pending_writes_.forget_strays(~uint64_t{0});
    profiles_.close();
    lifetimes_.reset();
    drop(decide_);
    drop(router);
    drop(before_outcome);
    drop(on_seen);
    drop(on_inquiry);
    drop(poll_);
}

void Session::wait_until_closed() {
    while (!closed_ && closer_ != std::thread::id()) {
        WithoutGil unlocked;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

bool Session::take_turn(Wait& wait, Seconds longest, bool has_timeout) {
    if (simulator_) simulate_until([&] { return wait.is_done(); });
    Wait::Status status;
    {
        WithoutGil unlocked;
        status = wait.sleep(longest);
    }
    if (status == Wait::Status::Deadlock) raise(hook("deadlock")(in_task(), has_timeout));
    if (check_signals() < 0) {
        nb::python_error error;
        if (error.matches(PyExc_KeyboardInterrupt)) stop_unstarted();
        throw error;
    }
    return status == Wait::Status::Done;
}

// A second Ctrl-C stops waiting for the tasks that are running.
void Session::stop_unstarted() {
    executor_->cancel_unstarted();
    Wait quiet(*executor_, Wait::For::Quiet);
    for (bool over = false; !over;) {
        if (simulator_) simulate_until([&] { return quiet.is_done(); });
        {
            WithoutGil unlocked;
            over = quiet.sleep(kSignalInterval) != Wait::Status::NotYet;
        }
        if (PyErr_CheckSignals() < 0) {
            interrupted_twice_ = true;
            throw nb::python_error();
        }
    }
}

void Session::block(Wait& wait, std::optional<double> timeout_s) {
    const Clock::time_point start = Clock::now(), began = executor_->now();
    auto left = [&]() -> Seconds {
        return Seconds(timeout_s.value_or(1e9)) - (Clock::now() - start);
    };
    while (!take_turn(wait, std::clamp(left(), Seconds(0), kSignalInterval), bool(timeout_s))) {
        if (!(left() > Seconds(0))) raise(hook("timed_out")(*timeout_s));
    }
    if (!served_)
        executor_->record_pause(Recorder::kProgram, Recorder::Pause::Program, began,
                                executor_->now());
    retire_finished();
}

void Session::drain() {
    const uint64_t next =
        usable_executor().with_engine([](Engine& engine) { return engine.next_sequence(); });
    {
        Wait all(*executor_, Wait::For::Drain);
        block(all);
    }
    pending_writes_.forget_strays(next);
    record([](Recorder& recorder, Engine&) { recorder.requested(Recorder::Request::Drain); });
    wait_for_callbacks();
}

void Session::wait_for_callbacks() {
    if (simulator_) return collect();
    if ((callbacks_due_.empty() && !calling_back_) || !may_block_submitter()) return;
    Wait collection(*executor_, Wait::For::Collection);
    block(collection);
}

void Session::forgive() {
    usable_executor().with_engine([](Engine& engine) {
        engine.forgive();
        engine.note_handed_back();
    });
    if (!closed_) simulate_fetch(nullptr);
    record([](Recorder& recorder, Engine&) { recorder.requested(Recorder::Request::HandBack); });
    bury_faults();
}

void Session::wait_for_writers(nb::handle value, std::optional<double> timeout_s) {
    if (closed_ || inherited() || is_scalar(value)) return;
    Parameter reader;
    reader.label = nb::str("result()");
    reader.declared = true;
    Lease lease(*this, value, reader, false, timeout_s);
    if (devices_.offload()) devices_.offload().attr("settle")(lease.arrays, false);
}

nb::object Session::take_failure() {
    if (failures_.empty()) return nb::none();
    nb::object future = std::move(failures_.extract(failures_.begin()).mapped());
    failures_by_cause_.erase(as_future(future)->cause);
    return nb::borrow(as_future(future)->value);
}

nb::object Session::failed_with(PyObject* cause) const {
    auto known = failures_by_cause_.find(cause);
    return known == failures_by_cause_.end() ? nb::none() : failures_.at(known->second);
}

void Session::mark_seen(PyObject* cause) {
    if (const nb::object tell = on_seen) tell(nb::handle(cause));
    forget_failure(cause);
}

void Session::forget_failure(PyObject* cause) {
    auto known = failures_by_cause_.extract(cause);
    if (known) failures_.extract(known.mapped());
}

nb::list Session::failed_futures() const {
    nb::list futures;
    for (const auto& [sequence, future] : failures_) futures.append(future);
    return futures;
}

Lease::Lease(Session& session, nb::handle data, const Parameter& parameter, bool checked,
             std::optional<double> timeout_s, nb::handle stand_ins)
    : session_(session), session_object_(nb::borrow(session.object())) {
    Executor& executor = session.usable_executor();
    try {
        // Once the tasks that it waited for have ended, its holders may have other contents.
        for (bool is_final = false; !is_final;) {
            release();
            references_ = Job::make();
            Description& description = references_->description;
            Opener opener(description, &session,
                          checked ? Opener::Purpose::Acquire : Opener::Purpose::Order);
            opener.substitute(stand_ins);
            opener.add_argument(data, parameter);
            opener.finish();
            if (opener.met_stray() && !timeout_s) {
                session.wait_for_strays();
                continue;
            }
            const Claims claims(*references_, &session);
            hold_ = &executor.request(claims.accesses());
            {
                Wait grant(executor, Wait::For::Grant, hold_);
                session.block(grant, timeout_s);
            }
            if (PyObject* cause = hold_->fault ? cause_of(hold_->fault)
                                  : checked    ? references_->obstacle()
                                               : nullptr) {
                if (checked) session.mark_seen(cause);
                raise(hook("dependency_error")(parameter.label, nb::handle(cause)));
            }
            is_final = !late_holders_changed(description);
            if (is_final) opener.commit();
        }
        session.simulate_fetch(hold_);
        session.record([&](Recorder& recorder, Engine&) { recorder.held(*hold_); });
        const Description& description = references_->description;
        if (checked) {
            Delivery delivery(description, nullptr, nullptr, &session.devices());
            delivery.prepare();
            value = nb::borrow(delivery.root(0));
        }
        for (const Node& node : description.nodes) {
            if (node.array()) arrays.append(nb::handle(node.object));
        }
        used_ = true;
    } catch (const std::exception&) {
        release();
        throw;
    }
}

void Lease::release() {
    if (!hold_) return;
    Hold& hold = *std::exchange(hold_, nullptr);
    if (!session_.inherited()) session_.usable_executor().release(hold, used_);
    references_.reset();
    arrays.clear();
    bury_faults();
}

}  // namespace starloom
