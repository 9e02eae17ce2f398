#pragma once

#include <functional>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/region_index.hpp"

namespace starloom {

// Interns layouts, so that a view seen before costs one lookup and its overlaps are found once.
// An idle region has no state, so it does not matter if its memory is freed and reused.
class RegionTable {
  public:
    // The regions of some accesses, each null if it is new.
    struct Found {
        SmallVector<Region*, 8> regions;
        uint64_t retirements = 0;
    };

    // Only a shared table allows `look_up`, which alone needs no lock of the caller's. It brings
    // the regions into the cache, and spares `use` its search.
    explicit RegionTable(bool is_shared = false) : is_shared_(is_shared) {}
    void look_up(std::span<const Access> accesses, Found& found);
    Region* still_there(const Found& found, size_t index) const {
        return found.retirements == retirements_ ? found.regions[index] : nullptr;
    }

    // Adds a user to the layout's region, and links it to all that could conflict with that use.
    Region& use(const Layout& layout, bool writing, Region* known = nullptr);
    Region* find(const Layout& layout);
    std::vector<Region*> overlapping(const Layout& memory) const;
    // Visits the regions in memory that is being freed, and retires those that are idle by then.
    void forget(const Layout& memory, const std::function<void(Region&)>& visit);
    size_t size() const { return regions_.size(); }

  private:
    static constexpr size_t kSweepInterval = 4096;
    static constexpr size_t kMostTiles = 48 << 10;
    static constexpr size_t kCached = 256;  // a table this small is in the cache anyway
    // Beyond this many neighbours, dropping the idle ones is cheaper than walking past them.
    static constexpr size_t kCrowd = 32;

    std::unique_lock<std::mutex> lock_to_change() {
        return is_shared_ ? std::unique_lock(mutex_) : std::unique_lock<std::mutex>();
    }
    std::pair<Region*, bool> intern(const Layout& layout);
    void link_to_overlaps(Region& region, const RegionIndex& index);
    void retire_idle_neighbours(Region& region);
    void retire(Region& region);
    void sweep();

    std::unordered_map<Layout, Region, LayoutHash> regions_;
    RegionIndex only_read_;
    RegionIndex written_;
    std::vector<Region*> scratch_;
    Region* latest_ = nullptr;
    size_t sweep_at_ = kSweepInterval;
    uint64_t retirements_ = 0;
    const bool is_shared_;
    std::mutex mutex_;  // a change to the set of regions, or to their links, needs it as well
};

}  // namespace starloom
