#include "array/items.hpp"

#include <algorithm>

#include "array/box.hpp"

namespace starloom::array {
namespace {

constexpr int64_t kShortRow = 8;

template <int kSize>
STARLOOM_VECTORISED void copy_rows(char* to, int64_t to_step, int64_t to_row, const char* from,
                                   int64_t from_step, int64_t from_row, int64_t count,
                                   int64_t rows) {
    using Item = typename ItemOf<kSize>::Type;
    for (; rows > 0; --rows, to += to_row, from += from_row) {
        if (to_step == kSize && from_step == kSize) {
            std::memcpy(to, from, count * kSize);
        } else if (to_step == kSize && from_step == 0) {
            const Item item = *reinterpret_cast<const Item*>(from);
            for (int64_t i = 0; i < count; ++i) reinterpret_cast<Item*>(to)[i] = item;
        } else if (to_step == kSize && from_step == -kSize) {
#pragma GCC ivdep
            for (int64_t i = 0; i < count; ++i)
                reinterpret_cast<Item*>(to)[i] = reinterpret_cast<const Item*>(from)[-i];
        } else {
#pragma GCC unroll 4
            for (int64_t i = 0; i < count; ++i)
                std::memcpy(to + i * to_step, from + i * from_step, kSize);
        }
    }
}

// Four rows of four items of 8 bytes at a time. Returns how many rows it has done.
STARLOOM_VECTORISED int64_t transpose_rows(char* to, int64_t to_row, const char* from,
                                           int64_t from_step, int64_t count, int64_t rows) {
    using Four [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = uint64_t;
    for (int64_t row = 0; row + 4 <= rows; row += 4) {
        for (int64_t i = 0; i < count; i += 4) {
            Four in[4], pairs[4];
            for (int k = 0; k < 4; ++k)
                in[k] = *reinterpret_cast<const Four*>(from + (i + k) * from_step + row * 8);
            for (int k = 0; k < 4; k += 2) {
                pairs[k] = Four{in[k][0], in[k + 1][0], in[k][2], in[k + 1][2]};
                pairs[k + 1] = Four{in[k][1], in[k + 1][1], in[k][3], in[k + 1][3]};
            }
            for (int k = 0; k < 2; ++k) {
                char* out = to + (row + k) * to_row + i * 8;
                *reinterpret_cast<Four*>(out) =
                    Four{pairs[k][0], pairs[k][1], pairs[k + 2][0], pairs[k + 2][1]};
                *reinterpret_cast<Four*>(out + 2 * to_row) =
                    Four{pairs[k][2], pairs[k][3], pairs[k + 2][2], pairs[k + 2][3]};
            }
        }
    }
    return rows / 4 * 4;
}

}  // namespace

void copy_box(char* to, const int64_t* to_strides, const char* from, const int64_t* from_strides,
              const int64_t* extents, int ndim, int item_size) {
    Box<2> box;
    for (int d = 0; d < ndim; ++d) box.add_inner(extents[d], {to_strides[d], from_strides[d]});
    while (box.ndim < 2) box.add_outer_unit();
    if (box.inner().extent < kShortRow) box.put_longest_inside();
    const auto row = box.axes[--box.ndim], rows = box.axes[--box.ndim];
    // A transposition reads each cache line for several rows, so it must not read too many others.
    const bool transposes = rows.strides[1] == item_size && std::abs(row.strides[1]) > kLineBytes;
    const int64_t part = transposes ? 32 : row.extent;
    with_item_size(item_size, [&]<int kSize>() {
        box.for_each([&](const auto& at) {
            for (int64_t i = 0; i < row.extent; i += part) {
                char* const target = to + at[0] + i * row.strides[0];
                const char* const source = from + at[1] + i * row.strides[1];
                const int64_t count = std::min(part, row.extent - i);
                const int64_t done =
                    kSize == 8 && transposes && row.strides[0] == 8 && count % 4 == 0
                        ? transpose_rows(target, rows.strides[0], source, row.strides[1], count,
                                         rows.extent)
                        : 0;
                copy_rows<kSize>(target + done * rows.strides[0], row.strides[0], rows.strides[0],
                                 source + done * rows.strides[1], row.strides[1], rows.strides[1],
                                 count, rows.extent - done);
            }
        });
    });
}

void take(char* to, const char* source, int64_t stride, int64_t length, const char* indices,
          int64_t count, int item_size) {
    with_item_size(item_size, [&]<int kSize>() {
        for (int64_t i = 0; i < count; ++i) {
            const int64_t index = reinterpret_cast<const int64_t*>(indices)[i];
            std::memcpy(to + i * kSize, source + (index + (index < 0) * length) * stride, kSize);
        }
    });
}

}  // namespace starloom::array
