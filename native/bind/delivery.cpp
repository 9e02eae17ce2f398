#include "bind/delivery.hpp"

#include <algorithm>

#include "bind/containers.hpp"
#include "bind/reductions.hpp"
#include "bind/scanner.hpp"

namespace starloom {

Delivery::Delivery(const Job& job, Reductions* reductions) : job_(job), reductions_(reductions) {
    for (const auto& [copy, parameter] : job.copied_containers) watch(copy, *parameter);
}

void Delivery::watch(nb::handle copy, const Parameter& parameter) {
    if (!PyTuple_Check(copy.ptr()))
        copies_.push_back({nb::borrow(copy), items_of(copy), &parameter});
}

Delivery::~Delivery() {
    for (PyObject* object : owned_) Py_DECREF(object);
}

PyObject* Delivery::keep(nb::object object) {
    owned_.push_back(object.ptr());
    return object.release().ptr();
}

PyObject* Delivery::deliver(nb::handle argument, const Parameter& parameter) {
    return keep(resolve(argument, parameter, 0, nullptr));
}

nb::object Delivery::resolve(nb::handle object, const Parameter& parameter, int depth,
                             Future* via) {
    if (PyArrayObject* array = as_array(object)) return resolve_array(array, parameter, depth, via);
    if (depth > kMaxNesting) raise(hook("too_deep")(parameter.label, kMaxNesting));
    if (Future* future = as_future(object)) {
        future->wait();
        if (future->cause) {
            raise(hook("dependency_error")(parameter.label, nb::handle(future->cause)));
        }
        return resolve(future->value, parameter, depth + 1, future);
    }
    if (Py_IS_TYPE(object.ptr(), data_type)) {
        nb::object array = object.attr("_array");
        if (array.is_none()) raise(hook("never_written")(parameter.label));
        return resolve(array, parameter, depth + 1, via);
    }
    if (is_container(object)) {
        nb::object resolved = map_items(
            object, [&](nb::handle item) { return resolve(item, parameter, depth + 1, via); });
        if (!resolved.is(object)) watch(resolved, parameter);
        return resolved;
    }
    if (parameter.mode == Mode::Reduce && !object.is_none()) {
        raise(hook("not_reducible")(parameter.label, object));
    }
    return nb::borrow(object);
}

nb::object Delivery::resolve_array(PyArrayObject* array, const Parameter& parameter, int depth,
                                   Future* via) {
    auto* object = reinterpret_cast<PyObject*>(array);
    // A slice made for this call alone can be locked as it is, which saves making a view.
    const bool ours_alone = depth == 0 && Py_REFCNT(object) == 1;
    nb::object delivered = nb::borrow(object);
    if (writes(parameter.mode)) {
        if (via) check_writable(array, parameter);
        if (parameter.mode == Mode::Reduce && reductions_ && PyArray_SIZE(array)) {
            delivered = reductions_->private_copy(job_, array, via, parameter.reduction);
        }
    } else if (PyArray_ISWRITEABLE(array)) {
        if (!ours_alone) delivered = checked(PyArray_View(array, nullptr, nullptr));
        PyArray_CLEARFLAGS(as_array(delivered), NPY_ARRAY_WRITEABLE);
    }
    // The body may take it out of its container, and `detach` still needs it.
    if (depth) keep(delivered);
    arrays_.push_back(as_array(delivered));
    return delivered;
}

void Delivery::check_containers_unchanged() const {
    for (const Copy& copy : copies_) {
        nb::object now = items_of(copy.container);
        PyObject** before = PySequence_Fast_ITEMS(copy.items.ptr());
        PyObject** after = PySequence_Fast_ITEMS(now.ptr());
        if (!std::equal(before, before + PyTuple_GET_SIZE(copy.items.ptr()), after,
                        after + PyTuple_GET_SIZE(now.ptr()))) {
            raise(hook("container_changed")(copy.parameter->label, copy.container));
        }
    }
}

nb::object Delivery::detach(nb::handle result, int64_t& array_bytes) const {
    bool too_deep = false;
    return detach_within(result, 0, array_bytes, too_deep);
}

nb::object Delivery::detach_within(nb::handle object, int depth, int64_t& array_bytes,
                                   bool& too_deep) const {
    if (PyArrayObject* array = as_array(object)) {
        array_bytes += PyArray_NBYTES(array);
        const Layout layout = Layout::of(view_of(array));
        for (PyArrayObject* argument : arrays_) {
            if (argument == array || overlap(layout, Layout::of(view_of(argument)))) {
                return object.attr("copy")("K");
            }
        }
    } else if (is_container(object) && !(too_deep |= depth >= kMaxNesting)) {
        // Giving up everywhere at once keeps a cyclic result from taking exponential time.
        return map_items(object, [&](nb::handle item) {
            return detach_within(item, depth + 1, array_bytes, too_deep);
        });
    }
    return nb::borrow(object);
}

}  // namespace starloom
