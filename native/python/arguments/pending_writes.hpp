// What unfinished tasks may do to the lists, objects and variables that they write.
//
// A call on such a holder is ordered by what that held last, and opened again when it starts. See
// moved_data.hpp for what happens if it holds something new by then.
#pragma once

#include <span>
#include <unordered_map>

#include "python/arguments/description.hpp"

namespace starloom {

class PendingWrites {
  public:
    // Null unless an unfinished task writes it.
    nb::object last_parts(const void* key) const {
        auto entry = holders_.empty() ? holders_.end() : holders_.find(key);
        return entry != holders_.end() && entry->second.writers ? entry->second.parts
                                                                : nb::object();
    }
    bool has_variables() const { return variables_; }

    // Counts the holders that a task writes or will read late, except those of `counted`.
    void add(Description& description, const Description* counted = nullptr) {
        add({description.nodes.begin(), description.nodes.size()}, counted);
    }
    void add(std::span<Node> nodes, const Description* counted = nullptr) {
        for (Node& node : nodes) {
            if (!node.is_mutable() || !node.parts) continue;
            const bool is_written = node.is_written();
            if (!(is_written || node.has(kLate)) || (counted && counted->find(node.key()) >= 0))
                continue;
            Holder& holder = holder_of(node.key());
            if (!holder.parts) holder.parts = nb::borrow(node.parts);
            ++holder.users;
            holder.writers += is_written;
            variables_ += node.kind == Kind::Variable;
            node.flags |= kCounted;
        }
    }

    void remove(Description& description) {
        if (!description.is_flat) remove({description.nodes.begin(), description.nodes.size()});
    }
    void remove(std::span<Node> nodes) {
        SmallVector<PyObject*, 8> dropped;  // last, since that may run any code
        for (Node& node : nodes) {
            if (!node.has(kCounted)) continue;
            node.flags &= ~kCounted;
            auto entry = holders_.find(node.key());
            Holder& holder = entry->second;
            variables_ -= node.kind == Kind::Variable;
            if (!(holder.writers -= node.is_written()))
                dropped.push_back(holder.parts.release().ptr());
            if (!--holder.users) spare_ = holders_.extract(entry);
        }
        for (PyObject* parts : dropped) Py_XDECREF(parts);
    }

    void update(const Node& holder, nb::object parts) {
        if (auto entry = holders_.find(holder.key()); entry != holders_.end())
            std::swap(entry->second.parts, parts);
    }

    // For a holder of a running task: whether other unfinished tasks use it, and write it.
    std::pair<bool, bool> other_users(const Node& holder) const {
        auto entry = holders_.find(holder.key());
        if (entry == holders_.end()) return {false, false};
        return {entry->second.users > 1, entry->second.writers > 1};
    }

  private:
    struct Holder {
        nb::object parts;
        int writers = 0;
        int users = 0;
    };

    using Holders = std::unordered_map<const void*, Holder>;

    Holder& holder_of(const void* key) {
        if (!spare_ || holders_.contains(key)) return holders_[key];
        spare_.key() = key;
        return holders_.insert(std::move(spare_)).position->second;
    }

    // Guarded by the GIL.
    Holders holders_;
    Holders::node_type spare_;  // an empty one, which saves an allocation
    int variables_ = 0;
};

}  // namespace starloom
