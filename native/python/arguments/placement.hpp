// Which rank runs a call. The MPI router and the simulator of a cluster both follow this rule.
#pragma once

#include "python/arguments/description.hpp"
#include "python/arguments/owned.hpp"
#include "python/calls/future.hpp"

namespace starloom {

constexpr int kEverywhere = -1;

// A future's origin is the number of its call and the rank that ran it.
constexpr int kRankBits = 24;
constexpr int64_t origin_of(uint64_t call, int rank) { return call << kRankBits | (rank + 1); }
constexpr int home_of(int64_t origin) { return (origin & ((1 << kRankBits) - 1)) - 1; }

// The rank that holds a future's value or an sl.Data. For anything else it is kEverywhere.
inline int owner_of(const Node& node) {
    if (node.kind == Kind::Future) return home_of(as_future(node.object)->origin);
    if (node.kind != Kind::Data) return kEverywhere;
    const nb::handle owner = data_field::owner.of(node.object);
    return owner.is_none() ? kEverywhere : PyLong_AsLong(owner.ptr());
}

struct Placement {
    int rank = kEverywhere;
    bool writes_plain = false;
    // The written holders with nothing but owned data in them, which the body must leave alone.
    std::vector<int32_t> fixed;
};

namespace placement_detail {

inline bool is_frozen(const Node& node) {
    if (node.kind != Kind::Instance) return false;
    static Name parameters("__dataclass_params__");
    PyObject* found = _PyType_Lookup(Py_TYPE(node.object), parameters.get());
    return found && nb::getattr(found, "frozen", Py_False).is(Py_True);
}

// The parts that are neither names, keys nor None.
inline Py_ssize_t count_values(const Node& node) {
    const bool has_keys = node.kind == Kind::Instance || PyDict_Check(node.object);
    const Py_ssize_t first_key = node.kind == Kind::Instance ? node.rule()->slots.size() : 0;
    // The last part of a container's subclass is a count.
    const Py_ssize_t end =
        node.part_count() - (node.kind == Kind::Custom && node.rule()->is_container);
    Py_ssize_t count = 0;
    for (Py_ssize_t i = 0; i < end; ++i) {
        const bool is_key = has_keys && i >= first_key && (i - first_key) % 2 == 0;
        count += !is_key && !node.part_at(i).is_none();
    }
    return count;
}

}  // namespace placement_detail

// A call that writes something that every rank has runs everywhere. Otherwise the first owner among
// what it writes decides, then among what it reads, and then among what it reduces into, since a
// private copy can be anywhere.
//
// `is_delivered(node)` is called once for each node with an owner, in that order of "first". It
// returns false for data that is read before any write, which the body gets as an sl.Data.
template <class IsDelivered>
Placement place_call(const Description& description, IsDelivered&& is_delivered) {
    using namespace placement_detail;
    Placement placement;
    SmallVector<uint8_t, 16> is_owned;  // or it has something owned in it
    for (int i = 0; i < description.size(); ++i) is_owned.push_back(false);
    int best_claim = 0, best_parent = -1;

    auto leave = [&](int index) {
        const Node& node = description.nodes[index];
        const Node* parent = node.parent < 0 ? nullptr : &description.nodes[node.parent];
        const bool is_data = node.kind == Kind::Data || node.kind == Kind::Future;
        if (const int owner = owner_of(node); owner != kEverywhere && is_delivered(node)) {
            is_owned[index] = true;
            const bool is_reduced = node.mode == Mode::Reduce && node.kind == Kind::Data;
            const int claim = is_reduced ? 1 : writes(node.mode) ? 3 : 2;
            // A set has another order in each process.
            const bool is_tie = claim == best_claim && parent && node.parent == best_parent &&
                                PyAnySet_Check(parent->object);
            if (claim > best_claim || (is_tie && owner < placement.rank))
                placement.rank = owner, best_claim = claim, best_parent = node.parent;
            return;
        }
        Py_ssize_t owned_parts = 0;
        description.for_each_edge(index, [&](const Edge& edge) {
            owned_parts += edge.kind == Edge::Part && is_owned[edge.node];
        });
        is_owned[index] = owned_parts > 0;
        // A read-only array that is declared as written is refused, which every rank must see.
        const bool is_refused =
            node.kind == Kind::Array && node.has(kDeclared) && node.has(kDirect);
        if (!(node.is_written() || is_refused) || node.has(kLocal)) return;
        if (node.is_mutable()) {
            if (is_frozen(node) && node.part_count()) return;
            if (node.kind != Kind::Variable && owned_parts && owned_parts >= count_values(node))
                return placement.fixed.push_back(index);
            placement.writes_plain = true;
        } else if (node.kind == Kind::Handle) {
            placement.writes_plain |= node.has(kDirect);
        } else if (node.kind == Kind::Array || node.kind == Kind::Resident) {
            placement.writes_plain |=
                !parent || (parent->kind != Kind::Data && parent->kind != Kind::Future);
        } else {
            placement.writes_plain |=
                is_data || node.kind == Kind::Generator || node.kind == Kind::Foreign;
        }
    };
    if (description.edges.empty()) {
        for (int i = 0; i < description.size(); ++i) leave(i);
    } else {
        description.walk([](int) {}, leave);
    }
    if (placement.writes_plain) placement.rank = kEverywhere;
    return placement;
}

}  // namespace starloom
