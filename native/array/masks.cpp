// Moves the elements that a mask chooses.
#include <algorithm>
#include <array>

#include "array/items.hpp"
#include "array/x86.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace starloom::array {
namespace {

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
        // Few items go one by one, so that their cache misses overlap.
        if (_mm_popcnt_u64(bits) <= 2 * kWords) {
            for (; bits; bits &= bits - 1, ++done) {
                const int64_t at = i + __builtin_ctzll(bits);
                std::memcpy(to + (kCompresses ? done : at) * 4 * kWords,
                            from + (kCompresses ? at : done) * 4 * kWords, 4 * kWords);
            }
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

// By the mask of eight words: the word that each one of the result comes from.
template <bool kCompresses>
constexpr auto kSources = [] {
    std::array<uint64_t, 256> sources{};
    for (unsigned bits = 0; bits < 256; ++bits) {
        for (uint64_t word = 0, done = 0; word < 8; done += bits >> word++ & 1) {
            if (bits >> word & 1)
                sources[bits] |= kCompresses ? word << 8 * done : done << 8 * word;
        }
    }
    return sources;
}();

// It moves whole vectors, so it stops before the last few chosen items. It advances `i` and `done`.
template <int kWords, bool kCompresses>
[[gnu::target("avx2,popcnt")]] void move_most_chosen(char* to, const char* from, const char* mask,
                                                     int64_t count, int64_t chosen, int64_t& i,
                                                     int64_t& done) {
    constexpr int kItems = 8 / kWords;
    for (; i + 16 <= count && done + 16 + kItems <= chosen; i += 16) {
        const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(mask + i));
        if (_mm_testz_si128(bytes, bytes)) continue;
        const __m128i is_false = _mm_cmpeq_epi8(bytes, _mm_setzero_si128());
        for (int at = 0; at < 16; at += kItems) {
            const __m128i items =
                _mm_setr_epi8(0, 1 / kWords, 2 / kWords, 3 / kWords, 4 / kWords, 5 / kWords,
                              6 / kWords, 7 / kWords, 0, 0, 0, 0, 0, 0, 0, 0);
            const uint8_t bits = ~_mm_movemask_epi8(
                _mm_shuffle_epi8(is_false, _mm_add_epi8(items, _mm_set1_epi8(at))));
            const __m256i in = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(
                from + (kCompresses ? i + at : done) * 4 * kWords));
            const __m256i order =
                _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSources<kCompresses>[bits]));
            _mm256_storeu_si256(
                reinterpret_cast<__m256i*>(to + (kCompresses ? done : i + at) * 4 * kWords),
                _mm256_permutevar8x32_epi32(in, order));
            done += _mm_popcnt_u32(bits) / kWords;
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
        if (vector_bytes() == 32) {
            int64_t i = 0, done = 0;
            move_most_chosen<kSize / 4, kCompresses>(to, from, mask, count, chosen, i, done);
            to += (kCompresses ? done : i) * kSize, from += (kCompresses ? i : done) * kSize;
            mask += i, count -= i, chosen -= done;
        }
    }
#endif
    for_each_chosen(mask, count, chosen, [&](int64_t i, int64_t done, auto items) {
        std::memcpy(to + (kCompresses ? done : i) * kSize, from + (kCompresses ? i : done) * kSize,
                    items * kSize);
    });
}

}  // namespace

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

}  // namespace starloom::array
