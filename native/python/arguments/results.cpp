#include "python/arguments/results.hpp"

#include "python/arguments/holders.hpp"
#include "python/references.hpp"

namespace starloom {
namespace {

void describe(Description& into, nb::handle value, const Originals* originals) {
    Opener opener(into, nullptr, Opener::Purpose::Result);
    if (originals) opener.stop_at(*originals);
    opener.add_argument(value, plain_parameter());
}

// Gives each node that is not a holder to `replace`. The holders are the body's own, so they are
// changed in place if they can be.
template <class Replace>
nb::object rewrite(const Description& description, Replace&& replace) {
    std::vector<nb::object> changed(description.size());
    description.walk([](int) {},
                     [&](int index) {
                         const Node& node = description.nodes[index];
                         if (!is_holder(node.kind)) return void(changed[index] = replace(node));
                         nb::object parts;
                         description.for_each_edge(index, [&](const Edge& edge) {
                             const nb::handle part = changed[edge.node];
                             if (!part || part.is(node.part_at(edge.part))) return;
                             if (!parts) parts = copy_tuple(node.parts);
                             replace_item(parts, edge.part, part);
                         });
                         if (parts && is_assignable(node)) {
                             assign_parts(node, node.object, parts);
                         } else if (parts && (!node.rule() || node.rule()->rebuild)) {
                             changed[index] = rebuild(node, parts);
                         }
                     });
    const Description::Root& root = description.roots[0];
    return root.node >= 0 && changed[root.node] ? changed[root.node] : nb::borrow(root.object);
}

// An argument that is only a way to pass several arrays.
bool is_container_of_data(const Node& node) {
    return node.has(kDirect) && !node.is_written() && node.last_edge >= 0 &&
           (!node.rule() || node.rule()->is_container);
}

void disown_all(const Description& description) {
    if (!kMakersFreeObjects) return;
    for (const Node& node : description.nodes) disown_array(node.object);
}

}  // namespace

template <class Skip>
void Results::open(Description& into, nb::handle value, Originals& originals, Skip&& skip) const {
    const Description& call = delivery_.description;
    for (int i = 0; i < call.size(); ++i) {
        const Node& node = call.nodes[i];
        const bool is_skipped = is_alias(node.kind) || node.kind == Kind::Variable || skip(node, i);
        if (!is_skipped || node.kind == Kind::Opaque) originals.emplace(delivery_.given(i), i);
    }
    describe(into, value, &originals);
}

bool Results::overlaps_call(PyArrayObject* array, bool arguments_only) {
    const Description& call = delivery_.description;
    for (int i = 0; !has_arrays_ && i < call.size(); ++i) {
        if (!call.nodes[i].array()) continue;
        PyArrayObject* given = as_array(delivery_.given(i));
        if (given) arrays_.add(layout_of(given), i);
    }
    has_arrays_ = true;
    return arrays_.any(layout_of(array),
                       [&](int i) { return !arguments_only || call.nodes[i].has(kArgument); });
}

// A device in the host's address space may give its bodies NumPy arrays.
bool Results::is_on_device(const Node& node) {
    return node.kind == Kind::Foreign ||
           (node.kind == Kind::Array && delivery_.worker() && overlaps_call(node.array(), true));
}

nb::object Results::detach_array(PyArrayObject* array) {
    nb::object object = nb::borrow(as_object(array));
    // An empty one overlaps nothing, but may be a read-only view.
    if (overlaps_call(array) || (!PyArray_SIZE(array) && !PyArray_ISWRITEABLE(array))) {
        object = checked(PyArray_NewCopy(array, NPY_KEEPORDER));
        array = as_array(object);
    }
    bytes += bytes_kept(array, layout_of(array));
    disown_array(object);
    return object;
}

nb::object Results::bring_home(nb::handle object) {
    if (!delivery_.worker()) return nb::borrow(object);
    nb::object on_host = delivery_.worker().attr("bring_home")(object);
    if (PyArrayObject* brought = as_array(on_host)) bytes += PyArray_NBYTES(brought);
    disown_array(on_host);
    return on_host;
}

nb::object Results::detach(nb::handle result, bool is_awaited, bool keeps_copies) {
    const Description& call = delivery_.description;
    if (call.is_flat && !delivery_.worker() && PyArray_CheckExact(result.ptr()) &&
        !PyDataType_REFCHK(PyArray_DESCR(as_array(result))))
        return detach_array(as_array(result));
    Description found;
    Originals originals;
    open(found, result, originals, [&](const Node& node, int index) {
        const bool is_copy = delivery_.given(index) != node.object;
        if (node.array()) return node.has(kArgument) || node.kind == Kind::Resident || keeps_copies;
        return node.kind == Kind::Text || (node.rule() && node.rule()->wraps_array) ||
               (is_copy && is_holder(node.kind) && (keeps_copies || is_container_of_data(node)));
    });
    bytes += found.plain_bytes;
    disown_all(found);
    for (const Node& node : found.nodes) {
        // Drawing is a write, and a function has variables, whatever mode the next task gives them.
        has_aliases |= node.kind == Kind::Generator || node.kind == Kind::Function ||
                       (stored_ && stored_->contains(node.owner()));
    }
    return rewrite(found, [&](const Node& node) -> nb::object {
        if (node.kind == Kind::Function && !is_awaited) return with_real_variables(node.object);
        if (node.kind == Kind::Text) bytes += text_bytes(node.object);
        if (is_on_device(node)) return bring_home(node.object);
        if (node.kind == Kind::Array) {
            if (!node.has(kPinned) || !overlaps_call(node.array()))
                return detach_array(node.array());
            has_aliases = true;
        }
        if (node.kind != Kind::Known) return {};
        const Node& original = call.nodes[originals.at(node.object)];
        if (original.kind == Kind::Opaque) return {};
        has_aliases |= original.array() || is_holder(original.kind) ||
                       original.kind == Kind::Generator || original.kind == Kind::Function;
        return nb::borrow(original.object);
    });
}

// A view that a body took of an array that it reads is read-only for no reason of the program's.
void Results::unlock_view(PyArrayObject* view) {
    if (PyArray_ISWRITEABLE(view) || !overlaps_call(view)) return;
    const bool is_locked_by_us = arrays_.any(layout_of(view), [&](int index) {
        const Node& node = delivery_.description.nodes[index];
        return PyArray_ISWRITEABLE(node.array()) && delivery_.given(index) != node.object;
    });
    if (is_locked_by_us && !overlaps_itself(view_of(view)))
        PyArray_ENABLEFLAGS(view, NPY_ARRAY_WRITEABLE);
}

nb::object Results::write_back(const Delivery::Change& change, nb::list added) {
    const Description& call = delivery_.description;
    const Node& holder = call.nodes[change.node];
    const nb::handle before = delivery_.given_parts(change.node);

    // What it held already goes back as it was: a future as that future.
    std::unordered_map<PyObject*, PyObject*> held;
    call.for_each_edge(change.node, [&](const Edge& edge) {
        if (edge.part < 0) return;
        PyObject* given = PyTuple_GET_ITEM(before.ptr(), edge.part);
        held.emplace(given, is_scalar(given) ? given : holder.part_at(edge.part).ptr());
    });
    nb::object parts = change.parts;
    std::vector<Py_ssize_t> places;
    nb::list others;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(change.parts.ptr()); ++i) {
        PyObject* part = PyTuple_GET_ITEM(change.parts.ptr(), i);
        if (is_scalar(part)) continue;
        if (auto old = held.find(part); old == held.end()) {
            places.push_back(i);
            others.append(nb::handle(part));
        } else if (old->second != part) {
            if (parts.is(change.parts)) parts = copy_tuple(parts);
            replace_item(parts, i, old->second);
        }
    }

