#include "mpi/uses.hpp"

#include <structmember.h>

#include <algorithm>

#include "mpi/containers.hpp"
#include "mpi/journal.hpp"

namespace starloom::mpi {
namespace {

Py_ssize_t owner_slot, state_slot;
uint64_t scans = 0;

nb::handle slot(nb::handle data, Py_ssize_t offset) {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(data.ptr()) + offset);
}

bool is_owned_data(nb::handle value) {
    return Py_IS_TYPE(value.ptr(), data_type) && !slot(value, owner_slot).is_none();
}

}  // namespace

void learn_data_layout() {
    auto offset_of = [](const char* name) {
        nb::object descriptor = nb::handle(data_type).attr(name);
        return reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
    };
    owner_slot = offset_of("_owner");
    state_slot = offset_of("_state");
}

void Uses::start(uint64_t name_hash) {
    scan_ = ++scans;
    fingerprint_ = name_hash;
    writes_plain_ = false;
    first_written_ = first_read_ = first_reduced_ = kEverywhere;
}

void Uses::clear() {
    data.clear();
    futures.clear();
}

void Uses::add(nb::handle value, const Argument& argument, bool checked) {
    checked_ = checked;
    // Floats and strings may rightly differ: a sum in another order, a path on another machine.
    if (PyLong_Check(value.ptr())) {
        fingerprint_ = mix(fingerprint_, PyLong_AsUnsignedLongLongMask(value.ptr()));
    } else {
        scan(value, argument, 0);
    }
}

void Uses::add_after(nb::handle future) {
    const int64_t origin = as_future(future)->origin;
    if (home_of(origin) == kEverywhere) return;
    fingerprint_ = mix(fingerprint_, ~origin);
    futures.push_back({nb::borrow(future), home_of(origin), false, true});
}

void Uses::scan(nb::handle value, const Argument& argument, int depth) {
    const bool writing = writes(argument.mode);
    Future* future = as_future(value);
    if (is_owned_data(value)) {
        scan_data(value, argument);
    } else if (future && home_of(future->origin) != kEverywhere) {
        const int home = home_of(future->origin);
        if (home >= ranks_) raise(hook("no_such_owner")(argument.label, home, ranks_));
        fingerprint_ = mix(fingerprint_ + static_cast<int>(argument.mode), future->origin);
        futures.push_back({nb::borrow(value), home, writing, false});
        note_owned(home, writing ? Mode::InOut : Mode::In);
    } else if (is_container(value)) {
        if (depth >= kMaxNesting) raise(hook("too_deep")(argument.label, kMaxNesting));
        const size_t found_before = owned_found_;
        for (nb::handle item : items_of(value)) scan(item, argument, depth + 1);
        // A list or dict with nothing owned in it is itself what the task changes.
        writes_plain_ |=
            writing && !depth && owned_found_ == found_before && !PyTuple_Check(value.ptr());
    } else if (writing && !is_scalar(value)) {
        writes_plain_ = true;
        PyArrayObject* array = depth ? nullptr : as_array(value);
        if (array) fingerprint_ = mix(fingerprint_, PyArray_NBYTES(array));
    }
}

void Uses::scan_data(nb::handle value, const Argument& argument) {
    Datum& datum = *datum_of(value, argument.label);
    const Mode mode = argument.mode;
    if (checked_ && reads(mode) && !datum.written) raise(hook("never_written")(argument.label));
    const nb::handle reduction = mode == Mode::Reduce ? argument.mode_object : nb::handle();
    if (datum.scan != scan_) {
        datum.scan = scan_;
        datum.use = data.size();
        data.push_back({nb::borrow(value), &datum, false, false, reduction, {}});
    }
    Use& use = data[datum.use];
    use.reads |= reads(mode);
    use.writes |= writes(mode);
    if (!use.reduction.is(reduction)) use.reduction = {};
    fingerprint_ = mix(fingerprint_, datum.use << 3 | static_cast<int>(mode));
    note_owned(datum.owner, mode);
}

void Uses::note_owned(int owner, Mode mode) {
    ++owned_found_;
    int& first = mode == Mode::Reduce ? first_reduced_
                 : writes(mode)       ? first_written_
                                      : first_read_;
    if (first == kEverywhere) first = owner;
}

Datum* Uses::datum_of(nb::handle value, nb::handle label) {
    const nb::handle state = slot(value, state_slot);
    if (!state.is_none() && nb::inst_ptr<Datum>(state)->router == router_) {
        return nb::inst_ptr<Datum>(state);
    }
    nb::object facts = hook("first_sight")(value, label, rank_, ranks_);
    nb::object fresh = nb::cast(new Datum, nb::rv_policy::take_ownership);
    Datum& datum = *nb::inst_ptr<Datum>(fresh);
    datum.router = router_;
    datum.owner = nb::cast<int>(slot(value, owner_slot));
    datum.shape = value.attr("shape");
    datum.dtype = value.attr("dtype");
    datum.bytes = nb::cast<int64_t>(facts[0]);
    datum.written =
        nb::cast<bool>(facts[1]) || (!state.is_none() && nb::inst_ptr<Datum>(state)->written);
    datum.fingerprint = mix(nb::cast<uint64_t>(facts[2]), datum.owner * 2 + datum.written);
    value.attr("_state") = fresh;
    return &datum;
}

uint64_t Uses::commit() {
    for (Use& use : data) {
        Datum& datum = *use.datum;
        if (datum.id == Datum::kUnnumbered) datum.id = next_id_++;
        fingerprint_ = mix(fingerprint_ + datum.id, datum.fingerprint);
    }
    return fingerprint_;
}

// A reduction updates a private copy, which can be anywhere, so it has the last say.
int Uses::placement() const {
    if (writes_plain_) return kEverywhere;
    if (first_written_ != kEverywhere) return first_written_;
    return first_read_ != kEverywhere ? first_read_ : first_reduced_;
}

bool Uses::writes_owned() const {
    return std::ranges::any_of(data, &Use::writes) ||
           std::ranges::any_of(futures, &FutureUse::writes);
}

nb::object Uses::localised(nb::handle value, nb::handle stand_ins, int depth) const {
    if (is_owned_data(value)) {
        const nb::handle state = slot(value, state_slot);
        const Datum* datum = state.is_none() ? nullptr : nb::inst_ptr<Datum>(state);
        if (datum && datum->scan == scan_ && data[datum->use].local) {
            return depth > 1 ? hook("as_data")(data[datum->use].local) : data[datum->use].local;
        }
    } else if (as_future(value) && stand_ins) {
        if (PyObject* found = PyDict_GetItem(stand_ins.ptr(), value.ptr()))
            return nb::borrow(found);
    } else if (is_container(value)) {
        return map_items(value,
                         [&](nb::handle item) { return localised(item, stand_ins, depth + 1); });
    }
    return nb::borrow(value);
}

}  // namespace starloom::mpi
