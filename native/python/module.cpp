#define STARLOOM_IMPORTS_NUMPY
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#ifdef __linux__
#include <link.h>
#endif

#include "engine/launches.hpp"
#include "kernels/tiles.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/inspection.hpp"
#include "python/arguments/results.hpp"
#include "python/arguments/survey.hpp"
#include "python/pooled_arrays.hpp"
#include "python/session/session.hpp"
#include "python/thread_limits.hpp"

namespace starloom {
void bind_counters(nb::module_& module);
void bind_stalls(nb::module_& module);
void bind_replay(nb::module_& module);
}  // namespace starloom

using namespace starloom;
using namespace nb::literals;

namespace {

struct Ticket {
    nb::object future;
};

void bind_cluster_support(nb::module_& module) {
    LockedClass<Ticket>(module, "Ticket")
        .def(
            "finish",
            [](Ticket& self, nb::handle error, nb::handle result, nb::handle cause) {
                nb::object future = std::move(self.future);
                if (future) Session::resume(*as_future(future), error, result, cause);
            },
            "error"_a = nb::none(), "result"_a = nb::none(), "cause"_a = nb::none());
    module.def("running_id", Session::running_id);
    module.def("defer", [] { return Ticket{Session::defer()}; }, locked);
    module.def(
        "settled_future",
        [](nb::object value, nb::object cause) {
            nb::object future = new_future();
            const bool good = cause.is_none();
            as_future(future)->set(good ? Future::State::Succeeded : Future::State::Skipped, value,
                                   good ? nb::object() : cause);
            return future;
        },
        "value"_a.none(), "cause"_a = nb::none(), locked);
}

const Simulator& require_simulator(Session& session) {
    if (!session.simulator()) throw std::runtime_error("this run is not simulated");
    return *session.simulator();
}

void bind_session(nb::module_& module) {
    LockedClass<Lease>(module, "Lease")
        .def_ro("value", &Lease::value)
        .def_ro("arrays", &Lease::arrays)
        .def("release", [](Lease& self) {
            self.release();
            self.value = nb::none();
        });

    LockedClass<Session>(module, "Session")
        .def(nb::init<nb::handle>())
        .def("land", &Session::land, "tokens"_a, "error"_a.none(), "seconds"_a, "typical"_a)
        .def("note_evicted",
             [](Session& self, Directory& directory, Directory::Id id, int place) {
                 const Layout layout = directory.layout_of(id);
                 self.usable_executor().with_engine(
                     [&](Engine& engine) { engine.note_evicted(layout, place); });
             })
        .def("add_profile",
             [](Session& self, int64_t bytes, bool learns, double worker_watts, nb::list options) {
                 return self.profiles().add(bytes, learns, worker_watts, options);
             })
        .def("take_records", &Session::take_records)
        .def("take_news", &Session::take_news)
        .def("recent", &Session::recent)
        .def("now_ns", [](Session& self) { return nanoseconds(self.usable_executor().now()); })
        .def("replay",
             [](Session& self, double pause_s, Places places, double seconds) {
                 require_simulator(self);
                 self.replay(pause_s, places, seconds);
             })
        .def("simulated_totals",
             [](Session& self) {
                 const Simulator& simulator = require_simulator(self);
                 const Timeline& timeline = simulator.timeline();
                 return nb::make_tuple(timeline.bytes_moved, timeline.messages, simulator.joules(),
                                       simulator.busy_s());
             })
        .def("is_needed",
             [](Session& self, Directory& directory, Directory::Id id) {
                 const Layout layout = directory.layout_of(id);
                 return self.usable_executor().with_engine(
                     [&](Engine& engine) { return engine.is_needed(layout); });
             })
        .def("open", [](nb::pointer_and_handle<Session> self,
                        bool shared) { self.p->open(self.h, shared); })
        .def("set_resting", &Session::set_resting)
        .def("close", &Session::close, "cancel"_a, "at_exit"_a)
        .def_prop_ro("closed", &Session::closed)
        .def_prop_ro("inherited", &Session::inherited)
        .def_prop_ro("interrupted_twice", &Session::interrupted_twice)
        .def_prop_ro("runs_this_thread", &Session::runs_this_thread)
        .def_prop_ro("opened_by_this_thread", &Session::opened_by_this_thread)
        .def_prop_rw(
            "router", [](Session& self) { return self.router ? self.router : nb::none(); },
            [](Session& self, nb::object router) {
                self.router = router.is_none() ? nb::object() : router;
            },
            nb::for_setter("router"_a.none()))
        .def_prop_rw(
            "on_inquiry",
            [](Session& self) { return self.on_inquiry ? self.on_inquiry : nb::none(); },
            [](Session& self, nb::object function) {
                self.on_inquiry = function.is_none() ? nb::object() : function;
            },
            nb::for_setter("function"_a.none()))
        .def("watch_futures",
             [](Session& self, nb::object before_outcome, nb::object on_seen) {
                 self.before_outcome = before_outcome;
                 self.on_seen = on_seen;
             })
        .def("mark_seen",
             [](Session& self, nb::handle future) {
                 if (Future* failed = as_future(future)) self.forget_failure(failed->cause);
             })
        .def("failed_with",
             [](Session& self, nb::handle cause) { return self.failed_with(cause.ptr()); })
        .def("set_poll", &Session::set_poll, "poll"_a.none())
        .def(
            "submit_here",
            [](Session& self, nb::pointer_and_handle<Callable> task, nb::tuple args,
               nb::handle kwargs, nb::handle stand_ins, nb::handle on_result, bool on_one_rank) {
                if (!kwargs.is_none() && !PyDict_Check(kwargs.ptr())) throw nb::type_error();
                return dispatch(task.h.ptr(), args.ptr(), kwargs.is_none() ? nullptr : kwargs.ptr(),
                                &self,
                                {PyDict_Check(stand_ins.ptr()) ? stand_ins : nb::handle(),
                                 on_result.is_none() ? nb::handle() : on_result, on_one_rank});
            },
            "task"_a, "args"_a, "kwargs"_a = nb::none(), "stand_ins"_a = nb::none(),
            "on_result"_a = nb::none(), "on_one_rank"_a = false)
        .def("drain", &Session::drain)
        .def("wait_for_callbacks", &Session::wait_for_callbacks)
        .def("forgive", &Session::forgive)
        .def("take_failure", &Session::take_failure)
        .def("failed_futures", &Session::failed_futures)
        .def("run_internal", &Session::run_internal)
        .def("cancel_unstarted", [](Session& self) { self.usable_executor().cancel_unstarted(); })
        .def("failure_count", &Session::failure_count)
        .def(
            "lease",
            [](Session& self, nb::handle data, nb::handle mode, nb::str label, bool checked,
               nb::handle stand_ins) {
                return new Lease(self, data, make_parameter(label, mode), checked, {},
                                 PyDict_Check(stand_ins.ptr()) ? stand_ins : nb::handle());
            },
            "data"_a.none(), "mode"_a, "label"_a, "checked"_a, "stand_ins"_a = nb::none(),
            nb::rv_policy::take_ownership)
        .def("counts", [](Session& self) {
            Executor::Counts counts = self.usable_executor().counts();
            return nb::make_tuple(counts.submitted, counts.finished, counts.ran, counts.makespan_s);
        });

    module.def(
        "active_session",
        [] {
            Session* session = Session::active();
            return session ? nb::borrow(session->object()) : nb::none();
        },
        locked);
    module.def("session_for_new_thread", Session::for_new_thread, locked);
    module.def("in_task", in_task, locked);
    module.def("disown", [](nb::handle value) { disown_value(value); }, "value"_a.none(), locked);
    module.def("call_as", [](int kind, nb::callable function) {
        if (kind < 0 || kind >= kKindCount) throw nb::index_error();
        InsideTask inside(kind);
        return function();
    });
    module.def("running_worker", Session::running_worker);
}

PyArrayObject* require_array(nb::handle object) {
    if (!as_array(object)) throw nb::type_error("expected an array");
    return as_array(object);
}

void bind_offload(nb::module_& module) {
    LockedClass<Streak>(module, "Streak")
        .def(nb::init<>())
        .def_rw("time_all", &Streak::time_all)
        .def_rw("budget", &Streak::budget)
        .def_rw("estimated_s", &Streak::estimated_s)
        .def("open", [](Streak& self, nb::list tokens) { self.open(tokens); })
        .def("join", &Streak::join)
        .def("close", &Streak::close)
        .def("forget", &Streak::forget)
        .def("offer", [](Streak& self, nb::handle array, nb::object device_array,
                         nb::object replica, bool writable) {
            self.offer(require_array(array), device_array, replica, writable);
        });

    LockedClass<Directory>(module, "Directory")
        .def(nb::init<>())
        .def("add",
             [](Directory& self, nb::handle array) {
                 return self.add(Layout::of(view_of(require_array(array))));
             })
        .def("remove", &Directory::remove)
        .def("overlapping", [](Directory& self, nb::handle array) {
            return self.overlapping(Layout::of(view_of(require_array(array))));
        });
    module.def("view_key", [](nb::handle array) { return view_key(require_array(array)); });
}

// Counts the shared libraries that were ever loaded or unloaded. None where the system doesn't.
nb::object library_changes() {
#ifdef __linux__
    unsigned long long changes = 0;
    auto read = [](dl_phdr_info* first, size_t, void* into) {
        *static_cast<unsigned long long*>(into) = first->dlpi_adds + first->dlpi_subs;
        return 1;
    };
    {
        WithoutGil unlocked;  // a thread that has the loader's lock may be waiting for it
        dl_iterate_phdr(read, &changes);
    }
    return nb::int_(changes);
#else
    return nb::none();
#endif
}

void bind_kernels(nb::module_& module) {
    module.def(
        "tile_kernels",
        [](nb::callable address_of) {
            use_blas([&](const char* name) {
                return reinterpret_cast<void*>(nb::cast<uintptr_t>(address_of(name)));
            });
            nb::dict kernels;
            for (const TileKernel& kernel : tile_kernels()) {
                kernels[kernel.name] = nb::capsule(kernel.function, kernel.prototype);
            }
            return kernels;
        },
        locked);
    module.def("use_strips", use_strips);
}

}  // namespace

