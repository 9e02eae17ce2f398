#include "array/streaming.hpp"

#include <numeric>
#include <tuple>

namespace starloom::array {

Streaming::Streaming(DeviceCode& code)
    : code_(&code),
      rows_(code.words[DeviceCode::kLength]),
      side_(code.words[DeviceCode::kSide]),
      boxes_(code.words[DeviceCode::kBoxes]),
      along_(code.words[DeviceCode::kAlong]),
      at_once_(along_) {}

std::optional<Streaming> Streaming::of(DeviceCode& code, int64_t most_bytes) {
    if (!code.is_divisible) return {};
    // Two such views have separate copies, and one's gaps would overwrite the other's results.
    for (size_t i = 0; i < code.pointers.size(); ++i) {
        for (size_t j = 0; j < i && code.touches[i].writes; ++j) {
            const DeviceCode::Pointer &a = code.pointers[i], &b = code.pointers[j];
            if (code.touches[j].writes && a.memory == b.memory && a.stride != b.stride) return {};
        }
    }
    Streaming streaming(code);
    while (streaming.next().bytes > most_bytes) {
        if (streaming.at_once_ == 1) return {};
        streaming.at_once_ = divide_up(streaming.at_once_, 2);
    }
    return streaming;
}

// Views that overlap and advance together, as those of a stencil do, share their bytes.
Streaming::Piece Streaming::next() const {
    constexpr int64_t kAlignment = 256;
    const std::vector<DeviceCode::Pointer>& pointers = code_->pointers;
    Piece piece{.rows = rows_of_next()};
    std::vector<Range> ranges;
    for (size_t i = 0; i < pointers.size(); ++i) {
        const auto [memory, offset, stride, is_by_box] = pointers[i];
        const int64_t before = is_by_box ? done_ : done_ * side_;
        const int64_t after = (is_by_box ? along_ - boxes_of_next() : rows_ - piece.rows) - before;
        const auto [begin, end] = code_->touches[i].range;
        ranges.push_back(stride > 0 ? Range{begin + before * stride, end - after * stride}
                                    : Range{begin - after * stride, end + before * stride});
        piece.offsets.push_back(offset + before * stride);
    }

    auto kind = [&](size_t i) {
        return std::tuple(reinterpret_cast<uintptr_t>(pointers[i].memory), pointers[i].stride,
                          pointers[i].is_by_box);
    };
    std::vector<size_t> order(pointers.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t i) { return std::pair(kind(i), ranges[i].begin); });
    int64_t used = 0;
    for (auto at = order.begin(); at != order.end();) {
        const size_t first = *at;
        Range all = ranges[first];
        const int64_t shift = (divide_up(used, kAlignment) - all.begin / kAlignment) * kAlignment;
        Ranges needed, written;
        for (; at != order.end() && kind(*at) == kind(first) && ranges[*at].begin <= all.end;
             ++at) {
            all.end = std::max(all.end, ranges[*at].end);
            if (code_->touches[*at].needs_values) needed.add(ranges[*at]);
            if (code_->touches[*at].writes) written.add(ranges[*at]);
            piece.offsets[*at] += shift;
        }
        Memory* memory = pointers[first].memory;
        for (Range part : needed.within(all))
            piece.uploads.push_back({memory, part, part.begin + shift});
        for (Range part : written.within(all))
            piece.downloads.push_back({memory, part, part.begin + shift});
        used = all.end + shift;
        piece.bytes += all.size();
    }
    piece.bytes += 2 * kAlignment * pointers.size();
    return piece;
}

void Streaming::advance() {
    code_->words[DeviceCode::kLength] = rows_of_next();
    code_->set_boxes(boxes_ / along_ * boxes_of_next());
    done_ += boxes_of_next();
}

}  // namespace starloom::array
