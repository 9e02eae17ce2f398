// starloom._core.Session, and the functions that go with it. native.pyi describes them.
#include <nanobind/stl/vector.h>

#include "python/arguments/results.hpp"
#include "python/session/hold.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

using namespace nb::literals;
using SessionClass = LockedClass<Session>;

struct Ticket {
    nb::object future;  // guarded by the GIL
};

nb::object null_if_none(nb::handle object) {
    return object.is_none() ? nb::object() : nb::borrow(object);
}
nb::handle null_unless_dict(nb::handle object) {
    return PyDict_Check(object.ptr()) ? object : nb::handle();
}

template <class Call>
auto with_engine(Session& session, Call&& call) {
    return session.core().usable_executor().with_engine(call);
}

Simulation& simulation_of(Session& session) {
    if (!session.simulation()) throw std::runtime_error("this run is not simulated");
    return *session.simulation();
}

Launcher& launcher_of(Session& session) { return session.runner().launcher(); }

// Makes a method of one of the session's parts into a method of the session.
template <class Getter, class Part, class Result, class... Args>
auto via(Getter part, Result (Part::*method)(Args...)) {
    return [=](Session& self, Args... args) { return (std::invoke(part, self).*method)(args...); };
}
template <class Getter, class Part, class Result, class... Args>
auto via(Getter part, Result (Part::*method)(Args...) const) {
    return [=](Session& self, Args... args) { return (std::invoke(part, self).*method)(args...); };
}

nb::object active_session() {
    Session* active = Activation::active();
    return active ? nb::borrow(active->object()) : nb::none();
}

void bind_activation(nb::module_& module, SessionClass& session) {
    session
        .def("open", [](nb::pointer_and_handle<Session> self,
                        bool shared) { self.p->activation().open(self.h, shared); })
        .def("set_suspended",
             [](Session& self, bool suspended) {
                 self.activation().set_suspended(suspended);
                 if (suspended) self.contexts().clear();
             })
        .def("close", &Session::close, "cancel"_a, "at_exit"_a)
        .def_prop_ro("closed", [](Session& self) { return self.core().closed(); })
        .def_prop_ro("nodes", [](Session& self) { return self.core().platform().nodes; })
        .def_prop_ro("inherited", [](Session& self) { return self.core().inherited(); })
        .def_prop_ro("runs_this_thread", via(&Session::activation, &Activation::runs_this_thread))
        .def_prop_ro("opened_by_this_thread",
                     via(&Session::activation, &Activation::opened_by_this_thread));
    module.def("active_session", active_session, locked);
    module.def("session_for_new_thread", Activation::mark_for_new_thread, locked);
    module.def("note_bystander", Activation::note_bystander, locked);
    module.def("running_worker", Activation::running_worker);
    module.def("in_task", in_task, locked);
    module.def("call_as", [](int kind, nb::callable function) {
        if (kind < 0 || kind >= kKindCount) throw nb::index_error();
        InsideTask inside(kind);
        return function();
    });
}

PythonHold* hold(Session& self, nb::handle data, nb::handle mode, nb::str label, bool checked,
                 nb::handle substitutes) {
    const nb::handle by_id = null_unless_dict(substitutes);
    return new PythonHold(self, data, make_parameter(label, mode), checked, {}, by_id);
}

void bind_waiting(nb::module_& module, SessionClass& session) {
    LockedClass<PythonHold>(module, "Hold")
        .def_ro("value", &PythonHold::value)
        .def_ro("arrays", &PythonHold::arrays)
        .def("release", [](PythonHold& self) {
            self.release();
            self.value = nb::none();
        });
    session
        .def("hold", hold, "data"_a.none(), "mode"_a, "label"_a, "checked"_a,
             "substitutes"_a = nb::none(), nb::rv_policy::take_ownership)
        .def("is_unsettled",
             [](Session& self, nb::handle object) {
                 return self.core().is_usable() && self.core().is_unsettled(object);
             })
        .def("drain", &Session::drain)
        .def("hand_back", &Session::hand_back)
        .def("wait_for_callbacks", via(&Session::waiter, &Waiter::wait_for_callbacks))
        .def_prop_ro("interrupted_twice", via(&Session::waiter, &Waiter::interrupted_twice))
        .def("cancel_unstarted",
             [](Session& self) { self.core().usable_executor().cancel_unstarted(); });
}

void bind_failures(SessionClass& session) {
    session.def("take_failure", via(&Session::failures, &Failures::take_first))
        .def("failed_futures", via(&Session::failures, &Failures::futures))
        .def("failure_count", via(&Session::failures, &Failures::size))
        .def("failed_with",
             [](Session& self, nb::handle cause) {
                 return self.failures().future_with(cause.ptr());
             })
        .def("mark_seen", [](Session& self, nb::handle future) {
            if (Future* failed = as_future(future)) self.failures().remove(failed->cause);
        });
}

void bind_launches(SessionClass& session) {
    session
        .def("complete", via(launcher_of, &Launcher::complete), "tokens"_a, "error"_a.none(),
             "seconds"_a, "typical"_a)
        .def("note_evicted",
             [](Session& self, Directory& directory, Directory::Id id, int place) {
                 const Layout layout = directory.layout_of(id);
                 with_engine(self, [&](Engine& engine) { engine.note_evicted(layout, place); });
             })
        .def("is_needed", [](Session& self, Directory& directory, Directory::Id id) {
            const Layout layout = directory.layout_of(id);
            return with_engine(self, [&](Engine& engine) { return engine.is_needed(layout); });
        });
}

