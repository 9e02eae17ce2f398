#include "python/arguments/holders.hpp"

namespace starloom {
namespace {

PyObject*& slot_at(nb::handle object, Py_ssize_t offset) {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset);
}

// Leaves room before the keys and values.
nb::object dict_parts(nb::handle given, Py_ssize_t room) {
    for (;;) {
#ifdef Py_GIL_DISABLED
        const nb::object dict = checked(PyDict_Copy(given.ptr()));  // no other thread changes this
#else
        const nb::handle dict = given;
#endif
        const Py_ssize_t size = PyDict_GET_SIZE(dict.ptr());
        nb::object parts = checked(PyTuple_New(room + 2 * size));
        if (size != PyDict_GET_SIZE(dict.ptr())) continue;  // a collection let another thread in
        PyObject *key, *value;
        for (Py_ssize_t at = 0, i = room; PyDict_Next(dict.ptr(), &at, &key, &value); i += 2) {
            PyTuple_SET_ITEM(parts.ptr(), i, Py_NewRef(key));
            PyTuple_SET_ITEM(parts.ptr(), i + 1, Py_NewRef(value));
        }
        return parts;
    }
}

bool dict_has_parts(nb::handle dict, nb::handle parts, Py_ssize_t first) {
    if (first + 2 * PyDict_GET_SIZE(dict.ptr()) != PyTuple_GET_SIZE(parts.ptr())) return false;
    PyObject *key, *value, **part = PySequence_Fast_ITEMS(parts.ptr()) + first;
    PyObject** const end = part + 2 * PyDict_GET_SIZE(dict.ptr());
    for (Py_ssize_t at = 0; part != end && PyDict_Next(dict.ptr(), &at, &key, &value); part += 2) {
        if (key != part[0] || value != part[1]) return false;
    }
    return part == end;
}

void assign_dict(nb::handle dict, nb::handle parts, Py_ssize_t first) {
    PyDict_Clear(dict.ptr());
    for (Py_ssize_t i = first; i < PyTuple_GET_SIZE(parts.ptr()); i += 2) {
        if (PyDict_SetItem(dict.ptr(), PyTuple_GET_ITEM(parts.ptr(), i),
                           PyTuple_GET_ITEM(parts.ptr(), i + 1)) < 0)
            throw nb::python_error();
    }
}

nb::object dict_of(nb::handle object) {
    return checked(PyObject_GenericGetDict(object.ptr(), nullptr));
}

void assign_variable(nb::handle container, nb::handle name, PyObject* value) {
    int status = 0;
    if (PyCell_Check(container.ptr())) {
        status = PyCell_Set(container.ptr(), value);
    } else if (PyType_Check(container.ptr())) {
        status = PyType_Type.tp_setattro(container.ptr(), name.ptr(), value);
    } else if (value) {
        status = PyDict_SetItem(container.ptr(), name.ptr(), value);
    } else if (read_variable(container.ptr(), name.ptr())) {
        status = PyDict_DelItem(container.ptr(), name.ptr());
    }
    if (status < 0) throw nb::python_error();
}

bool same_part(PyObject* a, PyObject* b) {
    if (a == b) return true;
    if (Py_TYPE(a) != Py_TYPE(b)) return false;
    if (as_array(a)) return PyArray_CheckExact(a) && same_view(as_array(a), as_array(b));
    if (PyTuple_CheckExact(a)) return same_parts(a, b);
    if (!is_scalar(a) && as_rule(rule_of_type(Py_TYPE(a))).kind != Kind::Constant) return false;
    const int equal = PyObject_RichCompareBool(a, b, Py_EQ);
    if (equal < 0) PyErr_Clear();
    return equal > 0;
}

}  // namespace

PyObject* read_variable(PyObject* container, PyObject* name) {
    if (PyCell_Check(container)) return PyCell_GET(container);
    if (PyType_Check(container))
        return _PyType_Lookup(reinterpret_cast<PyTypeObject*>(container), name);
    return PyDict_GetItemWithError(container, name);
}

nb::object read_parts(const Node& node, nb::handle holder) {
    switch (node.kind) {
        case Kind::Tuple:
            return nb::borrow(holder);
        case Kind::List:
            return checked(PyList_AsTuple(holder.ptr()));
        case Kind::Dict:
            return dict_parts(holder, 0);
        case Kind::Variable: {
            const nb::object value = nb::borrow(read_variable(holder.ptr(), node.extra));
            return checked(value ? PyTuple_Pack(1, value.ptr()) : PyTuple_New(0));
        }
        case Kind::Instance: {
            const Rule& rule = *node.rule();
            const Py_ssize_t slots = rule.slots.size();
            nb::object parts =
                rule.has_dict ? dict_parts(dict_of(holder), slots) : checked(PyTuple_New(slots));
            for (Py_ssize_t i = 0; i < slots; ++i) {
                PyObject* value = slot_at(holder, rule.slots[i]);
                PyTuple_SET_ITEM(parts.ptr(), i, Py_NewRef(value ? value : unset));
            }
            return parts;
        }
        default:
            return checked(PySequence_Tuple(node.rule()->parts(holder).ptr()));
    }
}

bool is_assignable(const Node& node) {
    return node.kind == Kind::Custom ? node.rule()->assign.is_valid()
                                     : is_holder(node.kind) && node.kind != Kind::Tuple;
}

