#include "mpi/uses.hpp"

#include <structmember.h>

#include <algorithm>

#include "mpi/digest.hpp"

namespace starloom::mpi {
namespace {

Py_ssize_t owner_slot, state_slot;

nb::handle slot(nb::handle data, Py_ssize_t offset) {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(data.ptr()) + offset);
}

int64_t origin_in(const FutureUse& use) { return as_future(use.future)->origin; }

nb::object name_in(const Description& description, const Node& node) {
    return mpi::name_in(description, &node - &description.nodes[0]);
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

int owner_of(const Node& node) {
    if (node.kind == Kind::Future) return home_of(as_future(node.object)->origin);
    if (node.kind != Kind::Data) return kEverywhere;
    const nb::handle owner = slot(node.object, owner_slot);
    return owner.is_none() ? kEverywhere : PyLong_AsLong(owner.ptr());
}

void Uses::clear() {
    data.clear();
    futures.clear();
}

Placement Uses::add_call(const Description& description) {
    return place_call(description, [&](const Node& node) { return add(description, node, true); });
}

void Uses::add_values(const Description& description, bool checked) {
    for (const Node& node : description.nodes) {
        if (node.has(kArgument)) add(description, node, checked);
    }
}

void Uses::add_after(nb::handle future) {
    const int home = home_of(as_future(future)->origin);
    if (home != kEverywhere) futures.push_back({future, home, false, true});
}

void Uses::add_reduced(nb::handle value) {
    data.push_back({value, nb::inst_ptr<Datum>(slot(value, state_slot)), Mode::In, {}, {}});
}

int Uses::add(const Description& description, const Node& node, bool checked) {
    const int owner = owner_of(node);
    if (owner == kEverywhere) return owner;
    if (owner >= ranks_) raise(hook("no_such_owner")(name_in(description, node), owner, ranks_));
    if (node.kind == Kind::Future) {
        futures.push_back({node.object, owner, writes(node.mode), false});
        return owner;
    }
    Datum* datum = datum_of(description, node);
    if (checked && reads(node.mode) && !datum->written) {
        if (node.has(kDirect)) raise(hook("never_written")(name_in(description, node)));
        return kEverywhere;  // as in one process, the body finds it as it is
    }
    const nb::handle reduction =
        node.mode == Mode::Reduce ? nb::handle(node.parameter->reduction) : nb::handle();
    data.push_back({node.object, datum, node.mode, reduction, {}});
    return owner;
}

Datum* Uses::datum_of(const Description& description, const Node& node) {
    const nb::handle value = node.object, state = slot(value, state_slot);
    if (!state.is_none() && nb::inst_ptr<Datum>(state)->router == router_) {
        return nb::inst_ptr<Datum>(state);
    }
    if (ranks_ > 1 &&
        PyDataType_REFCHK(reinterpret_cast<PyArray_Descr*>(nb::object(value.attr("dtype")).ptr())))
        raise(hook("holds_objects")(name_in(description, node)));
    nb::object facts = hook("first_sight")(value, rank_);
    nb::object fresh = nb::cast(new Datum, nb::rv_policy::take_ownership);
    Datum& datum = *nb::inst_ptr<Datum>(fresh);
    datum.router = router_;
    datum.owner = nb::cast<int>(slot(value, owner_slot));
    datum.shape = value.attr("shape");
    datum.dtype = value.attr("dtype");
    datum.bytes = nb::cast<int64_t>(facts[0]);
    datum.written =
        nb::cast<bool>(facts[1]) || (!state.is_none() && nb::inst_ptr<Datum>(state)->written);
    datum.fingerprint = mix(hash_of_text(nb::object(facts[2])), datum.owner * 2 + datum.written);
    value.attr("_state") = fresh;
    return &datum;
}

uint64_t Uses::commit() {
    uint64_t hash = 0;
    for (DataUse& use : data) {
        Datum& datum = *use.datum;
        if (datum.id == Datum::kUnnumbered) datum.id = next_id_++;
        hash = mix(hash + (datum.id << 3) + int(use.mode), datum.fingerprint);
    }
    // A set of futures has another order in each process.
    std::ranges::stable_sort(futures, {}, origin_in);
    for (const FutureUse& use : futures)
        hash = mix(hash + 2 * use.writes + use.signal_only, origin_in(use));
    return hash;
}

bool Uses::writes_owned() const {
    return std::ranges::any_of(data, [](const DataUse& use) { return writes(use.mode); }) ||
           std::ranges::any_of(futures, &FutureUse::writes);
}

}  // namespace starloom::mpi
