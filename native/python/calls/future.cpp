#include "python/calls/future.hpp"

#include <nanobind/stl/optional.h>
#include <structmember.h>

#include "python/calls/job.hpp"
#include "python/references.hpp"
#include "python/session/hold.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

using State = Future::State;

constexpr PyObject* Future::* kReferences[] = {&Future::value, &Future::cause, &Future::callbacks,
                                               &Future::snapshots, &Future::classes};

Future& self_of(PyObject* object) { return *reinterpret_cast<Future*>(object); }

// Most futures can't be part of a cycle, and leaving those out keeps garbage collections short.
void track(Future& future) {
    if (!PyObject_GC_IsTracked(&future.ob_base)) PyObject_GC_Track(&future.ob_base);
}

void call_back(nb::handle callback, Future& future) {
    Unlocked parallel;
    PyObject* result =
        stop_here_at_shutdown([&] { return PyObject_CallOneArg(callback.ptr(), &future.ob_base); });
    if (!result) PyErr_WriteUnraisable(callback.ptr());
    Py_XDECREF(result);
}

std::optional<double> parse_timeout(PyObject* args, PyObject* kwargs) {
    static const char* names[] = {"timeout", nullptr};
    if (!PyTuple_GET_SIZE(args) && !kwargs) return {};
    PyObject* timeout = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|O", const_cast<char**>(names), &timeout)) {
        throw nb::python_error();
    }
    if (timeout == Py_None) return {};
    return PyFloat_AS_DOUBLE(checked(PyNumber_Float(timeout)).ptr());
}

Future& inquired(PyObject* object) {
    Future& future = self_of(object);
    if (future.session && future.session->cluster().on_inquiry)
        nb::object(future.session->cluster().on_inquiry)();
    return future;
}

void wait_for_program(Future& future, std::optional<double> timeout_s) {
    future.wait(timeout_s);
    if (!future.session) return;
    future.session->recording().record_request([&](Recorder& recorder, Engine& engine) {
        const uint64_t distance = engine.next_sequence() - future.sequence;
        if (distance >> 32 == 0) recorder.requested(Recorder::Request::Outcome, distance);
    });
}

// Waits, and returns the exception or None.
nb::object outcome(Future& future, std::optional<double> timeout_s) {
    Session* session = future.session;
    if (session && session->cluster().before_outcome && !session->activation().runs_this_thread()) {
        nb::object(session->cluster().before_outcome)(
            future.object(), timeout_s ? nb::object(nb::float_(*timeout_s)) : nb::none());
    }
    wait_for_program(future, timeout_s);
    if (future.state == State::Cancelled) raise(hook("cancelled")(nb::handle(future.cause)));
    if (future.state == State::Succeeded) return nb::none();
    if (!PyExceptionInstance_Check(future.value)) raise(nb::handle(future.value)(future.object()));
    if (session) session->failures().mark_seen(future.cause);
    return nb::borrow(future.value);
}

PyObject* result(PyObject* self, PyObject* args, PyObject* kwargs) {
    return from_python([&] {
        Future& future = inquired(self);
        std::optional<double> timeout_s = parse_timeout(args, kwargs);
        nb::object exception = outcome(future, timeout_s);
        if (!exception.is_none()) raise(exception);
        future.settle_value(timeout_s);
        if (future.written_on_device && !in_task())
            future.session->runner().launcher().show_writes(future);
        return nb::borrow(future.value);
    });
}

PyObject* exception(PyObject* self, PyObject* args, PyObject* kwargs) {
    return from_python([&] { return outcome(inquired(self), parse_timeout(args, kwargs)); });
}

PyObject* done(PyObject* self, PyObject*) {
    return from_python([&] {
        Future& future = inquired(self);
        // Virtual time stands still until the program waits, so it could poll for ever.
        if (!future.done() && future.session->simulation()) wait_for_program(future, {});
        return nb::bool_(future.done());
    });
}

