#include "array/items.hpp"

#include <algorithm>

#include "array/box.hpp"
#include "array/x86.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace starloom::array {
namespace {

constexpr int64_t kShortRow = 8;
constexpr int64_t kCacheLineBytes = 64;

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

// Masks mostly have long runs, which it takes eight at a time. Elsewhere it avoids branches by
// also visiting elements that are not chosen, with the position of the next one that is.
template <class Visit>
void for_each_chosen(const char* mask, int64_t count, int64_t chosen, Visit&& visit) {
    constexpr uint64_t kAllTrue = 0x0101010101010101;
    for (int64_t i = 0, done = 0; done < chosen && i < count;) {
        uint64_t eight = 1;
        if (i + 8 <= count) std::memcpy(&eight, mask + i, 8);
        if (!eight) {
            i += 8;
        } else if (eight == kAllTrue && done + 8 <= chosen) {
            visit(i, done, std::integral_constant<int, 8>());
            done += 8, i += 8;
        } else {
            for (const int64_t end = std::min(i + 8, count); i < end && done < chosen;
                 done += mask[i++] != 0)
                visit(i, done, std::integral_constant<int, 1>());
        }
    }
}

#ifdef __x86_64__
// An item is `kWords` words of 4 bytes.
template <int kWords, bool kCompresses>
[[gnu::target("avx512f,avx512bw,bmi2,popcnt")]] void move_chosen(char* to, const char* from,
                                                                 const char* mask, int64_t count,
                                                                 int64_t chosen) {
    constexpr int kItems = 16 / kWords;
    constexpr unsigned kEach = (1 << kWords) - 1, kFirstWords = 0xffff / kEach;
    for (int64_t i = 0, done = 0; i < count && done < chosen; i += 64) {
        const __m512i bytes =
            _mm512_maskz_loadu_epi8(_bzhi_u64(-1, std::min<int64_t>(count - i, 64)), mask + i);
        uint64_t bits = _pdep_u64(_bzhi_u64(-1, std::min<int64_t>(chosen - done, 64)),
                                  _mm512_test_epi8_mask(bytes, bytes));
        if (!~bits) {
            std::memcpy(to + (kCompresses ? done : i) * 4 * kWords,
                        from + (kCompresses ? i : done) * 4 * kWords, 64 * 4 * kWords);
            done += 64, bits = 0;
        }
        for (int64_t at = i; bits; bits >>= kItems, at += kItems) {
            const __mmask16 spread = _pdep_u32(bits, kFirstWords) * kEach;
            const int words = _mm_popcnt_u32(spread);
            const __mmask16 packed = _bzhi_u32(-1, words);
            const __m512i in = _mm512_maskz_loadu_epi32(
                kCompresses ? spread : packed, from + (kCompresses ? at : done) * 4 * kWords);
            if constexpr (kCompresses) {
                _mm512_mask_storeu_epi32(to + done * 4 * kWords, packed,
                                         _mm512_maskz_compress_epi32(spread, in));
            } else {
                _mm512_mask_storeu_epi32(to + at * 4 * kWords, spread,
                                         _mm512_maskz_expand_epi32(spread, in));
            }
            done += words / kWords;
        }
    }
}
#endif

template <int kSize, bool kCompresses>
void move_chosen_items(char* to, const char* from, const char* mask, int64_t count,
                       int64_t chosen) {
#ifdef __x86_64__
    if constexpr (kSize >= 4) {
        if (vector_bytes() == 64)
            return move_chosen<kSize / 4, kCompresses>(to, from, mask, count, chosen);
    }
#endif
    for_each_chosen(mask, count, chosen, [&](int64_t i, int64_t done, auto items) {
        std::memcpy(to + (kCompresses ? done : i) * kSize, from + (kCompresses ? i : done) * kSize,
                    items * kSize);
    });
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
    const bool transposes =
        rows.strides[1] == item_size && std::abs(row.strides[1]) > kCacheLineBytes;
    const int64_t part = transposes ? 32 : row.extent;
    with_item_size(item_size, [&]<int kSize>() {
        box.for_each([&](const auto& at) {
            for (int64_t i = 0; i < row.extent; i += part) {
                copy_rows<kSize>(to + at[0] + i * row.strides[0], row.strides[0], rows.strides[0],
                                 from + at[1] + i * row.strides[1], row.strides[1], rows.strides[1],
                                 std::min(part, row.extent - i), rows.extent);
            }
        });
    });
}

void compress(char* to, const char* from, const char* mask, int64_t count, int64_t chosen,
              int item_size) {
    with_item_size(item_size, [&]<int kSize>() {
        move_chosen_items<kSize, true>(to, from, mask, count, chosen);
    });
}

void expand(char* to, const char* from, const char* mask, int64_t count, int64_t chosen,
            int item_size) {
    with_item_size(item_size, [&]<int kSize>() {
        move_chosen_items<kSize, false>(to, from, mask, count, chosen);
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
