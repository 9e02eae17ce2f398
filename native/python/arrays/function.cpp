#include "python/arrays/function.hpp"

#include <nanobind/stl/string_view.h>
#include <structmember.h>

#include "python/arrays/callers.hpp"
#include "python/arrays/ranks/job.hpp"
#include "python/arrays/sites.hpp"

namespace starloom::arrays {
namespace {

// Constant once it is made, but for its attributes.
struct Function {
    PyObject ob_base;
    vectorcallfunc vectorcall;
    PyObject* attributes;
    PyObject* original;
    PyObject* name;
    PyObject* tiled;     // may be null, like the shortcut
    PyObject* on_ranks;  // likewise; it comes first while arrays are split
    Shortcut shortcut;
    int64_t smallest;
    Manner manner;
};

PyTypeObject *function_type = nullptr, *method_type = nullptr;

Function& as_function(PyObject* object) { return *reinterpret_cast<Function*>(object); }

nb::object call(const Function& function, Arguments arguments, bool is_dispatched) {
    if (function.on_ranks && ranks::splits_here() && !expects_plain(function.manner)) {
        const OnBehalfOfCaller caller;
        nb::object result = checked(PyObject_Vectorcall(function.on_ranks, arguments.values,
                                                        arguments.count, arguments.keywords));
        if (!result.is(Py_NotImplemented)) return result;
    }
    if (function.shortcut) {
        if (nb::object result = function.shortcut(function.original, arguments)) return result;
    }
    if (function.tiled) {
        if (nb::object result = call_tiled(function.tiled, arguments, function.smallest))
            return result;
    }
    Manner manner = function.manner;
    manner.is_dispatched = is_dispatched;
    return call_numpy(function.original, arguments, manner, PyUnicode_AsUTF8(function.name));
}

PyObject* vectorcall(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
    const Arguments arguments{values, size_t(PyVectorcall_NARGS(count)), keywords};
    auto body = [&] { return call(as_function(self), arguments, false); };
    // A library has one of our functions only if it asked for it, but it calls methods unawares.
    return Py_IS_TYPE(self, method_type) ? for_caller({}, body) : from_python(body);
}

PyObject* bind_to(PyObject* self, PyObject* instance, PyObject*) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

void dealloc(PyObject* self) {
    const Function& function = as_function(self);
    PyTypeObject* type = Py_TYPE(self);
    for (PyObject* field :
         {function.attributes, function.original, function.name, function.tiled, function.on_ranks})
        Py_XDECREF(field);
    PyObject_Free(self);
    Py_DECREF(type);
}

PyTypeObject* make_type(const char* name, bool binds) {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Function, vectorcall), READONLY, nullptr},
        {"__dictoffset__", T_PYSSIZET, offsetof(Function, attributes), READONLY, nullptr},
        {"__wrapped__", T_OBJECT, offsetof(Function, original), READONLY, nullptr},
        {}};
    static PyGetSetDef properties[] = {
        {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
    PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(dealloc)},
                           {Py_tp_members, members},
                           {Py_tp_getset, properties},
                           {binds ? Py_tp_descr_get : 0, reinterpret_cast<void*>(bind_to)},
                           {0, nullptr}};
    const unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                           Py_TPFLAGS_DISALLOW_INSTANTIATION |
                           (binds ? Py_TPFLAGS_METHOD_DESCRIPTOR : 0);
    PyType_Spec spec{name, sizeof(Function), 0, flags, slots};
    return reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
}

nb::object make_function(nb::object original, nb::str name, bool is_method,
                         std::string_view shortcut, nb::object tiled, int64_t smallest,
                         unsigned only_reads, bool opens_lists, bool adopts, bool overrides,
                         bool gives_plain) {
    const Shortcut found = shortcut.empty() ? nullptr : shortcut_named(shortcut);
    Function* function = PyObject_New(Function, is_method ? method_type : function_type);
    if (!function) throw nb::python_error();
    function->vectorcall = vectorcall;
    function->attributes = function->on_ranks = nullptr;
    function->original = original.release().ptr();
    function->name = name.release().ptr();
    function->tiled = tiled.is_none() ? nullptr : tiled.release().ptr();
    function->shortcut = found;
    function->smallest = smallest;
    function->manner = {only_reads, opens_lists, adopts, overrides, gives_plain};
    return nb::steal(&function->ob_base);
}

}  // namespace

nb::object call_for_dispatcher(PyObject* function, Arguments arguments) {
    if (Py_IS_TYPE(function, function_type)) return call(as_function(function), arguments, true);
    const nb::str name(nb::getattr(function, "__name__", nb::str("a function")));
    return call_numpy(function, arguments, {.is_dispatched = true}, name.c_str());
}

void bind_functions(nb::module_& module) {
    using namespace nb::literals;
    function_type = make_type("starloom.arrays.Function", false);
    method_type = make_type("starloom.arrays.Method", true);
    module.attr("Function") = nb::handle(reinterpret_cast<PyObject*>(function_type));
    module.attr("Method") = nb::handle(reinterpret_cast<PyObject*>(method_type));
    module.def("make_function", make_function, "original"_a, "name"_a, "is_method"_a = false,
               "shortcut"_a = "", "tiled"_a = nb::none(), "smallest"_a = 0, "only_reads"_a = 0,
               "opens_lists"_a = true, "adopts"_a = false, "overrides"_a = false,
               "gives_plain"_a = false, locked);
    module.def(
        "set_form_on_ranks",
        [](nb::handle function, nb::object form) {
            if (!Py_IS_TYPE(function.ptr(), function_type) &&
                !Py_IS_TYPE(function.ptr(), method_type))
                throw nb::type_error("expected one of starloom.numpy's functions");
            Py_XSETREF(as_function(function.ptr()).on_ranks, form.release().ptr());
        },
        locked);
}

}  // namespace starloom::arrays