nb::object make_blank(const Node& node) {
    if (node.kind == Kind::List) return nb::list();
    if (node.kind == Kind::Dict) return nb::dict();
    if (node.rule()->blank) return node.rule()->blank(nb::handle(node.object));
    return checked(PyBaseObject_Type.tp_new(Py_TYPE(node.object), nb::tuple().ptr(), nullptr));
}

void assign_parts(const Node& node, nb::handle holder, nb::handle parts) {
    switch (node.kind) {
        case Kind::List:
            if (PyList_SetSlice(holder.ptr(), 0, PY_SSIZE_T_MAX, parts.ptr()) < 0)
                throw nb::python_error();
            return;
        case Kind::Dict:
            return assign_dict(holder, parts, 0);
        case Kind::Variable:
            return assign_variable(
                holder, node.extra,
                PyTuple_GET_SIZE(parts.ptr()) ? PyTuple_GET_ITEM(parts.ptr(), 0) : nullptr);
        case Kind::Instance: {
            const Rule& rule = *node.rule();
            for (size_t i = 0; i < rule.slots.size(); ++i) {
                PyObject* value = PyTuple_GET_ITEM(parts.ptr(), i);
                Py_XSETREF(slot_at(holder, rule.slots[i]),
                           value == unset ? nullptr : Py_NewRef(value));
            }
            if (rule.has_dict) assign_dict(dict_of(holder), parts, rule.slots.size());
            return;
        }
        default:
            node.rule()->assign(holder, parts);
    }
}

nb::object rebuild(const Node& node, nb::handle parts) {
    if (node.kind == Kind::Tuple) return nb::borrow(parts);
    return node.rule()->rebuild(nb::handle(node.object), parts);
}

bool surely_has_parts(const Node& node, nb::handle holder, nb::handle parts) {
    // Without the GIL, the program might be changing its own holder.
    if (holder.ptr() == node.object && !holds_gil()) return false;
    if (node.kind == Kind::Dict) return dict_has_parts(holder, parts, 0);
    if (node.kind == Kind::Instance) {
        const Rule& rule = *node.rule();
        PyObject** part = PySequence_Fast_ITEMS(parts.ptr());
        for (Py_ssize_t offset : rule.slots) {
            if (slot_at(holder, offset) != *part++) return false;
        }
        return !rule.has_dict || dict_has_parts(dict_of(holder), parts, rule.slots.size());
    }
    if (node.kind != Kind::List) return false;
    const Py_ssize_t size = PyTuple_GET_SIZE(parts.ptr());
    PyObject** items = PySequence_Fast_ITEMS(holder.ptr());
    return PyList_GET_SIZE(holder.ptr()) == size &&
           std::equal(items, items + size, PySequence_Fast_ITEMS(parts.ptr()));
}

bool same_parts(nb::handle first, nb::handle second) {
    const Py_ssize_t size = PyTuple_GET_SIZE(first.ptr());
    if (size != PyTuple_GET_SIZE(second.ptr())) return false;
    PyObject **a = PySequence_Fast_ITEMS(first.ptr()), **b = PySequence_Fast_ITEMS(second.ptr());
    if (std::equal(a, a + size, b)) return true;
    if (Py_EnterRecursiveCall(" while comparing a task's arguments")) throw nb::python_error();
    const bool same = std::equal(a, a + size, b, same_part);
    Py_LeaveRecursiveCall();
    return same;
}

bool late_holders_changed(const Description& description) {
    return std::ranges::any_of(description.nodes, [](const Node& node) {
        return node.has(kLate) && node.is_mutable() &&
               !surely_has_parts(node, node.object, node.parts) &&
               !same_parts(node.parts, read_parts(node, node.object));
    });
}

void clone_set(nb::handle target, nb::handle source) {
    if (!PySet_Check(target.ptr()) || !PySet_Check(source.ptr())) throw nb::type_error();
    auto* to = reinterpret_cast<PySetObject*>(target.ptr());
    auto* from = reinterpret_cast<PySetObject*>(source.ptr());
    if (to->fill || to->table != to->smalltable) throw nb::value_error("the set is not new");
#ifdef Py_GIL_DISABLED
    nb::ft_object_guard guard(source);
#endif
    const Py_ssize_t size = from->mask + 1;
    setentry* table = size == PySet_MINSIZE ? to->smalltable : PyMem_New(setentry, size);
    if (!table) throw std::bad_alloc();
    for (Py_ssize_t i = 0; i < size; ++i) {
        table[i] = from->table[i];
        if (table[i].hash != -1) Py_XINCREF(table[i].key);  // -1 marks a removed member
    }
    to->table = table;
    to->mask = from->mask;
    to->fill = from->fill;
    to->used = from->used;
    to->finger = from->finger;
}

nb::object copy_tuple(nb::handle tuple) {
    const Py_ssize_t size = PyTuple_GET_SIZE(tuple.ptr());
    nb::object copy = checked(PyTuple_New(size));
    for (Py_ssize_t i = 0; i < size; ++i) {
        PyTuple_SET_ITEM(copy.ptr(), i, Py_NewRef(PyTuple_GET_ITEM(tuple.ptr(), i)));
    }
    return copy;
}

void replace_item(nb::handle tuple, Py_ssize_t i, nb::handle item) {
    PyObject* old = PyTuple_GET_ITEM(tuple.ptr(), i);
    PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(item.ptr()));
    // A collection stops tracking a tuple that holds only atoms.
    if (!PyObject_GC_IsTracked(tuple.ptr())) PyObject_GC_Track(tuple.ptr());
    Py_DECREF(old);
}

}  // namespace starloom
