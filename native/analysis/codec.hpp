// Packs records as docs/reference/trace-format.md says: each 32-bit word as a varint of its
// difference from the same word of the record before. That is faster than writing them whole.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace starloom::analysis {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::span<const uint8_t>;

inline size_t most_packed_bytes(Bytes records) { return records.size() / 4 * 5; }

// Returns the end of what it wrote.
inline uint8_t* pack(Bytes records, size_t record_bytes, uint8_t* out) {
    for (size_t at = 0; at + 4 <= records.size(); at += 4) {
        uint32_t word, before = 0;
        std::memcpy(&word, &records[at], 4);
        if (at >= record_bytes) std::memcpy(&before, &records[at - record_bytes], 4);
        const uint32_t step = word - before;
        uint32_t rest = step << 1 ^ -(step >> 31);
        for (; rest >= 0x80; rest >>= 7) *out++ = uint8_t(rest | 0x80);
        *out++ = uint8_t(rest);
    }
    return out;
}

inline size_t whole_records(Bytes packed, size_t record_bytes) {
    return std::ranges::count_if(packed, [](uint8_t byte) { return byte < 0x80; }) * 4 /
           record_bytes;
}

// `words` may not exceed those of the whole records.
inline void unpack(Bytes packed, size_t record_words, std::span<uint32_t> words) {
    const uint8_t* in = packed.data();
    for (size_t at = 0; at < words.size(); ++at) {
        uint32_t rest = *in & 0x7F;
        for (unsigned shift = 7; *in++ >= 0x80; shift += 7) {
            rest |= uint32_t(*in & 0x7F) << shift % 32;
        }
        words[at] = (at >= record_words ? words[at - record_words] : 0) + (rest >> 1 ^ -(rest & 1));
    }
}

}  // namespace starloom::analysis
