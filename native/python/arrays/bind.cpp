// The type of sl.Array, and the functions that starloom.arrays builds on. arrays.pyi describes
// them.
#include "python/arrays/bind.hpp"

#include <nanobind/stl/vector.h>
#include <structmember.h>

#include "array/bins.hpp"
#include "python/arrays/callers.hpp"
#include "python/arrays/device.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/function.hpp"
#include "python/arrays/indexing.hpp"
#include "python/arrays/operators.hpp"
#include "python/arrays/ranks/bind.hpp"
#include "python/arrays/ranks/job.hpp"
#include "python/arrays/reductions.hpp"
#include "python/arrays/selections.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/task_group.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays {
namespace {

using namespace nb::literals;

template <class Body>
int status_from_python(Body&& body) {
    PyObject* none = from_python([&] { return body(), nb::none(); });
    Py_XDECREF(none);
    return none ? 0 : -1;
}

PyObject* subscript(PyObject* self, PyObject* key) {
    return for_caller({}, [&] { return get_item(lazy(self), key); });
}

int assign_subscript(PyObject* self, PyObject* key, PyObject* value) {
    return status_from_python([&] { set_item(lazy(self), key, value); });
}

Py_ssize_t length(PyObject* self) {
    if (lazy(self).ndim) return lazy(self).shape[0];
    PyErr_SetString(PyExc_TypeError, "len() of unsized object");
    return -1;
}

// A loop ends with this error, which must not cost the array's computation.
PyObject* item(PyObject* self, Py_ssize_t index) {
    if (lazy(self).ndim && index >= lazy(self).shape[0]) {
        return PyErr_Format(PyExc_IndexError, "index %zd is out of bounds for axis 0 with size %zd",
                            index, lazy(self).shape[0]);
    }
    return for_caller({}, [&] {
        Array& array = lazy(self);
        return array.ndim && index >= 0 ? get_row(array, index)
                                        : get_item(array, nb::int_(index).ptr());
    });
}

int assign_item(PyObject* self, Py_ssize_t index, PyObject* value) {
    return status_from_python([&] { set_item(lazy(self), nb::int_(index).ptr(), value); });
}

PyObject* iterate(PyObject* self) {
    if (lazy(self).ndim) return PySeqIter_New(self);
    PyErr_SetString(PyExc_TypeError, "iteration over a 0-d array");
    return nullptr;
}

// The buffer belongs to a plain view, which keeps the memory exposed until it is released.
int get_buffer(PyObject* self, Py_buffer* buffer, int flags) {
    return status_from_python([&] {
        const nb::object view = expose(lazy(self), "another library reads it");
        if (PyObject_GetBuffer(view.ptr(), buffer, flags) < 0) throw nb::python_error();
    });
}

nb::object tuple_of(const intptr_t* values, int count) {
    return checked(PyArray_IntTupleFromIntp(count, values));
}

template <auto kGet, bool kGivesArray = false>
PyGetSetDef property(const char* name, setter set = nullptr) {
    auto get = [](PyObject* self, void*) {
        auto body = [&] { return nb::object(kGet(lazy(self))); };
        return kGivesArray ? for_caller({}, body) : from_python(body);
    };
    return {name, get, set, nullptr, const_cast<char*>(name)};
}

int set_layout(PyObject* self, PyObject* value, void* name) {
    return status_from_python([&] {
        if (!value) throw std::runtime_error("an array's attributes can't be deleted");
        array_hook("set_layout")(nb::handle(self), static_cast<char*>(name), nb::handle(value));
    });
}

PyTypeObject* make_type() {
    static PyMemberDef members[] = {
        {"__weaklistoffset__", T_PYSSIZET, offsetof(Array, weak_references), READONLY, nullptr},
        {}};
    static PyGetSetDef properties[] = {
        property<[](Array& a) { return tuple_of(a.shape, a.ndim); }>("shape", set_layout),
        property<[](Array& a) { return tuple_of(a.strides(), a.ndim); }>("strides", set_layout),
        property<[](Array& a) { return nb::borrow(reinterpret_cast<PyObject*>(a.dtype())); }>(
            "dtype", set_layout),
        property<[](Array& a) { return nb::int_(a.ndim); }>("ndim"),
        property<[](Array& a) { return nb::int_(a.count); }>("size"),
        property<[](Array& a) { return nb::int_(a.item_size); }>("itemsize"),
        property<[](Array& a) { return nb::int_(a.count * a.item_size); }>("nbytes"),
        property<[](Array& a) { return nb::borrow(or_none(a.base)); }, true>("base"),
        property<transposed, true>("T"),
        property<[](Array&) {
            return nb::borrow(reinterpret_cast<PyObject*>(
                audience() == Audience::Aware ? array_type : &PyArray_Type));
        }>("__class__"),
        {}};
    static PyMethodDef methods[] = {
        {"__array_ufunc__", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(array_ufunc)),
         METH_FASTCALL | METH_KEYWORDS, nullptr},
        {"__array_function__",
         reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(array_function)), METH_FASTCALL,
         nullptr},
        {}};
    std::vector<PyType_Slot> slots = {
        {Py_tp_doc, const_cast<char*>("An array that behaves as NumPy's does. starloom.numpy makes "
                                      "them, and runs their operations on all cores.")},
        {Py_tp_dealloc, reinterpret_cast<void*>(dealloc_array)},
        {Py_tp_members, members},
        {Py_tp_getset, properties},
        {Py_tp_methods, methods},
        {Py_tp_iter, reinterpret_cast<void*>(iterate)},
        {Py_mp_subscript, reinterpret_cast<void*>(subscript)},
        {Py_mp_ass_subscript, reinterpret_cast<void*>(assign_subscript)},
        {Py_mp_length, reinterpret_cast<void*>(length)},
        {Py_sq_length, reinterpret_cast<void*>(length)},
        {Py_sq_item, reinterpret_cast<void*>(item)},
        {Py_sq_ass_item, reinterpret_cast<void*>(assign_item)},
        {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}};
    add_operators(slots);
    slots.push_back({0, nullptr});
    PyType_Spec spec{"starloom.Array", sizeof(Array), 0,
                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
    return reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
}