void bind_measurements(SessionClass& session) {
    session.def("add_profile", via(&Session::profiles, &Profiles::add))
        .def("link_profiles",
             [](Session& self, size_t profile, size_t wide, int cores) {
                 self.core().executor().with_engine(
                     [&](Engine&) { self.profiles().link(profile, wide, cores); });
             })
        .def("take_updates",
             [](Session& self, bool last) {
                 auto take = [&](Engine&) { return self.profiles().take_updates(last); };
                 nb::list all;
                 for (const auto& [option, update] : with_engine(self, take)) {
                     const Moments& samples = update.samples;
                     all.append(nb::make_tuple(option, samples.count, samples.mean, samples.m2,
                                               update.replaces));
                 }
                 return all;
             })
        .def("recent",
             [](Session& self, uint32_t option) {
                 const Moments moments =
                     with_engine(self, [&](Engine&) { return self.profiles().recent(option); });
                 return nb::make_tuple(moments.count, moments.mean, moments.m2);
             })
        .def("is_serial",
             [](Session& self, size_t profile) {
                 return with_engine(self, [&](Engine&) {
                     return self.profiles().contention(profile).takes_turns();
                 });
             })
        .def("take_records", via(&Session::recording, &Recording::take_records))
        .def("now_ns",
             [](Session& self) { return nanoseconds(self.core().usable_executor().now()); })
        .def("counts", [](Session& self) {
            const Executor::Counts counts = self.core().usable_executor().counts();
            return nb::make_tuple(counts.submitted, counts.finished, counts.ran, counts.makespan_s);
        });
}

void bind_simulation(nb::module_& module, SessionClass& session) {
    session.def("replay", via(simulation_of, &Simulation::replay))
        .def("simulate_as_serial",
             [](Session& self, size_t profile) {
                 simulation_of(self);  // a real run learns its own verdicts
                 self.profiles().contention(profile).set(Contention::Verdict::Serial);
             })
        .def("simulated_totals", [](Session& self) {
            const Simulator& simulator = simulation_of(self).simulator();
            const Timeline& timeline = simulator.timeline();
            return nb::make_tuple(timeline.bytes_moved, timeline.messages, simulator.joules(),
                                  simulator.busy_s());
        });
    module.def("overlap_in_simulation", via(simulation_of, &Simulation::overlap), locked);
}

void bind_hook(SessionClass& session, const char* name, nb::object ClusterHooks::* hook) {
    session.def_prop_rw(
        name,
        [hook](Session& self) { return self.cluster().*hook ? self.cluster().*hook : nb::none(); },
        [hook](Session& self, nb::handle function) {
            self.cluster().*hook = null_if_none(function);
        },
        nb::for_setter("function"_a.none()));
}

void finish_deferred(Ticket& ticket, nb::handle error, nb::handle result, nb::handle cause) {
    const nb::object object = std::move(ticket.future);
    if (!object) return;
    Future& future = *as_future(object);
    future.session->runner().complete_deferred(future, error, result, cause);
}

nb::object settled_future(nb::object value, nb::object cause) {
    nb::object future = new_future();
    const auto state = cause.is_none() ? Future::State::Succeeded : Future::State::Skipped;
    as_future(future)->set(state, value, null_if_none(cause));
    return future;
}

void bind_cluster_support(nb::module_& module, SessionClass& session) {
    bind_hook(session, "router", &ClusterHooks::router);
    bind_hook(session, "on_inquiry", &ClusterHooks::on_inquiry);
    session
        .def("watch_futures",
             [](Session& self, nb::object before_outcome, nb::object on_seen) {
                 self.cluster().before_outcome = before_outcome;
                 self.failures().set_listener(on_seen);
             })
        .def(
            "set_poll",
            [](Session& self, nb::handle poll) { self.runner().set_poll(null_if_none(poll)); },
            "poll"_a.none())
        .def("run_internal", via(&Session::runner, &Runner::run_internal))
        .def(
            "submit_here",
            [](Session& self, nb::pointer_and_handle<Callable> task, nb::tuple args,
               nb::handle kwargs, nb::handle substitutes, nb::handle on_result, bool on_one_rank) {
                if (!kwargs.is_none() && !PyDict_Check(kwargs.ptr())) throw nb::type_error();
                return dispatch(
                    task.h.ptr(), args.ptr(), null_unless_dict(kwargs).ptr(), &self,
                    {null_unless_dict(substitutes), null_if_none(on_result), on_one_rank});
            },
            "task"_a, "args"_a, "kwargs"_a = nb::none(), "substitutes"_a = nb::none(),
            "on_result"_a = nb::none(), "on_one_rank"_a = false);

    LockedClass<Ticket>(module, "Ticket")
        .def("finish", finish_deferred, "error"_a = nb::none(), "result"_a = nb::none(),
             "cause"_a = nb::none());
    module.def("running_id", Runner::running_id);
    module.def("defer", [] { return Ticket{Runner::defer()}; }, locked);
    module.def("settled_future", settled_future, "value"_a.none(), "cause"_a = nb::none(), locked);
    module.def("disown", [](nb::handle value) { disown_value(value); }, "value"_a.none(), locked);
}

}  // namespace

void bind_session(nb::module_& module) {
    SessionClass session(module, "Session");
    session.def(nb::init<nb::handle>());
    bind_activation(module, session);
    bind_waiting(module, session);
    bind_failures(session);
    bind_launches(session);
    bind_measurements(session);
    bind_simulation(module, session);
    bind_cluster_support(module, session);
}

}  // namespace starloom
