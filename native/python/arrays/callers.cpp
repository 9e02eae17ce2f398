#include "python/arrays/callers.hpp"

#include <unordered_map>

#include "python/arrays/settle.hpp"

namespace starloom::arrays {
namespace {

// It is not in Python, since metaclasses count frames.
PyObject* build_class(PyObject* usual, PyObject* const* values, Py_ssize_t count,
                      PyObject* keywords) {
    const nb::object made = nb::steal(PyObject_Vectorcall(usual, values, count, keywords));
    if (!made || !PyType_Check(made.ptr())) return made.inc_ref().ptr();
    return from_python([&] {
        static Name method("__array__");
        if (_PyType_Lookup(reinterpret_cast<PyTypeObject*>(made.ptr()), method.get()))
            array_hook("adapt_class")(made);
        return made;
    });
}

}  // namespace

Audience audience() {
    static Name spec("__spec__");
    static auto& modules = *new std::unordered_map<PyObject*, Audience>;  // it keeps their globals
    static std::pair<PyObject*, Audience> latest{nullptr, Audience::Aware};
    PyObject* names = PyEval_GetGlobals();
    if (names == latest.first) return latest.second;
    auto known = modules.find(names);
    if (known == modules.end()) {
        if (!names || !PyDict_GetItem(names, spec.get())) return Audience::Aware;
        const nb::object found = array_hook("audience_of")(nb::handle(names));
        if (found.is_none()) {
            static nb::object& kept = *new nb::object;
            const nb::object earlier = std::exchange(kept, nb::borrow(names));
            return (latest = {names, Audience::Aware}).second;
        }
        known = modules.emplace(Py_NewRef(names), Audience(nb::cast<int>(found))).first;
    }
    return (latest = *known).second;
}

nb::object plain_for_library(nb::object result, std::span<PyObject* const> given) {
    if (Array* array = as_lazy(result))
        return std::ranges::count(given, result.ptr()) ? result
                                                       : expose(*array, "another library reads it");
    if (!PyTuple_CheckExact(result.ptr())) return result;
    nb::list items;
    for (nb::handle item : result) items.append(plain_for_library(nb::borrow(item), given));
    return nb::tuple(items);
}

void bind_callers(nb::module_& module) {
    module.def("watching_classes", [](nb::handle usual) {
        static PyMethodDef method{
            "__build_class__", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(build_class)),
            METH_FASTCALL | METH_KEYWORDS, nullptr};
        return checked(PyCFunction_New(&method, usual.ptr()));
    });
    module.def("replace_method", [](nb::type_object kind, nb::str name, nb::handle method) {
        auto* type = reinterpret_cast<PyTypeObject*>(kind.ptr());
        // Unlike a change to its dict, this also reaches the slot of an operator.
        const auto immutable = type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE;
        type->tp_flags ^= immutable;
        const int status = PyType_Type.tp_setattro(kind.ptr(), name.ptr(), method.ptr());
        type->tp_flags |= immutable;
        if (status < 0) throw nb::python_error();
    });
}

}  // namespace starloom::arrays
