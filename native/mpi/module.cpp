#define STARLOOM_IMPORTS_NUMPY
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "mpi/mailbox.hpp"
#include "mpi/router.hpp"

using namespace starloom;
using namespace starloom::mpi;
using namespace nb::literals;

namespace {

// Quicker than a bound `__call__`, which a rank would pay for on every call that it drops.
PyObject* call_router(PyObject* self, PyObject* given, PyObject*) {
    PyObject *task, *args, *kwargs;
    if (!PyArg_UnpackTuple(given, "router", 3, 3, &task, &args, &kwargs)) return nullptr;
    return from_python([&] { return nb::inst_ptr<Router>(self)->route(task, args, kwargs); });
}

}  // namespace

NB_MODULE(_ranks, module) {
    if (_import_array() < 0) throw nb::python_error();
    nb::set_leak_warnings(false);

    module.def(
        "install",
        [](nb::object python_side, nb::type_object data, nb::type_object future, nb::handle lock,
           nb::capsule core) {
            surveyor = static_cast<const Surveyor*>(core.data());
            use_state_lock(lock);
            hooks = python_side.release().ptr();
            data_type = reinterpret_cast<PyTypeObject*>(data.release().ptr());
            future_type = reinterpret_cast<PyTypeObject*>(future.release().ptr());
        },
        "hooks"_a, "data"_a, "future"_a, "lock"_a.none(), "surveyor"_a);
    module.def("digest", digest, "value"_a.none(), locked);
    module.attr("EVERYWHERE") = kEverywhere;
    module.attr("NOWHERE") = kNowhere;
    module.def("home_of", home_of);
    module.def("call_of", [](int64_t origin) { return origin >> kRankBits; });

    LockedClass<Mailbox>(module, "Mailbox")
        .def(nb::init<nb::object, int64_t, nb::object, nb::object>(), "comm"_a, "chunk_bytes"_a,
             "trace"_a.none(), "on_control"_a)
        .def("send", &Mailbox::send)
        .def("receive", &Mailbox::receive)
        .def("receive_bytes", &Mailbox::receive_bytes)
        .def("send_failure", &Mailbox::send_failure)
        .def("send_control", &Mailbox::send_control)
        .def("say_goodbye", &Mailbox::say_goodbye)
        .def("poll", &Mailbox::poll)
        .def("free", &Mailbox::free)
        .def("activity", &Mailbox::activity)
        .def_prop_ro("moving", &Mailbox::moving)
        .def_prop_ro("due", &Mailbox::due)
        .def_prop_ro("finished", &Mailbox::finished)
        .def_ro("messages_sent", &Mailbox::messages_sent)
        .def_ro("bytes_sent", &Mailbox::bytes_sent)
        .def_rw("saw_failure", &Mailbox::saw_failure);

    nb::class_<DataEntry>(module, "DataEntry");
    LockedClass<Digest>(module, "Digest")
        .def(
            "fill",
            [](Digest& self, nb::handle value) {
                self = {Digest::State::Known, hash_of_value(value)};
            },
            "value"_a.none())
        .def("give_up", [](Digest& self) { self.state = Digest::State::Unknown; });
    LockedClass<BlockedCalls>(module, "BlockedCalls");
    static PyType_Slot router_slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_router)}, {}};
    LockedClass<Router>(module, "Router", nb::type_slots(router_slots))
        .def(nb::init<int, const std::vector<int64_t>&, nb::object>())
        .def("perform", &Router::perform, "name"_a, "site"_a, "rank"_a, "value"_a.none(), "mode"_a,
             "action"_a.none())
        .def_prop_ro("rank", &Router::rank)
        .def_prop_ro("ranks", &Router::ranks)
        .def("prepare_access", &Router::prepare_access, "name"_a, "value"_a.none(), "mode"_a)
        .def("forget_hashes", &Router::forget_hashes, "is_settled"_a)
        .def_ro("holds", &Router::holds)
        .def_prop_ro("last_with_hashes", [](Router& self) { return self.journal.last_with_hashes; })
        .def_prop_ro("last_with_contents",
                     [](Router& self) { return self.journal.last_with_contents; })
        .def_prop_ro("blocks_own_calls", &Router::blocks_own_calls)
        .def("blocks_own_future", &Router::blocks_own_future)
        .def("drop_copies", &Router::drop_copies)
        .def("stop", &Router::stop)
        .def("close", &Router::close)
        .def("take_journal", [](Router& self) { return self.journal.take(); })
        .def("take_pairs", [](Router& self) { return self.journal.take_pairs(); })
        .def("end_stretch", &Router::end_stretch)
        .def("pass_stretch", &Router::pass_stretch)
        .def("set_meeting", [](Router& self, nb::object meet) { self.meet = std::move(meet); })
        .def_rw("is_pruning", &Router::is_pruning)
        .def_prop_ro("stretch", [](Router& self) { return self.journal.stretch; })
        .def_ro("skipped", &Router::skipped)
        .def_ro("pruned_calls", &Router::pruned_calls)
        .def_ro("unchecked_from", &Router::unchecked_from)
        .def_ro("wrote_local", &Router::wrote_local)
        .def_prop_ro("pair_shares", &Router::pair_shares)
        .def_prop_ro("serial", &Router::serial)
        .def_prop_ro("calls", &Router::calls)
        .def_prop_ro("stamp", [](Router& self) { return self.journal.stamp(); })
        .def_rw("local_thread", &Router::local_thread);
}
