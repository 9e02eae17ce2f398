#pragma once

#include <compare>
#include <map>
#include <set>
#include <vector>

#include "engine/region.hpp"

namespace starloom {

// Finds the regions that overlap a layout.
//
// Byte ranges alone are a poor filter: every column of a matrix spans every other. So regions are
// sorted into lanes of similar size and equal pitch (outermost stride). Within a lane they are
// ordered by band (address divided by the lane's size) and then by column (address modulo the
// pitch), and a query visits only the bands and columns that it can reach.
class RegionIndex {
  public:
    void insert(Region& region);
    void erase(Region& region);
    void find_overlaps(const Layout& layout, std::vector<Region*>& found) const;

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
        Region* region;
        auto operator<=>(const Place&) const = default;
    };

    static Lane lane_of(const Layout& layout);
    static Place place_of(Region& region, const Lane& lane);

    std::map<Lane, std::set<Place>> lanes_;
};

}  // namespace starloom
