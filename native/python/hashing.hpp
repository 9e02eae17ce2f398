// A quick hash of memory, for noticing a difference. It is no defence against a chosen one.
#pragma once

#include <cstdint>
#include <cstring>

namespace starloom {

inline uint64_t hash_bytes(const void* data, size_t size, uint64_t seed) {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    auto fold = [](uint64_t a, uint64_t b) {
        const auto product = static_cast<unsigned __int128>(a ^ b) * kOdd;
        return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    };
    constexpr size_t kLanes = 8;
    uint64_t lanes[kLanes], words[kLanes];
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = seed + (i + 1) * kOdd;
    const char* at = static_cast<const char*>(data);
    uint64_t hash = fold(seed, size + kOdd);
    if (size >= sizeof words) {
        for (; size >= sizeof words; size -= sizeof words, at += sizeof words) {
            std::memcpy(words, at, sizeof words);
            for (size_t i = 0; i < kLanes; ++i) lanes[i] = fold(lanes[i], words[i]);
        }
        for (uint64_t lane : lanes) hash = fold(hash, lane);
    }
    for (size_t i = 0; i < size; i += 8) {
        uint64_t word = 0;
        std::memcpy(&word, at + i, size - i < 8 ? size - i : 8);
        hash = fold(hash, word);
    }
    return hash;
}

}  // namespace starloom
