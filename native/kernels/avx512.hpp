// AVX-512 vectors of floats or doubles. Only functions marked STARLOOM_AVX512 may use them.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>
#include <type_traits>

#define STARLOOM_AVX512 gnu::target("avx512f")

namespace starloom {

template <class T>
struct Avx512 {
    typedef T Vector __attribute__((vector_size(64), may_alias));
    static constexpr bool kDouble = std::is_same_v<T, double>;
    static constexpr int kLanes = 64 / sizeof(T);

    static unsigned first_lanes(int count) { return (1u << (count < kLanes ? count : kLanes)) - 1; }

    // These touch no memory past `count` elements. Lanes that are not loaded are zero.
    [[STARLOOM_AVX512]] static Vector load(const T* from, int count) {
        if constexpr (kDouble) return _mm512_maskz_loadu_pd(first_lanes(count), from);
        if constexpr (!kDouble) return _mm512_maskz_loadu_ps(first_lanes(count), from);
    }
    [[STARLOOM_AVX512]] static void store(T* to, int count, Vector x) {
        if constexpr (kDouble) _mm512_mask_storeu_pd(to, first_lanes(count), x);
        if constexpr (!kDouble) _mm512_mask_storeu_ps(to, first_lanes(count), x);
    }

    // x - factor * y in the lanes after `lane`, and x in the rest, whatever y holds there.
    [[STARLOOM_AVX512]] static Vector subtract_after(int lane, Vector x, Vector factor, Vector y) {
        if constexpr (kDouble) return _mm512_mask3_fnmadd_pd(factor, y, x, ~first_lanes(lane + 1));
        if constexpr (!kDouble) return _mm512_mask3_fnmadd_ps(factor, y, x, ~first_lanes(lane + 1));
    }

    // One lane of x, in every lane.
    [[STARLOOM_AVX512]] static Vector spread(Vector x, int lane) {
        return pick(x, x, kDouble ? _mm512_set1_epi64(lane) : _mm512_set1_epi32(lane));
    }

    [[STARLOOM_AVX512, gnu::always_inline]] static void transpose(Vector (&rows)[kLanes]) {
        static constexpr auto kLow = interleaving(0), kHigh = interleaving(kLanes / 2);
        const __m512i low = _mm512_loadu_si512(&kLow), high = _mm512_loadu_si512(&kHigh);
#pragma GCC unroll 4
        for (int round = kLanes == 8 ? 3 : 4; round > 0; --round) {
            Vector mixed[kLanes];
#pragma GCC unroll 16
            for (int i = 0; i < kLanes; ++i) {
                mixed[i] = pick(rows[i / 2], rows[i / 2 + kLanes / 2], i % 2 ? high : low);
            }
#pragma GCC unroll 16
            for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
        }
    }

  private:
    // Indices count through the lanes of x and then those of y.
    [[STARLOOM_AVX512]] static Vector pick(Vector x, Vector y, __m512i indices) {
        if constexpr (kDouble) return _mm512_permutex2var_pd(x, indices, y);
        if constexpr (!kDouble) return _mm512_permutex2var_ps(x, indices, y);
    }

    static constexpr auto interleaving(int first) {
        std::array<std::conditional_t<kDouble, int64_t, int32_t>, kLanes> indices{};
        for (int i = 0; i < kLanes; ++i) indices[i] = first + i / 2 + i % 2 * kLanes;
        return indices;
    }
};

}  // namespace starloom
