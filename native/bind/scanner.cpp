#include "bind/scanner.hpp"

#include "bind/containers.hpp"
#include "bind/foreign.hpp"
#include "bind/references.hpp"
#include "bind/session.hpp"

namespace starloom {

void check_writable(PyArrayObject* array, const Parameter& parameter) {
    const bool dense = PyArray_FLAGS(array) & (NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS);
    if (!dense && overlaps_itself(view_of(array))) raise(hook("self_overlapping")(parameter.label));
    if (!PyArray_ISWRITEABLE(array)) raise(hook("read_only")(parameter.label));
}

void Scanner::add_call(const Call& call) {
    job_.callable = nb::borrow(call.object);
    job_.body = call.callable.body;
    job_.plan = &call.plan;
    if (PyFrameObject* frame = PyEval_GetFrame()) {
        job_.code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
        job_.instruction = PyFrame_GetLasti(frame);
    }
    for (const Parameter& parameter : call.plan.parameters) {
        add_argument(call.argument_for(parameter), parameter);
    }
    if (!call.callable.after) return;
    for (nb::handle future : call.callable.after) add_after(*as_future(future));
}

void Scanner::add_after(Future& future) {
    if (future.session != session_) future.wait();
    if (session_ && future.session == session_) producers_.push_back(future.sequence);
    job_.needs.push_back(&future);
}

void Scanner::add_argument(nb::handle object, const Parameter& parameter) {
    const size_t found_before = found_;
    nb::object kept = scan(object, parameter, 0);
    // An unfinished task may yet put arrays into a container that has a mode.
    const bool plain = found_ == found_before && !(parameter.declared && is_container(kept));
    job_.arguments.push_back({kept.release().ptr(), plain});
}

nb::object Scanner::scan(nb::handle object, const Parameter& parameter, int depth) {
    if (PyArrayObject* array = as_array(object)) {
        add_array(array, parameter, depth);
    } else if (Future* future = as_future(object)) {
        return scan_future(*future, parameter, depth);
    } else if (Py_IS_TYPE(object.ptr(), data_type)) {
        return scan_data(object, parameter, depth);
    } else if (is_container(object)) {
        return scan_container(object, parameter, depth);
    } else if (PyArray_IsScalar(object.ptr(), Generic)) {
        if (writes(parameter.mode) && purpose_ != Purpose::Order) {
            raise(hook("written_scalar")(parameter.label));
        }
        // Unlike other scalars, an element of a structured array is a view.
        if (PyArray_IsScalar(object.ptr(), Void)) return object.attr("copy")();
    } else if (nb::object adopted = is_scalar(object) ? nb::object() : adopt(object)) {
        if (as_array(adopted)) {
            add_array(as_array(adopted), parameter, depth);
        } else {
            job_.kept.push_back(adopted);
            if (writes(parameter.mode)) job_.written.push_back(adopted.ptr());
            add_array(footprint_of(adopted), parameter, depth, adopted.ptr());
        }
        return adopted;
    } else if (parameter.declared && !object.is_none()) {
        if (parameter.mode == Mode::Reduce) raise(hook("not_reducible")(parameter.label, object));
        add_identity(object, parameter.mode);
    }
    return nb::borrow(object);
}

void Scanner::add_identity(nb::handle object, Mode mode, const void* reduction) {
    accesses_.push_back({Layout::identity(object.ptr()), mode, reduction});
    job_.kept.push_back(nb::borrow(object));
    if (writes(mode)) job_.written.push_back(object.ptr());
}

void Scanner::add_array(PyArrayObject* array, const Parameter& parameter, int depth,
                        PyObject* resident) {
    ++found_;
    leaves_.push_back({array, &parameter, resident, nullptr});
    auto* object = reinterpret_cast<PyObject*>(array);
    if (writes(parameter.mode)) {
        if (purpose_ != Purpose::Order) check_writable(array, parameter);
        job_.written.push_back(object);
    }
    if (depth) job_.kept.push_back(nb::borrow(object));
    if (session_) disown_array(object);
    Access& access = accesses_.emplace_back();
    access.layout = Layout::of(view_of(array));
    access.mode = parameter.mode;
    access.reduction = parameter.reduction.ptr();
    if (resident && parameter.mode == Mode::Reduce) {  // updated where it lives, one at a time
        access.mode = Mode::InOut;
        access.reduction = nullptr;
    }
    if (access.layout.empty()) accesses_.pop_back();

    PyArrayObject* owner = array;
    while (PyArray_BASE(owner) && PyArray_Check(PyArray_BASE(owner))) {
        owner = as_array(PyArray_BASE(owner));
    }
    job_.buffers.push_back({reinterpret_cast<PyObject*>(owner), owner == array && depth ? 2 : 1});
}

// A container that is only read is copied now, so that the caller may reuse it. One that this task
// or an unfinished one may change has to be passed itself.
nb::object Scanner::scan_container(nb::handle container, const Parameter& parameter, int depth) {
    if (depth >= kMaxNesting) raise(hook("too_deep")(parameter.label, kMaxNesting));
    bool shared = false;
    if (parameter.declared && parameter.mode != Mode::Reduce && !PyTuple_Check(container.ptr())) {
        add_identity(container, parameter.mode);
        shared = writes(parameter.mode) || (session_ && session_->is_unsettled(container));
    }
    const size_t found_before = found_;
    bool copy = false;
    nb::object result = map_items(
        container,
        [&](nb::handle item) {
            nb::object kept = scan(item, parameter, depth + 1);
            copy = !shared && found_ != found_before;
            return shared ? nb::borrow(item) : kept;
        },
        copy);
    if (session_ && found_ != found_before) disown(result);
    if (!result.is(container)) job_.copied_containers.emplace_back(result, &parameter);
    return result;
}

nb::object Scanner::scan_future(Future& future, const Parameter& parameter, int depth) {
    ++found_;
    const bool ours = session_ && future.session == session_;
    if (!ours || purpose_ != Purpose::Call) future.wait();
    if (ours && purpose_ == Purpose::Call) {
        producers_.push_back(future.sequence);
        future.given_for_writing |= writes(parameter.mode);
        const bool unexposed_in_use =
            future.used_by_identity && !future.exposed && session_->is_in_use(future.object());
        if (!future.done() || unexposed_in_use) {
            future.used_by_identity = binds_late_ = true;
            add_identity(future.object(), parameter.mode, parameter.reduction.ptr());
            job_.needs.push_back(&future);
            return nb::borrow(future.object());
        }
    }
    if (future.cause) {
        binds_late_ = true;
        job_.kept.push_back(nb::borrow(future.object()));
        job_.needs.push_back(&future);
        return nb::borrow(future.object());
    }
    ours ? session_->expose(future) : future.settle_value();
    if (depth >= kMaxNesting) raise(hook("too_deep")(parameter.label, kMaxNesting));
    if (is_scalar(future.value) && parameter.mode != Mode::Reduce) return nb::borrow(future.value);
    return scan(future.value, parameter, depth + !as_array(future.value));
}

nb::object Scanner::scan_data(nb::handle data, const Parameter& parameter, int depth) {
    nb::object array = data.attr("_array");
    if (array.is_none()) {
        if (purpose_ == Purpose::Order) return nb::borrow(data);
        if (reads(parameter.mode)) raise(hook("never_written")(parameter.label));
        array = data.attr("_reserve")();
        first_writes_.emplace_back(nb::borrow(data), array);
    }
    data_.push_back({leaves_.size(), data.ptr()});
    add_array(as_array(array), parameter, depth);
    return array;
}

// A call that writes unowned data runs everywhere. Otherwise the first owner among the written
// arguments decides, then among the read ones, then among the reduced ones.
int Scanner::owner() const {
    std::vector<int> owners(leaves_.size(), -1);
    for (const OwnedLeaf& owned : data_) {
        nb::object owner = nb::handle(owned.data).attr("owner");
        if (!owner.is_none()) owners[owned.leaf] = nb::cast<int>(owner);
    }
    int best = -1, best_claim = 0;
    for (size_t i = 0; i < owners.size(); ++i) {
        const Mode mode = leaves_[i].parameter->mode;
        if (owners[i] < 0 && writes(mode)) return -1;
        const int claim = mode == Mode::Reduce ? 1 : writes(mode) ? 3 : 2;
        if (owners[i] >= 0 && claim > best_claim) best = owners[i], best_claim = claim;
    }
    return best;
}

void Scanner::commit() {
    for (auto& [data, array] : first_writes_) data.attr("_array") = array;
}

}  // namespace starloom