NB_MODULE(native, module) {
    if (_import_array() < 0) throw nb::python_error();
    // Tasks are module globals, and those often outlive the interpreter's own clean-up.
    nb::set_leak_warnings(false);
    pthread_atfork(nullptr, nullptr, Session::note_fork);

    module.attr("state_lock") = make_state_lock();
    module.def("install", [](nb::object python_side, nb::type_object data, nb::type_object resident,
                             nb::callable on_device) {
        run_on_device = on_device.release().ptr();
        resident_type = reinterpret_cast<PyTypeObject*>(resident.release().ptr());
        hooks = python_side.release().ptr();
        data_type = reinterpret_cast<PyTypeObject*>(data.release().ptr());
    });
    module.attr("MAX_C_WORDS") = CCall::kMaxWords;
    module.attr("MAX_C_FLOATS") = CCall::kMaxFloats;
    module.attr("LONG_LOAD") = kLongLoad;
    module.attr("MAX_LOAD") = kMaxLoad;
    unset = checked(PyObject_CallNoArgs(reinterpret_cast<PyObject*>(&PyBaseObject_Type)))
                .release()
                .ptr();
    module.attr("UNSET") = nb::handle(unset);
    module.def("clone_set", clone_set);
    bind_rules(module);
    bind_inspection(module);
    bind_survey(module);
    bind_future(module);
    bind_callable(module);
    bind_offload(module);
    bind_session(module);
    bind_cluster_support(module);
    bind_kernels(module);
    bind_pool(module);
    bind_counters(module);
    bind_stalls(module);
    bind_thread_limits(module);
    module.def("library_changes", library_changes);
    bind_replay(module);
}
