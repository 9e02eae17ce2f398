#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "engine/region_index.hpp"

namespace starloom {

// Interns layouts, so that a view seen before costs one lookup and its overlaps are found once.
// An idle region has no state, so it does not matter if its memory is freed and reused.
class RegionTable {
  public:
    // Adds a user to the layout's region, and links it to all that could conflict with that use.
    Region& use(const Layout& layout, bool writing);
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
};

}  // namespace starloom