PyObject* cancelled(PyObject* self, PyObject*) {
    Locked lock;
    return PyBool_FromLong(self_of(self).state == State::Cancelled);
}

PyObject* cancel(PyObject* self, PyObject*) {
    return from_python([&] {
        Future& future = self_of(self);
        if (!future.done() && !future.must_run) future.session->cancel(future);
        return nb::bool_(future.state == State::Cancelled);
    });
}

PyObject* add_done_callback(PyObject* self, PyObject* callback) {
    return from_python([&] {
        Future& future = inquired(self);
        if (!PyCallable_Check(callback)) {
            PyErr_Format(PyExc_TypeError, "a done callback must be callable, not %R", callback);
            throw nb::python_error();
        }
        nb::list spare;  // made first: allocating can let another thread finish the task
        if (future.done()) {
            call_back(callback, future);
            return nb::none();
        }
        future.session->core().usable_executor();  // raises in a forked child
        future.session->retirement().expect_callbacks(*future.job);
        if (!future.callbacks) future.callbacks = spare.release().ptr();
        track(future);
        if (PyList_Append(future.callbacks, callback) < 0) throw nb::python_error();
        return nb::none();
    });
}

PyObject* await(PyObject* self) {
    return from_python([&] { return hook("await_future")(nb::handle(self)); });
}

PyObject* repr(PyObject* self) {
    return from_python([&] {
        static const char* names[] = {"pending", "done", "failed", "skipped", "cancelled"};
        self_of(self).done();
        const char* state = names[static_cast<int>(self_of(self).state)];
        return checked(PyUnicode_FromFormat("<starloom.Future %s at %p>", state, self));
    });
}

// `if converged(x):` would otherwise always be true.
int refuse_truth_value(PyObject*) {
    PyErr_SetString(PyExc_TypeError, "a Future has no truth value; test its result() instead");
    return -1;
}

// And `if residual(x) == 0:` always false.
PyObject* compare(PyObject*, PyObject* other, int operation) {
    if (!as_array(other) && !PyNumber_Check(other)) Py_RETURN_NOTIMPLEMENTED;
    if (operation != Py_EQ && operation != Py_NE) Py_RETURN_NOTIMPLEMENTED;
    PyErr_SetString(PyExc_TypeError,
                    "a Future can't be compared with a value; compare its result() instead");
    return nullptr;
}

PyObject* to_array(PyObject* self, PyObject* args, PyObject* kwargs) {
    return from_python([&] {
        return checked(PyObject_Call(
            checked(PyMethod_New(hook("future_as_array").ptr(), self)).ptr(), args, kwargs));
    });
}

int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    for (auto field : kReferences) Py_VISIT(self_of(self).*field);
    return 0;
}

int clear(PyObject* self) {
    Py_XSETREF(self_of(self).value, Py_NewRef(Py_None));
    if (self_of(self).cause) Py_SETREF(self_of(self).cause, Py_NewRef(Py_None));
    Py_CLEAR(self_of(self).callbacks);
    Py_CLEAR(self_of(self).snapshots);
    Py_CLEAR(self_of(self).classes);
    return 0;
}

void dealloc(PyObject* self) {
    Future& future = self_of(self);
    PyObject_GC_UnTrack(self);
    if (future.weak_references) PyObject_ClearWeakRefs(self);
#pragma GCC unroll 8
    for (auto field : kReferences) Py_XDECREF(future.*field);
    delete future.written_on_device;
    if (future.session) future.session->object().dec_ref();
    PyObject_GC_Del(self);
    Py_DECREF(future_type);
}

Future& require(nb::handle object) {
    if (!as_future(object)) throw nb::type_error("expected a Future");
    return *as_future(object);
}

void wait_for(nb::handle future, std::optional<double> timeout_s) {
    require(future).wait(timeout_s);
}

nb::object outcome_of(nb::handle future) {
    PyObject* value = require(future).value;
    return nb::borrow(value ? value : Py_None);
}

template <class Function>
PyCFunction method(Function* function) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

}  // namespace

