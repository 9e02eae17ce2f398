#include "array/buffer.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <new>

#include "engine/layout.hpp"
#include "pool/host_pool.hpp"

namespace starloom::array {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kSmallestAligned = 1024;
// Arrays that start alike within their pages would compete for the same sets of the cache.
constexpr size_t kStagger = 4096, kStaggerStep = 11 * kCacheLine;

constexpr size_t kSizesPerDoubling = 64;

// The pool keeps a very large block only once the program has asked for its size again. Otherwise
// it would add to the peak of whatever the program does next.
size_t given_back[16], given_back_count = 0;

// The temporaries of a loop come and go in a few sizes, and malloc takes as long as their
// arithmetic.
class RecentBlocks {
  public:
    void* take(size_t size) {
        for (Block& block : blocks_) {
            if (block.size == size) return block.size = 0, block.data;
        }
        return std::malloc(size);
    }
    void keep(void* data, size_t size) {
#ifdef __SANITIZE_ADDRESS__
        return std::free(data);
#endif
        Block* place = std::ranges::find(blocks_, 0u, &Block::size);
        if (place == std::end(blocks_))
            std::free((place = blocks_ + evicted_++ % std::size(blocks_))->data);
        *place = {size, data};
    }

  private:
    struct Block {
        size_t size;
        void* data;
    } blocks_[8] = {};
    unsigned evicted_ = 0;
} recent_blocks;

char* aligned(char* data, size_t alignment) {
    return data + (-reinterpret_cast<uintptr_t>(data) & (alignment - 1));
}

size_t next_stagger() {
    static size_t offset = 0;
    return (offset += kStaggerStep) % kStagger;
}

Memory* allocate_part(size_t bytes, bool zeroed, Part part) {
    const size_t start = next_stagger();
    std::vector<Extent> ranges;
    for (size_t at = start; at < start + bytes; at += part.period)
        ranges.push_back({at + part.begin, at + part.end});
    Memory* memory = Memory::adopt(nullptr, bytes, nullptr);
    try {
        memory->sparse = &HostPool::shared().allocate_sparse(bytes + kStagger, ranges, zeroed);
    } catch (const std::bad_alloc&) {
        memory->destroy();
        throw;
    }
    memory->data = memory->sparse->data() + start;
    memory->part = part;
    return memory;
}

}  // namespace

Memory* Memory::allocate(size_t bytes, bool zeroed, Part part) {
    if (part.period) return allocate_part(bytes, zeroed, part);
    if (bytes < HostPool::kSmallest) {  // one call serves both this and the elements
        const size_t alignment = bytes < kSmallestAligned ? alignof(std::max_align_t) : kCacheLine;
        const size_t size = (sizeof(Memory) + alignment + bytes + kCacheLine - 1) & -kCacheLine;
        auto* block = static_cast<char*>(recent_blocks.take(size));
        if (!block) throw std::bad_alloc();
        auto* memory = new (block) Memory{aligned(block + sizeof(Memory), alignment), bytes};
        memory->block_bytes = size;
        if (zeroed) std::memset(memory->data, 0, bytes);
        return memory;
    }
    const size_t step = std::bit_floor(bytes) / kSizesPerDoubling;  // so that like sizes can share
    bytes = (bytes + step - 1) / step * step;
    Memory* memory = adopt(nullptr, bytes, nullptr);
    memory->recurs = bytes <= HostPool::kLargestFromMalloc || std::ranges::count(given_back, bytes);
    memory->pooled = static_cast<char*>(
        HostPool::shared().allocate(bytes + kStagger + kCacheLine,
                                    zeroed ? HostPool::Request::Zeroed : HostPool::Request::Now));
    if (!memory->pooled) {
        memory->destroy();
        throw std::bad_alloc();
    }
    memory->data = aligned(memory->pooled, kCacheLine) + next_stagger();
    return memory;
}

Memory* Memory::adopt(char* data, size_t bytes, void* owner) {
    void* block = std::malloc(sizeof(Memory));
    if (!block) throw std::bad_alloc();
    return new (block) Memory{data, bytes, owner};
}

void Memory::provide(const Layout& view) {
    if (!sparse || !part.period || view.empty()) return;
    Layout flat = view;  // without the axes that only go from plane to plane
    while (flat.axis_count && flat.axes[flat.axis_count - 1].stride % part.period == 0)
        --flat.axis_count;
    if (const int64_t at = flat.start % part.period;
        part.begin <= at && at + flat.extent() <= part.end)
        return;
    std::vector<Extent> ranges;
    const size_t start = data - sparse->data();
    view.without_gaps_under(kStagger).any_run([&](int64_t begin, int64_t end) {
        return ranges.push_back({start + begin, start + end}), false;
    });
    std::ranges::sort(ranges, {}, &Extent::begin);
    HostPool::shared().provide(*sparse, ranges);
}

void Memory::give_back(size_t begin, size_t end) {
    const size_t start = data - sparse->data();
    HostPool::shared().give_back(
        *sparse, {begin ? start + begin : 0, end < bytes ? start + end : sparse->size()});
}

void Memory::expire() const {
    if ((pooled || sparse) && !owner && !has_held_launches)
        HostPool::shared().spill().expire(data, bytes);
}

void* Memory::destroy() {
    if (copy && !drop_copy(*this)) return nullptr;
    void* const kept_by = owner;
    if (pooled) HostPool::shared().release(pooled, recurs ? bytes + kStagger + kCacheLine : 0);
    if (pooled && !recurs) given_back[given_back_count++ % std::size(given_back)] = bytes;
    if (sparse) HostPool::shared().release(sparse->data(), sparse->size());
    block_bytes ? recent_blocks.keep(this, block_bytes) : std::free(this);
    return kept_by;
}

}  // namespace starloom::array
