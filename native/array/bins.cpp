#include "array/bins.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "array/items.hpp"

namespace starloom::array {

STARLOOM_VECTORISED [[gnu::optimize("no-trapping-math")]] void add_to_bins(
    std::span<const double> values, const double* weights, std::span<const double> edges,
    double* totals) {
    constexpr size_t kAtOnce = 256;
    const int last = edges.size() - 2;
    const double low = edges.front(), high = edges.back(), scale = (last + 1) / (high - low);
    // In bins: how far rounding may have moved an edge, or a value's place.
    const double doubt = 16 * DBL_EPSILON * std::max(std::abs(low), std::abs(high)) * scale +
                         16 * DBL_TRUE_MIN * scale * (last + 1);
    for (size_t start = 0; start < values.size(); start += kAtOnce) {
        const size_t count = std::min(kAtOnce, values.size() - start);
        const double* some = values.data() + start;
        int guesses[kAtOnce];
        for (size_t i = 0; i < count; ++i) {
            const double place = (some[i] - low) * scale, bin = std::floor(place);
            const bool is_sure =
                (place - bin > doubt) & (place - bin < 1 - doubt) & (bin >= 0) & (bin <= last);
            guesses[i] = is_sure ? bin : -1.0;
        }
        for (size_t i = 0; i < count; ++i) {
            const double value = some[i];
            int bin = guesses[i];
            if (bin < 0) [[unlikely]] {
                if (!(low <= value && value <= high)) continue;
                bin = std::upper_bound(&edges[1], &edges[last + 1], value) - &edges[1];
            }
            totals[bin] += weights ? weights[start + i] : 1;
        }
    }
}

}  // namespace starloom::array
