#include "python/arguments/pending_writes.hpp"

namespace starloom {

void PendingWrites::add(Description& description, const Description* counted) {
    for (Node& node : description.nodes) {
        if (!node.is_mutable() || !node.parts) continue;
        const bool is_written = node.is_written();
        if (!(is_written || node.has(kLate)) || (counted && counted->find(node.key()) >= 0))
            continue;
        Holder& holder = holders_[node.key()];
        if (!holder.parts) holder.parts = nb::borrow(node.parts);
        ++holder.users;
        holder.writers += is_written;
        variables_ += node.kind == Kind::Variable;
        node.flags |= kCounted;
    }
}

void PendingWrites::remove(Description& description) {
    if (description.is_flat) return;
    std::vector<nb::object> dropped;  // last, since that may run any code
    for (Node& node : description.nodes) {
        if (!node.has(kCounted)) continue;
        node.flags &= ~kCounted;
        auto entry = holders_.find(node.key());
        Holder& holder = entry->second;
        variables_ -= node.kind == Kind::Variable;
        if (!(holder.writers -= node.is_written())) dropped.push_back(std::move(holder.parts));
        if (!--holder.users) holders_.erase(entry);
    }
}

void PendingWrites::update(const Node& holder, nb::object parts) {
    if (auto entry = holders_.find(holder.key()); entry != holders_.end())
        std::swap(entry->second.parts, parts);
}

std::pair<bool, bool> PendingWrites::other_users(const Node& holder) const {
    auto entry = holders_.find(holder.key());
    if (entry == holders_.end()) return {false, false};
    return {entry->second.users > 1, entry->second.writers > 1};
}

std::vector<PendingWrites::Stray*> PendingWrites::strays_at(const Node& node) {
    std::vector<Stray*> found;
    if (node.array()) {
        for (Directory::Id id : memory_.overlapping(layout_of(node.array())))
            found.push_back(by_memory_.at(id));
    } else if (auto stray = strays_.find(node.object); stray != strays_.end()) {
        found.push_back(&stray->second);
    }
    return found;
}

bool PendingWrites::is_stray(const Node& node, const Description& call) {
    // Reading a holder does not order the call after that holder's other readers. Nor does an
    // update that commutes with theirs, unless that is all that the call does here.
    const bool must_write = node.is_written() && node.kind != Kind::Generator;
    auto is_missing = [&](const void* holder) {
        const int at = call.find(holder);
        if (at < 0) return true;
        const Mode mode = call.nodes[at].mode;
        return (must_write && !writes(mode)) || (mode == Mode::Commute && node.mode != mode);
    };
    return std::ranges::any_of(strays_at(node), [&](const Stray* stray) {
        return (stray->may_be_written || node.is_written()) &&
               std::ranges::any_of(stray->holders, is_missing);
    });
}

std::vector<const void*> PendingWrites::holders_of(const Node& node) {
    std::vector<const void*> holders;
    for (const Stray* stray : strays_at(node))
        holders.insert(holders.end(), stray->holders.begin(), stray->holders.end());
    return holders;
}

template <class Test>
void PendingWrites::drop_strays(Test&& test) {
    std::vector<nb::object> dropped;
    std::erase_if(strays_, [&](auto& entry) {
        if (!test(entry.second)) return false;
        if (by_memory_.erase(entry.second.memory)) memory_.remove(entry.second.memory);
        dropped.push_back(std::move(const_cast<Stray&>(entry.second).object));
        return true;
    });
}

// A stray is kept alive so that nothing else gets its address, but only while others keep it too.
void PendingWrites::add_stray(const Node& node, Stray stray) {
    for (PyObject* object : {node.owner(), node.object}) {
        const uint64_t lent_until = object == node.object ? stray.lent_until : 0;
        if (object != node.owner() && !lent_until) continue;
        Stray& known = strays_[object];
        known.object = nb::borrow(object);
        if (node.array() && object == node.owner() && !known.memory) {
            const Layout layout =
                layout_of(node.kind == Kind::Array ? as_array(object) : node.array());
            if (!layout.empty()) by_memory_.emplace(known.memory = memory_.add(layout), &known);
        }
        known.may_be_written |= stray.may_be_written;
        known.lent_until = std::max(known.lent_until, lent_until);
        known.known_from = stray.known_from;
        for (const void* holder : stray.holders) {
            if (!std::ranges::count(known.holders, holder)) known.holders.push_back(holder);
        }
    }
    weight_ += 1 + (node.kind == Kind::Array ? PyArray_NBYTES(node.array()) >> 10 : 0);
    if (weight_ < strays_.size() / 2) return;
    weight_ = 0;
    drop_strays([](const Stray& old) {
        // The end of an array that only borrows its memory says nothing about that memory.
        PyArrayObject* array = as_array(old.object);
        const bool borrows = array ? !PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA) : old.memory != 0;
        return !borrows && Py_REFCNT(old.object.ptr()) == 1;
    });
}

void PendingWrites::forget_strays(uint64_t sequence) {
    if (has_strays()) drop_strays([&](const Stray& old) { return old.known_from <= sequence; });
}

}  // namespace starloom
