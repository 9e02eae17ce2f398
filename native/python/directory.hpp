// Which host views have a copy on some device. The copies themselves are managed in Python, in
// starloom.memory; this index lets any worker ask about overlaps without the GIL.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/layout_index.hpp"

namespace starloom {

class Directory {
  public:
    using Id = uint64_t;

    Id add(const Layout& layout) {
        std::lock_guard guard(mutex_);
        const Id id = ++last_id_;
        index_.insert(entries_[id] = {layout, id});
        ++size_;
        return id;
    }

    void remove(Id id) {
        std::lock_guard guard(mutex_);
        index_.erase(entries_.at(id));
        entries_.erase(id);
        --size_;
    }

    Layout layout_of(Id id) {
        std::lock_guard guard(mutex_);
        return *entries_.at(id).layout;
    }

    bool empty() const { return size_ == 0; }

    std::vector<Id> overlapping(const Layout& layout) {
        if (empty() || layout.empty()) return {};
        std::lock_guard guard(mutex_);
        std::vector<Id> ids;
        index_.any_overlap(layout, [&](Entry& entry) { return ids.push_back(entry.id), false; });
        return ids;
    }

  private:
    struct Entry {
        std::optional<Layout> layout;
        Id id;
    };

    std::mutex mutex_;
    std::unordered_map<Id, Entry> entries_;
    LayoutIndex<Entry> index_;
    std::atomic<size_t> size_{0};
    Id last_id_ = 0;
};

}  // namespace starloom
