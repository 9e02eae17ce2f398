// Which host views have a copy on some device. The copies themselves are managed in Python, in
// starloom.memory; this index lets any worker ask about overlaps without the GIL.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "engine/region_index.hpp"

namespace starloom {

class Directory {
  public:
    using Id = uint64_t;

    Id add(const Layout& layout) {
        std::lock_guard guard(mutex_);
        Entry& entry = entries_[++last_id_];
        entry.id = last_id_;
        entry.own_layout = layout;
        entry.layout = &entry.own_layout;
        index_.insert(entry);
        ++size_;
        return entry.id;
    }

    void remove(Id id) {
        std::lock_guard guard(mutex_);
        index_.erase(entries_.at(id));
        entries_.erase(id);
        --size_;
    }

    Layout layout_of(Id id) {
        std::lock_guard guard(mutex_);
        return entries_.at(id).own_layout;
    }

    bool empty() const { return size_ == 0; }

    std::vector<Id> overlapping(const Layout& layout) {
        if (empty() || layout.empty()) return {};
        std::lock_guard guard(mutex_);
        std::vector<Region*> found;
        index_.find_overlaps(layout, found);
        std::vector<Id> ids;
        for (Region* region : found) ids.push_back(static_cast<Entry*>(region)->id);
        return ids;
    }

  private:
    struct Entry : Region {
        Id id;
        Layout own_layout;
    };

    std::mutex mutex_;
    std::unordered_map<Id, Entry> entries_;
    RegionIndex index_;
    std::atomic<size_t> size_{0};
    Id last_id_ = 0;
};

}  // namespace starloom
