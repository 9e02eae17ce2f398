// Defers Python's signal handlers while a function runs, so that Ctrl-C can't split it.
//
// Python code can't do this for itself, because a handler may run on entry to any Python function,
// an `__exit__` included. Nor can a signal mask, because another thread would take the signal, and
// the handler would still run on the main one. So the handlers are swapped for the duration.
//
// Handlers run only on the main thread, which is the only one to touch the state in this file.
#include <nanobind/nanobind.h>
#include <pthread.h>
#include <signal.h>
#include <structmember.h>

#include <bitset>
#include <chrono>
#include <optional>
#include <utility>

#include "termination.hpp"

namespace nb = nanobind;

namespace {

using Clock = std::chrono::steady_clock;

// After this long, a signal that is sent again gets through: the function may be stuck.
constexpr std::chrono::seconds kLongestDelay(5);

PyObject* get_handler;  // `signal.getsignal` and `signal.signal`, without their slow enums
PyObject* set_handler;
PyObject* signal_names;  // the dict of `_signal`, where `signal.signal` looks for `set_handler`
PyObject* set_handler_and_note;
thread_local std::optional<bool> is_main_thread;

struct State {
    int shields = 0;         // shielded calls in progress
    bool deferring = false;  // the innermost call is shielded, not interruptible
    std::bitset<NSIG> swapped;
    PyObject* due[NSIG] = {};  // the handlers of the signals that have been deferred
    Clock::time_point due_since[NSIG];
    PyObject* raised = nullptr;  // by a handler that ran while it was being swapped
    bool anything_due = false;
    bool lingers = false;  // all handlers are swapped, and the program has set none since
} state;

bool on_main_thread() {
    if (!is_main_thread) {
        // `signal.signal` raises ValueError on other threads, and else TypeError for this handler.
        Py_XDECREF(PyObject_CallFunction(set_handler, "iO", SIGINT, Py_None));
        is_main_thread = PyErr_ExceptionMatches(PyExc_TypeError);
        PyErr_Clear();
    }
    return *is_main_thread;
}

// The handler that replaces each of the program's during a shielded call.
PyObject* defer_signal(PyObject* handler, PyObject* args) {
    int number;
    PyObject* frame;
    if (!PyArg_ParseTuple(args, "iO", &number, &frame)) return nullptr;
    if (state.deferring && number > 0 && number < NSIG) {
        if (!state.due[number]) {
            state.due[number] = Py_NewRef(handler);
            state.due_since[number] = Clock::now();
            state.anything_due = true;
        }
        if (Clock::now() - state.due_since[number] < kLongestDelay) Py_RETURN_NONE;
        Py_CLEAR(state.due[number]);
    }
    return PyObject_Call(handler, args, nullptr);
}

PyMethodDef defer_signal_method = {"defer_signal", defer_signal, METH_VARARGS, nullptr};

bool is_deferring(nb::handle handler) {
    return PyCFunction_Check(handler.ptr()) &&
           PyCFunction_GET_FUNCTION(handler.ptr()) == defer_signal;
}

nb::object handler_of(int number) {
    nb::object handler = nb::steal(PyCFunction_GET_FUNCTION(get_handler)(
        PyCFunction_GET_SELF(get_handler), nb::int_(number).ptr()));
    if (!handler) PyErr_Clear();
    return handler ? handler : nb::none();
}

// `signal.signal` also replaces the C handler and its flags, which a library may have chosen. And
// it runs the handlers of signals that have just come, so it may raise what they raise.
void replace_handler(int number, nb::handle handler) {
    struct sigaction action;
    if (sigaction(number, nullptr, &action) != 0) return;
    for (int attempt = 0; attempt < NSIG; ++attempt) {
        if (nb::steal(PyObject_CallFunction(set_handler, "iO", number, handler.ptr()))) break;
        Py_XSETREF(state.raised, nb::python_error().value().inc_ref().ptr());
        state.anything_due = true;
    }
    sigaction(number, &action, nullptr);
}

void swap_handlers() {
    for (int number = 1; number < NSIG; ++number) {
        const nb::object handler = handler_of(number);
        if (!PyCallable_Check(handler.ptr())) continue;
        state.swapped.set(number);
        if (is_deferring(handler)) continue;
        if (nb::object ours = nb::steal(PyCFunction_New(&defer_signal_method, handler.ptr()))) {
            replace_handler(number, ours);
        } else {
            PyErr_Clear();
        }
    }
}

void replace_setter(PyObject* expected, PyObject* replacement) {
    if (PyDict_GetItemString(signal_names, "signal") != expected) return;
    if (PyDict_SetItemString(signal_names, "signal", replacement) < 0) PyErr_Clear();
}

PyObject* note_new_handler(PyObject*, PyObject* args) {
    PyObject* result = PyObject_Call(set_handler, args, nullptr);
    state.lingers = false;
    return result;
}

PyMethodDef note_new_handler_method = {"signal", note_new_handler, METH_VARARGS, nullptr};

// Even a look at every handler takes a microsecond, so we have the program's changes reported.
void swap_handlers_for_long() {
    if (state.lingers) return;
    replace_setter(set_handler, set_handler_and_note);
    state.lingers = PyDict_GetItemString(signal_names, "signal") == set_handler_and_note;
    swap_handlers();
}

void restore_handlers() {
    nb::error_scope saved;
    state.lingers = false;
    replace_setter(set_handler_and_note, set_handler);
    for (int number = 1; number < NSIG; ++number) {
        if (!state.swapped[number]) continue;
        const nb::object handler = handler_of(number);  // the program may have set another
        if (is_deferring(handler)) replace_handler(number, PyCFunction_GET_SELF(handler.ptr()));
    }
    state.swapped.reset();
}

int run_due_handlers(void*);

// Deferred handlers run at the next point where Python would run any. So a shielded function keeps
// its result or exception, and a Ctrl-C during a finalizer is not lost with the finalizer's errors.
void schedule_due_handlers() {
    if (state.anything_due && !state.deferring) Py_AddPendingCall(run_due_handlers, nullptr);
}

int run_due_handlers(void*) {
    if (state.deferring || !state.anything_due) return 0;
    if (nb::object error = nb::steal(std::exchange(state.raised, nullptr))) {
        PyErr_SetObject(error.type().ptr(), error.ptr());
        return schedule_due_handlers(), -1;
    }
    for (int number = 1; number < NSIG; ++number) {
        const nb::object handler = nb::steal(std::exchange(state.due[number], nullptr));
        if (!handler) continue;
        PyObject* frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
        if (!nb::steal(PyObject_CallFunction(handler.ptr(), "iO", number, frame ? frame : Py_None)))
            return schedule_due_handlers(), -1;
    }
    state.anything_due = false;
    return 0;
}

// The thread that forks is the child's main thread, and signals are not inherited.
void after_fork() {
    State inherited = std::exchange(state, {});
    state.swapped = inherited.swapped;
    if (is_main_thread.value_or(false)) {
        state.shields = inherited.shields;
        state.deferring = inherited.deferring;
    }
    is_main_thread.reset();
}

// What `shielded` and `interruptible` make of a function or method.
struct Guarded {
    PyObject_HEAD PyObject* function;
};

PyObject*& function_of(PyObject* self) { return reinterpret_cast<Guarded*>(self)->function; }

// Swapping takes six system calls for each handler, so a call that is made very often `kLingers`:
// it leaves our handlers in place, where they pass signals on, until the next other shielded call.
template <bool kLingers>
PyObject* call_shielded(PyObject* self, PyObject* args, PyObject* kwargs) {
    if (!on_main_thread()) return PyObject_Call(function_of(self), args, kwargs);
    const bool was_deferring = std::exchange(state.deferring, true);
    if (state.shields++ == 0) kLingers ? swap_handlers_for_long() : swap_handlers();
    PyObject* result = PyObject_Call(function_of(self), args, kwargs);
    if (state.shields == 1 && !kLingers) restore_handlers();
    --state.shields;
    state.deferring = was_deferring;
    schedule_due_handlers();
    return result;
}

PyObject* call_interruptible(PyObject* self, PyObject* args, PyObject* kwargs) {
    if (!on_main_thread()) return PyObject_Call(function_of(self), args, kwargs);
    const bool was_deferring = std::exchange(state.deferring, false);
    PyObject* result =
        run_due_handlers(nullptr) < 0 ? nullptr : PyObject_Call(function_of(self), args, kwargs);
    state.deferring = was_deferring;
    return result;
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    PyObject* function;
    if (!PyArg_ParseTuple(args, "O", &function)) return nullptr;
    PyObject* self = type->tp_alloc(type, 0);
    if (self) function_of(self) = Py_NewRef(function);
    return self;
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject*) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// Falls back on the function's attributes, so that the wrapper has its name and documentation.
PyObject* get_attribute(PyObject* self, PyObject* name) {
    PyObject* own = PyObject_GenericGetAttr(self, name);
    if (own && own != Py_None) return own;
    Py_XDECREF(own);
    PyErr_Clear();
    return PyObject_GetAttr(function_of(self), name);
}

int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(function_of(self));
    return 0;
}

