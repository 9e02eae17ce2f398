// A set of bytes, as ranges that neither overlap nor touch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace starloom::array {

struct Range {
    int64_t begin, end;
    int64_t size() const { return end - begin; }
};

class Ranges {
  public:
    bool empty() const { return ranges_.empty(); }
    void clear() { ranges_.clear(); }

    void add(Range range) {
        const auto first = std::ranges::lower_bound(ranges_, range.begin, {}, &Range::end);
        const auto last = std::ranges::upper_bound(ranges_, range.end, {}, &Range::begin);
        if (first < last)
            range = {std::min(range.begin, first->begin), std::max(range.end, last[-1].end)};
        ranges_.insert(ranges_.erase(first, last), range);
    }

    void remove(Range range) {
        const auto first = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end);
        const auto last = std::ranges::lower_bound(ranges_, range.end, {}, &Range::begin);
        if (first >= last) return;
        const Range before{first->begin, range.begin}, after{range.end, last[-1].end};
        auto place = ranges_.erase(first, last);
        if (after.size() > 0) place = ranges_.insert(place, after);
        if (before.size() > 0) ranges_.insert(place, before);
    }

    std::vector<Range> within(Range range) const {
        std::vector<Range> parts;
        for (auto at = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end);
             at != ranges_.end() && at->begin < range.end; ++at)
            parts.push_back({std::max(at->begin, range.begin), std::min(at->end, range.end)});
        return parts;
    }

  private:
    std::vector<Range> ranges_;  // in order
};

}  // namespace starloom::array
