// Reads, makes and refills the objects that hold others.
#pragma once

#include "python/arguments/description.hpp"

namespace starloom {

// The part that stands for an empty slot.
inline PyObject* unset = nullptr;

// `holder` is the node's object, or a copy of it.
nb::object read_parts(const Node& node, nb::handle holder);
// Borrowed, or null if it is unbound.
PyObject* read_variable(PyObject* container, PyObject* name);

// Whether it can be given new parts. Such a holder is copied as a blank that is then assigned to,
// which allows for cycles. Any other is rebuilt from its parts.
bool is_assignable(const Node& node);
nb::object make_blank(const Node& node);
void assign_parts(const Node& node, nb::handle holder, nb::handle parts);
nb::object rebuild(const Node& node, nb::handle parts);

// A quick test that spares reading the parts. False means that it can't tell.
bool surely_has_parts(const Node& node, nb::handle holder, nb::handle parts);
// Whether nothing could tell the two tuples of parts apart.
bool same_parts(nb::handle first, nb::handle second);
// Whether a holder that unfinished tasks were writing no longer has the parts that it was opened
// with.
bool late_holders_changed(const Description& description);
// Fills an empty set so that it lists its members in the source's order, which no method does.
void clone_set(nb::handle target, nb::handle source);
// A new tuple, whose items may still be replaced.
nb::object copy_tuple(nb::handle tuple);
void replace_item(nb::handle tuple, Py_ssize_t i, nb::handle item);

// `_core.Holder`: a list, object or variable whose parts Python can read and put back.
struct Holder {
    nb::object object, extra;
    Kind kind;

    Node node() const {
        Node made{};
        made.object = object.ptr();
        made.extra = extra.ptr();
        made.kind = kind;
        return made;
    }
    nb::object read() const { return read_parts(node(), object); }
    bool holds(nb::tuple parts) const { return same_parts(read(), parts); }
    void restore(nb::tuple parts) const {
        if (!holds(parts)) assign_parts(node(), object, parts);
    }
};

}  // namespace starloom