Array& require(nb::handle object) {
    if (!as_lazy(object)) throw nb::type_error("expected an sl.Array");
    return lazy(object);
}

bool may_become_writeable(const Array& array) {
    if (array.base) return lazy(array.base).is_writeable;
    const array::Memory* memory = array.storage->buffer.memory;
    PyArrayObject* owner =
        memory && memory->owner ? static_cast<PyArrayObject*>(memory->owner) : nullptr;
    return !owner || PyArray_ISWRITEABLE(owner) || PyArray_CHKFLAGS(owner, NPY_ARRAY_OWNDATA);
}

bool has_other_views(nb::handle array) {
    Storage& storage = *require(array).storage;
    return storage.buffer.handles > 1 || storage.is_exposed();
}

nb::object or_not_implemented(nb::object result) {
    return result ? result : nb::borrow(Py_NotImplemented);
}

void bind_state(nb::module_& module) {
    auto def = [&](const char* name, auto function, auto... extra) {
        module.def(name, function, extra..., locked);
    };
    def("install", [](nb::object hooks) {
        python_side = hooks.release().ptr();
        find_operators();
    });
    def("set_limits", [](int64_t smallest_recorded, int64_t block, int64_t tile, size_t window,
                         int vector_bytes, double shared_ns) {
        settle_everything();
        const array::Limits old = std::exchange(
            array::limits, {smallest_recorded, block, tile, window, vector_bytes, shared_ns});
        return nb::make_tuple(old.smallest_recorded, old.block, old.tile, old.window,
                              old.vector_bytes, old.shared_ns);
    });
    def("tile_size", [] { return array::limits.tile; });
    def("settle", [](nb::handle array) {
        settle_here(require(array), false, "sl.wait");
        lazy(array).storage->buffer.note_read();
    });
    def("settle_everything", settle_everything);
    def("wait_for_started", [] { wait_through(log.last_launch()), report_warnings(); });
    def("is_pending", [](nb::handle array) { return ranks::counts_as_pending(require(array)); });
    def("is_stored", [](nb::handle array) {
        return ranks::splits_here() ? !ranks::is_split(require(array))
                                    : require(array).storage->buffer.memory != nullptr;
    });
    def("has_other_views", has_other_views);
    def("is_shared",
        [](nb::handle array) { return has_other_views(array) || ranks::splits_here(); });
    def("expose", [](nb::handle array, bool pins) {
        nb::object view = expose(require(array), "another library reads it");
        lazy(array).storage->is_pinned |= pins;
        return view;
    });
    def("adopt", [](nb::handle plain) {
        nb::object array =
            as_array(plain) && !is_inside_task() ? adopt(as_array(plain)) : nb::object();
        return array ? array : nb::borrow(plain);
    });
    def("rebind",
        [](nb::handle array, nb::handle other) { rebind(require(array), require(other)); });
    def("flags", [](nb::handle object) {
        const Array& array = require(object);
        return nb::make_tuple(array.is_contiguous(), array.is_contiguous(false),
                              array.is_writeable || array.warns_of_writes);
    });
    def("warning_of_writes", [](nb::object view) {
        require(view).warns_of_writes |= std::exchange(require(view).is_writeable, false);
        return view;
    });
    def("set_writeable", [](nb::handle array, bool is_writeable) {
        if (is_writeable && !may_become_writeable(require(array)))
            throw nb::value_error("cannot set WRITEABLE flag to True of this array");
        require(array).is_writeable = is_writeable;
        require(array).warns_of_writes = false;
    });
    def("as_owner", [](nb::object array) {
        if (as_lazy(array)) Py_CLEAR(lazy(array).base);
        return array;
    });
    def("stop_keeping_memory", stop_keeping_memory);
    def("start_workers", start_default_workers);
}