void destroy(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_DECREF(function_of(self));
    type->tp_free(self);
    Py_DECREF(type);
}

nb::object guard_type(const char* name, ternaryfunc call) {
    static PyMemberDef members[] = {
        {"__wrapped__", T_OBJECT_EX, offsetof(Guarded, function), READONLY, nullptr}, {}};
    PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                           {Py_tp_call, reinterpret_cast<void*>(call)},
                           {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                           {Py_tp_getattro, reinterpret_cast<void*>(get_attribute)},
                           {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_members, members},
                           {}};
    PyType_Spec spec{name, sizeof(Guarded), 0,
                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, slots};
    PyObject* type = PyType_FromSpec(&spec);
    if (!type) throw nb::python_error();
    return nb::steal(type);
}

}  // namespace

NB_MODULE(_signals, module) {
    const nb::module_ signals = nb::module_::import_("_signal");
    get_handler = nb::object(signals.attr("getsignal")).release().ptr();
    set_handler = nb::object(signals.attr("signal")).release().ptr();
    if (!PyCFunction_Check(get_handler) || PyCFunction_GET_FLAGS(get_handler) != METH_O)
        throw nb::import_error("_signal.getsignal has been replaced");
    signal_names = Py_NewRef(PyModule_GetDict(signals.ptr()));
    set_handler_and_note = PyCFunction_New(&note_new_handler_method, nullptr);
    if (!set_handler_and_note) throw nb::python_error();
    pthread_atfork(nullptr, nullptr, after_fork);
    termination::bind(module);
    module.attr("shielded") = guard_type("starloom._signals.shielded", call_shielded<false>);
    module.attr("shielded_often") =
        guard_type("starloom._signals.shielded_often", call_shielded<true>);
    module.attr("interruptible") =
        guard_type("starloom._signals.interruptible", call_interruptible);
}