    if (!places.empty()) {
        Description found;
        if (for_changes_) {
            describe(found, others, &*for_changes_);
        } else {
            open(found, others, for_changes_.emplace(), [](const Node&, int) { return false; });
        }
        disown_all(found);
        if (!stored_) stored_.emplace();
        for (const Node& node : found.nodes) stored_->insert(node.owner());
        stored_->erase(others.ptr());
        rewrite(found, [&](const Node& node) -> nb::object {
            if (is_on_device(node)) return bring_home(node.object);
            if (node.kind == Kind::Array) unlock_view(node.array());
            if (node.kind != Kind::Known) return {};
            const Node& original = call.nodes[for_changes_->at(node.object)];
            if (original.kind == Kind::Resident)
                return nb::handle(original.object).attr("original");
            return original.kind == Kind::Opaque ? nb::object() : nb::borrow(original.object);
        });
    }
    for (size_t i = 0; i < places.size(); ++i) {
        const nb::handle part = PyList_GET_ITEM(others.ptr(), i);
        added.append(part);
        if (part.is(PyTuple_GET_ITEM(parts.ptr(), places[i]))) continue;
        if (parts.is(change.parts)) parts = copy_tuple(parts);
        replace_item(parts, places[i], part);
    }
    const bool is_copy = delivery_.given(change.node) != holder.object;
    if (!is_copy && parts.is(change.parts)) return parts;
    // An attribute of a class is only ever passed by reference.
    if (!is_assignable(holder) || PyType_Check(holder.object)) return change.parts;
    assign_parts(holder, holder.object, parts);
    return parts;
}

void disown_value(nb::handle value) {
    if (!kMakersFreeObjects) return;
    Description found;
    describe(found, value, nullptr);
    disown_all(found);
}

}  // namespace starloom
