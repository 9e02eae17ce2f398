#include "mpi/uses.hpp"

#include <algorithm>

#include "mpi/digest.hpp"
#include "python/arguments/overlaps.hpp"

namespace starloom::mpi {
namespace {

int64_t origin_in(const FutureUse& use) { return as_future(use.future)->origin; }

nb::object name_in(const Description& description, const Node& node) {
    return mpi::name_in(description, &node - &description.nodes[0]);
}

}  // namespace

void Uses::clear() {
    data.clear();
    futures.clear();
    ++calls_;
    may_prune_ = false;
    unwritten_ = nullptr;
}

Placement Uses::add_call(const Description& description, bool may_prune) {
    may_prune_ = may_prune;
    return place_call(description, [&](const Node& node) { return add(description, node, true); });
}

int Uses::runner_if_foreign(const Description& description) const {
    bool is_foreign = true;
    const Placement placement = place_call(description, [&](const Node& node) {
        const nb::handle entry =
            node.kind == Kind::Data ? data_field::entry.of(whole_of(node.object)) : Py_None;
        const DataEntry* whole = entry.is_none() ? nullptr : nb::inst_ptr<DataEntry>(entry);
        is_foreign &= whole && whole->router == router_ && whole->is_named && whole->owner != rank_;
        if (!is_foreign || !writes(node.mode)) return true;
        is_foreign =
            whole->copies.empty() && std::ranges::all_of(whole->slices, [](const auto& each) {
                return each.second->copies.empty();
            });
        return true;
    });
    return is_foreign ? placement.rank : kEverywhere;
}

bool Uses::can_be_pruned(int runner) const {
    return runner != kEverywhere &&
           std::ranges::all_of(data,
                               [](const DataUse& use) { return use.datum->whole->is_named; }) &&
           std::ranges::all_of(futures, [&](const FutureUse& use) { return use.home == runner; });
}

void Uses::require_written(const Description& description) const {
    if (unwritten_) raise(hook("never_written")(name_in(description, *unwritten_)));
}

// Takes in what all ranks have agreed about its family: its name, and what pruned calls wrote.
void Uses::read_family(nb::handle value, DataEntry& whole) const {
    const nb::handle member = member_field.of(value);
    if (member.is_none()) return;
    static Name router("router"), number("number"), written("written");
    const nb::handle family = PyTuple_GET_ITEM(member.ptr(), 0),
                     place = PyTuple_GET_ITEM(member.ptr(), 1);
    const uint64_t named_by = nb::cast<uint64_t>(family.attr(router.get()));
    if (!whole.written)
        whole.written =
            PySet_Contains(nb::object(family.attr(written.get())).ptr(), place.ptr()) > 0;
    if (whole.is_named || named_by != router_) return;
    whole.is_named = true;
    if (whole.id == DataEntry::kUnnumbered)
        whole.id = mix(nb::cast<uint64_t>(family.attr(number.get())), hash_of_constant(place));
}

void Uses::add_values(const Description& description, bool checked) {
    for (const Node& node : description.nodes) {
        if (node.has(kArgument) && owner_of(node) != kEverywhere) add(description, node, checked);
    }
}

void Uses::add_after(nb::handle future) {
    const int home = home_of(as_future(future)->origin);
    if (home != kEverywhere) futures.push_back({future, home, false, true});
}

// Returns false for data that is read although nothing has written it.
bool Uses::add(const Description& description, const Node& node, bool checked) {
    const int owner = owner_of(node);
    if (owner >= ranks_) raise(hook("no_such_owner")(name_in(description, node), owner, ranks_));
    if (node.kind == Kind::Future) {
        futures.push_back({node.object, owner, writes(node.mode), false});
        return true;
    }
    DataEntry& whole = entry_of_whole(description, node);
    if (may_prune_ ? !whole.is_named : !whole.written || whole.id == DataEntry::kUnnumbered)
        read_family(whole_of(node.object), whole);
    if (may_prune_ && whole.is_named) {
        if (owner == rank_ && reads(node.mode) && !whole.written && !unwritten_) unwritten_ = &node;
    } else if (checked && reads(node.mode) && !whole.written) {
        if (node.has(kDirect)) raise(hook("never_written")(name_in(description, node)));
        return false;  // as in one process, the body gets the sl.Data itself
    }
    const nb::handle value = node.object;
    DataEntry& datum = whole_of(value).is(value) ? whole : entry_of_slice(whole, value);
    const nb::handle reduction =
        node.mode == Mode::Reduce ? nb::handle(node.parameter->reduction) : nb::handle();
    data.push_back({value, &datum, node.mode, reduction, {}});
    return true;
}

DataEntry& Uses::entry_of_whole(const Description& description, const Node& node) {
    const nb::handle value = whole_of(node.object), entry = data_field::entry.of(value);
    DataEntry* const old = entry.is_none() ? nullptr : nb::inst_ptr<DataEntry>(entry);
    if (old && old->router == router_) return *old;
    if (ranks_ > 1 &&
        PyDataType_REFCHK(reinterpret_cast<PyArray_Descr*>(nb::object(value.attr("dtype")).ptr())))
        raise(hook("holds_objects")(name_in(description, node)));
    nb::object fresh = nb::cast(new DataEntry, nb::rv_policy::take_ownership);
    DataEntry& datum = *nb::inst_ptr<DataEntry>(fresh);
    datum.router = router_;
    datum.owner = owner_of(node);
    datum.shape = value.attr("shape");
    datum.dtype = value.attr("dtype");
    datum.bytes = nb::cast<int64_t>(value.attr("nbytes"));
    datum.written = data_field::written.of(value).is(Py_True) || (old && old->written);
    datum.elements = elements_of(value);
    datum.fingerprint =
        mix(hash_of_constant(datum.shape) + hash_of_text(nb::object(datum.dtype.attr("str"))),
            datum.owner);
    if (datum.owner != rank_) {
        data_field::written.set(value, Py_False);
        data_field::array.set(value, Py_None);
    }
    data_field::entry.set(value, fresh);
    return datum;
}

DataEntry& Uses::entry_of_slice(DataEntry& whole, nb::handle slice) {
    uint64_t fingerprint = whole.fingerprint;
    for (DataField* field : {&data_field::offset, &data_field::shape, &data_field::strides})
        fingerprint = mix(fingerprint, hash_of_constant(field->of(slice)));
    if (whole.slices.size() > whole.sweep_at) {
        std::erase_if(whole.slices, [&](const auto& each) {
            const DataEntry& old = *each.second;
            return old.copies.empty() && old.contributors.empty() && old.last_used != calls_;
        });
        whole.sweep_at = 2 * whole.slices.size() + 8;
    }
    std::unique_ptr<DataEntry>& datum = whole.slices[fingerprint];
    if (!datum) {
        datum = std::make_unique<DataEntry>();
        datum->whole = &whole;
        datum->owner = whole.owner;
        datum->fingerprint = fingerprint;
        datum->elements = elements_of(slice);
        datum->bytes = nb::cast<int64_t>(slice.attr("nbytes"));
    }
    datum->last_used = calls_;
    return *datum;
}

void Uses::find_aliases() {
    std::unordered_map<DataEntry*, Overlaps> written;  // by the whole
    for (size_t i = 0; i < data.size(); ++i) {
        if (writes(data[i].mode)) written[data[i].datum->whole].add(data[i].datum->elements, i);
    }
    for (DataUse& use : data) {
        written[use.datum->whole].any(use.datum->elements, [&](int other) {
            if (&data[other] != &use) use.is_aliased = data[other].is_aliased = true;
            return false;
        });
    }
}

uint64_t Uses::commit(bool is_pruned) {
    uint64_t hash = 0;
    bool has_slices = false;
    for (DataUse& use : data) {
        DataEntry &datum = *use.datum, &whole = *datum.whole;
        if (whole.id == DataEntry::kUnnumbered) whole.id = next_id_++;
        if (datum.is_slice()) datum.id = mix(whole.id, datum.fingerprint), has_slices = true;
        hash = mix(hash + (datum.id << 3) + int(use.mode),
                   datum.fingerprint + (!is_pruned && whole.written));
    }
    if (has_slices && data.size() > 1) find_aliases();
    // A set of futures has another order in each process.
    std::ranges::stable_sort(futures, {}, origin_in);
    // Each rank numbers the pruned calls that it makes by itself.
    for (const FutureUse& use : futures) {
        if (!is_pruned) hash = mix(hash + 2 * use.writes + use.signal_only, origin_in(use));
    }
    return hash;
}

bool Uses::writes_owned() const {
    return std::ranges::any_of(data, [](const DataUse& use) { return writes(use.mode); }) ||
           std::ranges::any_of(futures, &FutureUse::writes);
}

}  // namespace starloom::mpi
