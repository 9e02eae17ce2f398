// A block that has addresses for far more than it holds, as a rank's part of a split array does.
//
// Its user announces each range before it first writes there. A chunk that holds nothing yet can
// then become part of a spill file, at the same addresses and while other chunks are in use.
#pragma once

#include <bitset>
#include <map>
#include <span>
#include <vector>

#include "pool/spill.hpp"

namespace starloom {

// Offsets in a block.
struct Extent {
    size_t begin, end;
};

// One thread at a time may use it. Ranges must come in the order of their beginnings.
class SparseBlock {
  public:
    using Ranges = std::span<const Extent>;

    // Throws std::bad_alloc.
    SparseBlock(Spill& spill, size_t size);
    SparseBlock(const SparseBlock&) = delete;
    ~SparseBlock();

    char* data() const { return data_; }
    size_t size() const { return size_; }
    size_t bytes_in_memory() const { return pages_ * kPage; }
    bool has_spilled() const { return !spilled_.empty(); }

    // Of the pages that the ranges touch: those in memory, and those that it lacks.
    struct Bytes {
        size_t in_memory = 0, missing = 0;
    };
    Bytes bytes_in(Ranges ranges) const;

    // The missing pages will be in memory. Huge ones suit ranges that stay.
    void keep(Ranges ranges, bool prefers_huge);
    // The empty chunks that they touch go to the disk. False if the spill has failed.
    bool spill(Ranges ranges, bool zeroed);
    // What was in the range is lost.
    void give_back(Extent range);

  private:
    static constexpr size_t kPage = 4096, kChunk = Spill::kChunk;
    using Pages = std::bitset<kChunk / kPage>;
    struct Spilled {
        size_t chunks;
        void* block;
    };

    // Calls `visit(index, pages)` once for each chunk that they touch and that is not spilled.
    template <class Visit>
    void for_each_chunk(Ranges ranges, Visit&& visit) const;
    bool is_spilled(size_t chunk) const;
    std::vector<Extent> stretches_of(const std::vector<size_t>& chunks) const;

    Spill& spill_;
    const size_t size_;
    void* mapping_ = nullptr;
    char* const data_;
    std::map<size_t, Pages> in_memory_;  // by chunk
    std::map<size_t, Spilled> spilled_;  // by first chunk
    size_t pages_ = 0;
};

}  // namespace starloom
