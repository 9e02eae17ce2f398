#include "engine/region_table.hpp"

#include <algorithm>

namespace starloom {

Region& RegionTable::use(const Layout& layout, bool writing) {
    if (regions_.size() >= sweep_at_) sweep();
    auto [entry, is_new] = regions_.try_emplace(layout);
    Region& region = entry->second;
    ++region.users;
    region.recently_used = !is_new;
    if (is_new) region.layout = &entry->first;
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
    const Layout layout = *region.layout;
    if (layout.kind != Layout::Kind::Identity) {
        (region.written ? written_ : only_read_).erase(region);
    }
    regions_.erase(layout);
}

void RegionTable::sweep() {
    for (auto entry = regions_.begin(); entry != regions_.end();) {
        Region& region = (entry++)->second;
        if (region.idle() && !region.recently_used) {
            retire(region);
        } else {
            region.recently_used = false;
        }
    }
    sweep_at_ = regions_.size() + std::max(kSweepInterval, regions_.size() / 2);
}

}  // namespace starloom
