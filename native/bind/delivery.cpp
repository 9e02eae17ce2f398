#include "bind/delivery.hpp"

#include <algorithm>

#include "bind/containers.hpp"
#include "bind/devices.hpp"
#include "bind/foreign.hpp"
#include "bind/reductions.hpp"
#include "bind/references.hpp"
#include "bind/scanner.hpp"

namespace starloom {

Delivery::Delivery(const Job& job, Reductions* reductions, const Devices* devices)
    : job_(job), reductions_(reductions), devices_(devices) {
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
    if (PyArrayObject* array = as_array(object)) {
        return resolve_leaf({array, &parameter, nullptr, via}, object, depth);
    }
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
        if (!resolved.is(object) && stage_ != Stage::Collecting) watch(resolved, parameter);
        return resolved;
    }
    if (nb::object adopted = is_scalar(object) ? nb::object() : adopt(object)) {
        PyObject* kept = keep(adopted);
        if (as_array(kept))
            return resolve_leaf({as_array(kept), &parameter, nullptr, via}, object, depth + 1);
        return resolve_leaf({footprint_of(kept), &parameter, kept, via}, object, depth);
    }
    if (parameter.mode == Mode::Reduce && !object.is_none()) {
        raise(hook("not_reducible")(parameter.label, object));
    }
    return nb::borrow(object);
}

nb::object Delivery::resolve_leaf(const Leaf& leaf, nb::handle original, int depth) {
    if (leaf.via && writes(leaf.parameter->mode)) check_writable(leaf.array, *leaf.parameter);
    if (leaf.via && leaf.resident && leaf.parameter->mode == Mode::Reduce) {
        raise(hook("not_reducible")(leaf.parameter->label, original));
    }
    if (stage_ == Stage::Collecting) {
        keep(nb::borrow(leaf.object()));
        leaves_.push_back(leaf);
        return nb::borrow(original);
    }
    if (stage_ == Stage::Host)
        return leaf.resident ? borrow_resident(leaf) : resolve_on_host(leaf, depth);
    if (next_leaf_ == leaves_.size() || !same_view(leaves_[next_leaf_++].array, leaf.array)) {
        throw std::runtime_error("a container of arrays changed while its task was starting");
    }
    if (leaf.resident) return borrow_resident(leaf);
    return nb::borrow(placed_[next_placed_++].on_device);
}

nb::object Delivery::private_copy_or_self(const Leaf& leaf, int place) {
    const bool reduces = leaf.parameter->mode == Mode::Reduce && reductions_;
    if (reduces && PyArray_SIZE(leaf.array)) return reductions_->private_copy(job_, leaf, place);
    return nb::borrow(leaf.object());
}

nb::object Delivery::resolve_on_host(const Leaf& leaf, int depth) {
    // A slice made for this call alone can be locked as it is, which saves making a view.
    const bool ours_alone = depth == 0 && has_one_reference(leaf.object());
    const Mode mode = leaf.parameter->mode;
    nb::object delivered = private_copy_or_self(leaf, kHost);
    if (devices_) devices_->fetch(as_array(delivered), mode);
    if (!writes(mode) && PyArray_ISWRITEABLE(leaf.array)) {
        if (!ours_alone) delivered = checked(PyArray_View(leaf.array, nullptr, nullptr));
        PyArray_CLEARFLAGS(as_array(delivered), NPY_ARRAY_WRITEABLE);
    }
    // The body may take it out of its container, and `detach` still needs it.
    if (depth) keep(delivered);
    arrays_.push_back(as_array(delivered));
    return delivered;
}

nb::object Delivery::borrow_resident(const Leaf& leaf) {
    nb::handle resident = leaf.resident;
    if (!job_.body) return resident.attr("original");  // acquire() leaves it where it is
    auto loan = std::ranges::find_if(
        loans_, [&](const Loan& other) { return same_view(other.footprint, leaf.array); });
    if (loan == loans_.end()) {
        nb::handle offload = devices_ ? devices_->offload() : nb::handle();
        nb::object lent = resident.attr("lend")(worker_ ? worker_.attr("device") : nb::none(),
                                                offload ? offload : nb::none());
        loan = loans_.insert(loan, {nb::borrow(resident), leaf.array, lent, false});
    }
    if (writes(leaf.parameter->mode)) {
        loan->written = true;
    } else if (as_array(loan->lent)) {
        return resolve_on_host({as_array(loan->lent), leaf.parameter, nullptr, nullptr}, 1);
    }
    return loan->lent;
}

std::span<const Leaf> Delivery::collect() {
    stage_ = Stage::Collecting;
    for (uint32_t i = 0; i < job_.arguments.size(); ++i) {
        const Job::Argument& argument = job_.arguments[i];
        if (!argument.plain) resolve(argument.object, job_.plan->parameters[i], 0, nullptr);
    }
    return {leaves_.begin(), leaves_.size()};
}

void Delivery::fetch_inputs() {
    if (!devices_ || !devices_->hold_anything()) return;
    for (const Leaf& leaf : collect()) {
        const Mode mode = leaf.parameter->mode;
        if (!leaf.resident && reads(mode) && mode != Mode::Reduce)
            devices_->fetch(leaf.array, Mode::In);
    }
    stage_ = Stage::Host;
}

std::span<Delivery::Placed> Delivery::place_on(nb::handle worker, int place) {
    for (const Leaf& leaf : leaves_) {
        if (leaf.resident) continue;
        PyObject* host = keep(private_copy_or_self(leaf, place));
        placed_.push_back({as_array(host), leaf.parameter->mode, nullptr});
    }
    stage_ = Stage::Device;
    worker_ = worker;
    return {placed_.begin(), placed_.size()};
}

void Delivery::finish() const {
    for (const Loan& loan : loans_) {
        if (loan.written) loan.resident.attr("take_back")(loan.lent);
    }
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
        const Layout layout = Layout::of(view_of(array));
        for (PyArrayObject* argument : arrays_) {
            if (argument == array || overlap(layout, Layout::of(view_of(argument)))) {
                nb::object copy = object.attr("copy")("K");
                array_bytes += PyArray_NBYTES(array);
                disown_array(copy);
                return copy;
            }
        }
        array_bytes += bytes_kept(array, layout);
        disown_array(object);
    } else if (is_container(object) && !(too_deep |= depth >= kMaxNesting)) {
        // Giving up everywhere at once keeps a cyclic result from taking exponential time.
        const int64_t bytes_before = array_bytes;
        nb::object detached = map_items(object, [&](nb::handle item) {
            return detach_within(item, depth + 1, array_bytes, too_deep);
        });
        if (array_bytes != bytes_before) disown(detached);
        return detached;
    } else if (worker_) {
        nb::object on_host = worker_.attr("bring_home")(object);
        if (PyArrayObject* brought = as_array(on_host)) {
            array_bytes += PyArray_NBYTES(brought);
            disown_array(on_host);
        }
        return on_host;
    }
    return nb::borrow(object);
}

}  // namespace starloom
