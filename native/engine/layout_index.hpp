#pragma once

#include <bit>
#include <compare>
#include <map>
#include <set>
#include <vector>

#include "engine/layout.hpp"

namespace starloom {

// Finds the items whose `layout` overlaps a given one.
//
// Byte ranges alone are a poor filter: every column of a matrix spans every other. So items are
// sorted into lanes of similar size and equal pitch (outermost stride). Within a lane they are
// ordered by band (address divided by the lane's size) and then by column (address modulo the
// pitch), and a query visits only the bands and columns that it can reach.
template <class Item>
class LayoutIndex {
  public:
    void insert(Item& item) {
        Lane lane = lane_of(*item.layout);
        lanes_[lane].insert(place_of(item, lane));
    }

    void erase(Item& item) {
        auto lane = lanes_.find(lane_of(*item.layout));
        lane->second.erase(place_of(item, lane->first));
        if (lane->second.empty()) lanes_.erase(lane);
    }

    // Calls `visit` for each until it returns true; returns whether it did.
    template <class Visit>
    bool any_overlap(const Layout& layout, Visit&& visit) const {
        for (const auto& entry : lanes_) {
            const Lane& lane = entry.first;
            auto search = [&](int64_t first, int64_t end) {
                return search_columns(layout, lane, entry.second, first, end, visit);
            };
            // An item that starts up to its own width to the left can still reach the layout.
            const int64_t margin = (int64_t{1} << lane.width_bits) - 1;
            const int64_t span = margin + width(layout, lane.pitch);
            if (span >= lane.pitch) {
                if (search(0, lane.pitch)) return true;
                continue;
            }
            const int64_t first = (layout.start % lane.pitch - margin + lane.pitch) % lane.pitch;
            if (search(first, first + span)) return true;
            if (first + span > lane.pitch && search(0, first + span - lane.pitch)) return true;
        }
        return false;
    }

    void find_overlaps(const Layout& layout, std::vector<Item*>& found) const {
        any_overlap(layout, [&](Item& item) { return found.push_back(&item), false; });
    }

  private:
    struct Lane {
        int64_t pitch;  // 1 when columns tell nothing
        int extent_bits;
        int width_bits;
        auto operator<=>(const Lane&) const = default;
    };
    struct Place {
        int64_t band;
        int64_t column;
        Item* item;
        auto operator<=>(const Place&) const = default;
    };

    static int bits_to_hold(int64_t size) {
        return static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1)));
    }

    // How many columns a layout spans when memory is folded into rows of `pitch` bytes.
    static int64_t width(const Layout& layout, int64_t pitch) {
        int64_t total = layout.run;
        for (int i = 0; i < layout.axis_count; ++i) {
            total += (layout.axes[i].count - 1) * (layout.axes[i].stride % pitch);
        }
        return total;
    }

    static Lane lane_of(const Layout& layout) {
        int extent_bits = bits_to_hold(layout.extent());
        if (layout.axis_count == 0) return {1, extent_bits, 0};
        int64_t pitch = layout.axes[layout.axis_count - 1].stride;
        return {pitch, extent_bits, bits_to_hold(width(layout, pitch))};
    }

    static Place place_of(Item& item, const Lane& lane) {
        int64_t start = item.layout->start;
        return {start >> lane.extent_bits, start % lane.pitch, &item};
    }

    // Where the first of the layout's rows begins that ends beyond `address`.
    static int64_t row_reaching(const Layout& layout, int64_t address) {
        if (layout.axis_count == 0) return layout.start;
        const Layout::Axis& rows = layout.axes[layout.axis_count - 1];
        const int64_t beyond_first = address - (layout.end() - (rows.count - 1) * rows.stride);
        return layout.start + (beyond_first < 0 ? 0 : beyond_first / rows.stride + 1) * rows.stride;
    }

    template <class Visit>
    static bool search_columns(const Layout& layout, const Lane& lane,
                               const std::set<Place>& places, int64_t first, int64_t end,
                               Visit& visit) {
        auto band_before = [&](int64_t address) { return (address >> lane.extent_bits) - 1; };
        const int64_t last_band = (layout.end() - 1) >> lane.extent_bits;
        auto place = places.lower_bound({band_before(layout.start), first, nullptr});
        while (place != places.end() && place->band <= last_band) {
            if (place->column < first) {
                place = places.lower_bound({place->band, first, nullptr});
            } else if (place->column >= end) {
                place = places.lower_bound({place->band + 1, first, nullptr});
            } else if (overlap(layout, *place->item->layout)) {
                if (visit(*place++->item)) return true;
            } else {
                // Any number of small items may lie between two rows.
                const int64_t band =
                    band_before(row_reaching(layout, place->band << lane.extent_bits));
                place = band > place->band ? places.lower_bound({band, first, nullptr}) : ++place;
            }
        }
        return false;
    }

    std::map<Lane, std::set<Place>> lanes_;
};

}  // namespace starloom
