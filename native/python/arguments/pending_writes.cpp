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

}  // namespace starloom