std::span<double> doubles_of(nb::handle object) {
    PyArrayObject* plain = as_array(object);
    if (!plain || PyArray_TYPE(plain) != NPY_DOUBLE || !PyArray_ISCARRAY_RO(plain))
        throw nb::type_error("expected a contiguous array of float64");
    return {static_cast<double*>(PyArray_DATA(plain)), size_t(PyArray_SIZE(plain))};
}

void fill_bins(nb::handle values, nb::handle weights, nb::handle edges, size_t block,
               nb::handle totals) {
    const auto all = doubles_of(values), bounds = doubles_of(edges), rows = doubles_of(totals);
    const auto each = weights.is_none() ? all : doubles_of(weights);
    const size_t bins = bounds.size() - 1, blocks = array::divide_up(all.size(), block);
    if (bounds.size() < 2 || each.size() != all.size() || rows.size() != blocks * bins)
        throw nb::value_error("the sizes do not fit");
    const bool has_weights = !weights.is_none();
    const nb::gil_scoped_release released;
    std::ranges::fill(rows, 0);
    for (size_t at = 0; at < all.size(); at += block) {
        array::add_to_bins(all.subspan(at, std::min(block, all.size() - at)),
                           has_weights ? &each[at] : nullptr, bounds, &rows[at / block * bins]);
    }
}

void bind_operations(nb::module_& module) {
    auto def = [&](const char* name, auto function, auto... extra) {
        module.def(name, function, extra..., locked);
    };
    def("strided_view", [](nb::handle object, std::vector<intptr_t> shape,
                           std::vector<intptr_t> strides) {
        Array& array = require(object);
        if (shape.size() != strides.size() || shape.size() > NPY_MAXDIMS)
            return or_not_implemented({});
        nb::object view =
            make_view(array, shape.size(), shape.data(), strides.data(), array.offset);
        const Layout layout = lazy(view).layout();
        const bool fits = layout.start >= 0 && layout.end() <= int64_t(array.storage->buffer.bytes);
        return or_not_implemented(fits ? view : nb::object());
    });
    def("reshaped_view", [](nb::handle array, nb::handle shape) {
        PyObject* value = shape.ptr();
        return or_not_implemented(reshaped_view(require(array), {&value, 1}));
    });
    module.def("fill_bins", fill_bins, "values"_a, "weights"_a.none(), "edges"_a, "block"_a,
               "totals"_a);
    def("roll", [](nb::handle array, std::vector<int64_t> shifts) {
        if (int(shifts.size()) != require(array).ndim) throw nb::value_error("one shift per axis");
        return or_not_implemented(roll(lazy(array), shifts));
    });
    def("take", [](nb::handle source, nb::handle indices) {
        if (require(source).ndim != 1 || require(indices).type != NPY_INT64)
            throw nb::value_error("expected a vector and int64 indices");
        return or_not_implemented(take(lazy(source), lazy(indices)));
    });
    def(
        "reduce",
        [](nb::handle ufunc, nb::handle array, nb::handle axis, bool keepdims,
           nb::handle identity) {
            return or_not_implemented(
                reduce(Ufunc::of(ufunc.ptr()), require(array), axis.ptr(), keepdims, identity));
        },
        "ufunc"_a, "array"_a, "axis"_a.none(), "keepdims"_a, "identity"_a);
}

}  // namespace

PyTypeObject* type() { return array_type; }

nb::object view_for_task(nb::handle array, nb::handle session) {
    return lend(lazy(array), session);
}

void start_recorded() {
    if (!log.operations().empty() && !is_inside_task())
        flush({.demands = {}, .keeps_recipes = false});
}

void bind(nb::module_& core) {
    nb::module_ module = core.def_submodule("arrays");
    import_ufuncs();
    bind_storage();
    array_type = make_type();
    module.attr("Array") = nb::handle(reinterpret_cast<PyObject*>(array_type));
    bind_functions(module);
    bind_callers(module);
    bind_sites(module);
    bind_state(module);
    bind_operations(module);
    bind_task_groups(module);
    ranks::bind(module);
    device::bind(module);
}

}  // namespace starloom::arrays