nb::object new_future() {
    Future* future = PyObject_GC_New(Future, future_type);
    if (!future) throw nb::python_error();
    PyObject header = future->ob_base;
    *future = {};
    future->ob_base = header;
    disown(future->object());
    return nb::steal(future->object());
}

bool Future::done() {
    if (state == State::Pending && job->finished.load(std::memory_order_acquire)) {
        job->publish_result();
    }
    return state != State::Pending;
}

void Future::set(State outcome, nb::object result, nb::object why) {
    if (state != State::Pending) return;
    if (why || classes || PyObject_IS_GC(result.ptr())) track(*this);
    value = result.release().ptr();
    cause = why.release().ptr();
    state = outcome;
}

void Future::wait(std::optional<double> timeout_s) {
    if (!timeout_s && !done()) {
        Executor& executor = session->core().usable_executor();
        session->help(
            [&] { return done() ? nullptr : executor.take_for_caller(job, sequence + 1); });
    }
    // A wait may end with the job marked cancelled, just before the canceller says so here.
    while (!done()) {
        Wait finish(session->core().usable_executor(), Wait::For::Finish, job);
        session->waiter().block(finish, timeout_s);
    }
}

void Future::settle_value(std::optional<double> timeout_s) {
    if (!session) return;
    session->expose(*this);
    if (given_for_writing && !in_task()) wait_for_writers(*session, value, timeout_s);
}

void Future::run_callbacks() {
    nb::object list = nb::steal(std::exchange(callbacks, nullptr));
    if (!list) return;
    for (nb::handle callback : list) call_back(callback, *this);
}

void bind_future(nb::module_& module) {
    static PyMethodDef methods[] = {
        {"result", method(result), METH_VARARGS | METH_KEYWORDS,
         "result($self, /, timeout=None)\n--\n\n"
         "Wait for the task, and return its result or raise its exception."},
        {"exception", method(exception), METH_VARARGS | METH_KEYWORDS,
         "exception($self, /, timeout=None)\n--\n\n"
         "Wait for the task, and return its exception or None."},
        {"done", done, METH_NOARGS, "Whether the task has ended or been cancelled."},
        {"cancelled", cancelled, METH_NOARGS, "Whether the task was cancelled."},
        {"cancel", cancel, METH_NOARGS,
         "Cancel the task unless it has started, and return whether it is cancelled."},
        {"add_done_callback", add_done_callback, METH_O,
         "Call a function with this future once it is done."},
        {"__array__", method(to_array), METH_VARARGS | METH_KEYWORDS, nullptr},
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, nullptr},
        {}};
    static PyMemberDef members[] = {
        {"__weaklistoffset__", T_PYSSIZET, offsetof(Future, weak_references), READONLY, nullptr},
        {}};
    PyType_Slot slots[] = {{Py_tp_doc, const_cast<char*>("The outcome of one call to a task.")},
                           {Py_tp_methods, methods},
                           {Py_tp_members, members},
                           {Py_am_await, reinterpret_cast<void*>(await)},
                           {Py_nb_bool, reinterpret_cast<void*>(refuse_truth_value)},
                           {Py_tp_richcompare, reinterpret_cast<void*>(compare)},
                           {Py_tp_hash, reinterpret_cast<void*>(PyBaseObject_Type.tp_hash)},
                           {Py_tp_repr, reinterpret_cast<void*>(repr)},
                           {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                           {Py_tp_clear, reinterpret_cast<void*>(clear)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(dealloc)},
                           {}};
    PyType_Spec spec{"starloom.Future", sizeof(Future), 0,
                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE |
                         Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     slots};
    nb::object type = checked(PyType_FromSpec(&spec));
    module.attr("Future") = type;
    future_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());

    module.def("wait_for", wait_for, nb::arg("future"), nb::arg("timeout") = nb::none(), locked);
    module.def("outcome_of", outcome_of, locked);
    module.def("origin_of", [](nb::handle future) { return require(future).origin; }, locked);
}

}  // namespace starloom
