#include "engine/region_index.hpp"

#include <bit>

namespace starloom {
namespace {

int bits_to_hold(int64_t size) {
    return static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1)));
}

// How many columns a layout spans when memory is folded into rows of `pitch` bytes.
int64_t width(const Layout& layout, int64_t pitch) {
    int64_t total = layout.run;
    for (int i = 0; i < layout.axis_count; ++i) {
        total += (layout.axes[i].count - 1) * (layout.axes[i].stride % pitch);
    }
    return total;
}

}  // namespace

RegionIndex::Lane RegionIndex::lane_of(const Layout& layout) {
    int extent_bits = bits_to_hold(layout.extent());
    if (layout.axis_count == 0) return {1, extent_bits, 0};
    int64_t pitch = layout.axes[layout.axis_count - 1].stride;
    return {pitch, extent_bits, bits_to_hold(width(layout, pitch))};
}

RegionIndex::Place RegionIndex::place_of(Region& region, const Lane& lane) {
    int64_t start = region.layout->start;
    return {start >> lane.extent_bits, start % lane.pitch, &region};
}

void RegionIndex::insert(Region& region) {
    Lane lane = lane_of(*region.layout);
    lanes_[lane].insert(place_of(region, lane));
}

void RegionIndex::erase(Region& region) {
    auto lane = lanes_.find(lane_of(*region.layout));
    lane->second.erase(place_of(region, lane->first));
    if (lane->second.empty()) lanes_.erase(lane);
}

void RegionIndex::find_overlaps(const Layout& layout, std::vector<Region*>& found) const {
    const int64_t last_byte = layout.end() - 1;
    for (const auto& entry : lanes_) {
        const Lane& lane = entry.first;
        const std::set<Place>& places = entry.second;
        const int64_t first_band = (layout.start >> lane.extent_bits) - 1;
        const int64_t last_band = last_byte >> lane.extent_bits;

        auto search_columns = [&](int64_t first, int64_t end) {
            auto place = places.lower_bound({first_band, first, nullptr});
            while (place != places.end() && place->band <= last_band) {
                if (place->column < first) {
                    place = places.lower_bound({place->band, first, nullptr});
                } else if (place->column >= end) {
                    place = places.lower_bound({place->band + 1, first, nullptr});
                } else {
                    if (overlap(layout, *place->region->layout)) found.push_back(place->region);
                    ++place;
                }
            }
        };

        // A region that starts up to its own width to the left can still reach the layout.
        const int64_t margin = (int64_t{1} << lane.width_bits) - 1;
        const int64_t span = margin + width(layout, lane.pitch);
        if (span >= lane.pitch) {
            search_columns(0, lane.pitch);
            continue;
        }
        const int64_t first = (layout.start % lane.pitch - margin + lane.pitch) % lane.pitch;
        search_columns(first, first + span);
        if (first + span > lane.pitch) search_columns(0, first + span - lane.pitch);
    }
}

}  // namespace starloom
