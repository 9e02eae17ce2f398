#include "engine/region_table.hpp"

#include <algorithm>

#include "engine/prefetch.hpp"

namespace starloom {

// A loop uses its tiles in the same order each time round. Following that order spares a large
// table its lookups, and lets the regions that come next be fetched into the cache.
std::pair<Region*, bool> RegionTable::intern(const Layout& layout) {
    if (Region* guess = latest_ ? latest_->next : nullptr; guess && *guess->layout == layout) {
        if (const Region* second = guess->next) {
            for (const Region::Link& link : second->links) prefetch(&link.other->reads, 1);
            if (const Region* third = second->next) {
                prefetch(third->links.begin(), third->links.size() * sizeof(Region::Link));
                // A region's layout lies just before it, in the table's node.
                if (third->next)
                    prefetch(reinterpret_cast<const Layout*>(third->next) - 1,
                             sizeof(Layout) + sizeof(Region));
            }
        }
        return {latest_ = guess, false};
    }
    auto [entry, is_new] = regions_.try_emplace(layout);
    Region& region = entry->second;
    if (is_new) region.layout = &entry->first;
    if (latest_ && regions_.size() > kCached) {
        if (latest_->next) latest_->next->previous = nullptr;
        if (region.previous) region.previous->next = nullptr;
        latest_->next = &region;
        region.previous = latest_;
    }
    return {latest_ = &region, is_new};
}

void RegionTable::look_up(std::span<const Access> accesses, Found& found) {
    const std::lock_guard guard(mutex_);
    found.retirements = retirements_;
    for (const Access& access : accesses) {
        Region* region = find(access.layout);
        found.regions.push_back(region);
        if (!region) continue;
        prefetch(region, sizeof(Region));
        if (region->links.size() > kCrowd) continue;
        for (const Region::Link& link : region->links) prefetch(&link.other->reads, 1);
    }
}

Region& RegionTable::use(const Layout& layout, bool writing, Region* known) {
    if (known && (known->written || !writing) && known->links.size() <= kCrowd) {
        ++known->users;
        known->recently_used = true;
        return *known;
    }
    const auto guard = lock_to_change();
    if (regions_.size() >= sweep_at_) sweep();
    const auto [found, is_new] = intern(layout);
    Region& region = *found;
    ++region.users;
    region.recently_used = !is_new;
    if (layout.kind == Layout::Kind::Identity) return region;
    if (is_new)
        region.bytes = std::min(layout.run_count(), layout.extent() / layout.run) * layout.run;

    if (region.links.size() > kCrowd) retire_idle_neighbours(region);
    if (is_new) link_to_overlaps(region, written_);
    if (writing && !region.written) {
        if (!is_new) only_read_.erase(region);
        link_to_overlaps(region, only_read_);
        region.written = true;
        written_.insert(region);
    } else if (is_new) {
        only_read_.insert(region);
    }
    return region;
}

Region* RegionTable::find(const Layout& layout) {
    auto entry = regions_.find(layout);
    return entry == regions_.end() ? nullptr : &entry->second;
}

std::vector<Region*> RegionTable::overlapping(const Layout& memory) const {
    std::vector<Region*> found;
    only_read_.find_overlaps(memory, found);
    written_.find_overlaps(memory, found);
    return found;
}

void RegionTable::forget(const Layout& memory, const std::function<void(Region&)>& visit) {
    const auto guard = lock_to_change();
    std::vector<Region*> found;
    if (Region* whole = find(memory); whole && whole->written) {  // it is linked to all the others
        found.push_back(whole);
        for (const Region::Link& link : whole->links) found.push_back(link.other);
    } else {
        found = overlapping(memory);
    }
    for (Region* region : found) {
        visit(*region);
        if (region->idle()) retire(*region);
    }
}

void RegionTable::link_to_overlaps(Region& region, const RegionIndex& index) {
    scratch_.clear();
    index.find_overlaps(*region.layout, scratch_);
    for (Region* other : scratch_) {
        if (scratch_.size() > kCrowd && other->idle()) {
            retire(*other);
            continue;
        }
        region.links.push_back({other, other->links.size()});
        other->links.push_back({&region, region.links.size() - 1});
    }
}

void RegionTable::retire_idle_neighbours(Region& region) {
    // Backwards, because retiring a neighbour moves the last link into its place.
    for (uint32_t i = region.links.size(); i-- > 0;) {
        if (region.links[i].other->idle()) retire(*region.links[i].other);
    }
}

void RegionTable::retire(Region& region) {
    for (const Region::Link& link : region.links) {
        auto& theirs = link.other->links;
        Region::Link moved = theirs.back();
        theirs[link.mirror] = moved;
        moved.other->links[moved.mirror].mirror = link.mirror;
        theirs.pop_back();
    }
    if (region.previous) region.previous->next = nullptr;
    if (region.next) region.next->previous = nullptr;
    if (latest_ == &region) latest_ = nullptr;
    const Layout layout = *region.layout;
    if (layout.kind != Layout::Kind::Identity) {
        (region.written ? written_ : only_read_).erase(region);
    }
    regions_.erase(layout);
    ++retirements_;
}

// A region that was used only once is usually a temporary array, and goes. But a strided one is a
// tile of a larger array, to which a loop is likely to come back.
void RegionTable::sweep() {
    const bool keeps_tiles = regions_.size() < kMostTiles;
    for (auto entry = regions_.begin(); entry != regions_.end();) {
        Region& region = (entry++)->second;
        if (region.idle() && !region.recently_used && !(keeps_tiles && region.layout->axis_count)) {
            retire(region);
        } else {
            region.recently_used = false;
        }
    }
    sweep_at_ = regions_.size() + std::max(kSweepInterval, regions_.size() / 2);
}

}  // namespace starloom
