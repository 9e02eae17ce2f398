// A quick hash of memory, for noticing a difference. It is no defence against a chosen one.
#pragma once

#include <cstdint>
#include <cstring>

namespace starloom {

// The bytes `ahead` of those that it reads are fetched into the cache meanwhile.
inline uint64_t hash_bytes(const void* data, size_t size, uint64_t seed, intptr_t ahead = 0) {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    // The two halves of a 128-bit product, combined.
    auto fold = [](uint64_t a, uint64_t b) {
        uint64_t low = a ^ b, high;
#ifdef __x86_64__  // GCC would pass each product through the stack
        asm("mulq %2" : "+a"(low), "=d"(high) : "r"(uint64_t{kOdd}) : "cc");
#else
        high = static_cast<unsigned __int128>(low) * kOdd >> 64;
        low *= kOdd;
#endif
        return low ^ high;
    };
    constexpr size_t kLanes = 8, kLine = 8 * kLanes;
    const char* at = static_cast<const char*>(data);
    uint64_t hash = fold(seed, size + kOdd);
    if (size >= kLine) {
        // The loops are unrolled so that the lanes stay in registers.
        uint64_t lanes[kLanes], word;
#pragma GCC unroll 8
        for (size_t i = 0; i < kLanes; ++i) lanes[i] = seed + (i + 1) * kOdd;
        for (; size >= kLine; size -= kLine, at += kLine) {
            __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<intptr_t>(at) + ahead));
#pragma GCC unroll 8
            for (size_t i = 0; i < kLanes; ++i) {
                std::memcpy(&word, at + 8 * i, 8);
                lanes[i] = fold(lanes[i], word);
            }
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < kLanes; ++i) hash = fold(hash, lanes[i]);
    }
    for (size_t i = 0; i < size; i += 8) {
        uint64_t word = 0;
        std::memcpy(&word, at + i, size - i < 8 ? size - i : 8);
        hash = fold(hash, word);
    }
    return hash;
}

}  // namespace starloom
