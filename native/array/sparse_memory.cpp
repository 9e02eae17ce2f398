#include "array/sparse_memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <new>

#include "pool/pages.hpp"

namespace starloom::array::sparse {
namespace {

// Arrays that start alike within their pages would compete for the same sets of the cache.
constexpr size_t kRoom = 4096, kStep = 11 * 64;
constexpr size_t kMostIdle = 128, kMostAdvisedPlanes = 256;

// Without some, a step whose arrays have several shapes would clear fresh pages for most of them.
constexpr size_t kBytesBeyondPeak = 96 << 20;

auto& idle = *new std::deque<Memory>;  // oldest first
size_t idle_bytes = 0;

void unmap(const Memory& memory) { munmap(memory.mapping, memory.bytes + kRoom); }

size_t free_oldest() {
    const Memory oldest = idle.front();
    idle.pop_front();
    unmap(oldest);
    idle_bytes -= oldest.part.of(oldest.bytes);
    return oldest.part.of(oldest.bytes);
}

Memory map(size_t bytes, Part part) {
    void* mapping = mmap(nullptr, bytes + kRoom, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    static size_t offset = 0;
    Memory memory{static_cast<char*>(mapping) + (offset += kStep) % kRoom, bytes};
    memory.mapping = mapping, memory.part = part;
#ifdef MADV_NOHUGEPAGE  // a copy of a few bytes must not take a huge page
    madvise(mapping, bytes + kRoom, MADV_NOHUGEPAGE);
#endif
    // Each end goes to the nearest huge page, or a part of a few would have hardly any.
    const int64_t run = part.end - part.begin, margin = pages::kHugePage / 2;
    for (int64_t at = 0; at < int64_t(bytes) && bytes / part.period <= kMostAdvisedPlanes &&
                         run >= int64_t(pages::kHugePage);
         at += part.period) {
        const int64_t begin = std::max<int64_t>(at + part.begin - margin, 0);
        const int64_t end = std::min<int64_t>(at + part.end + margin, bytes);
        pages::prefer_huge(memory.data + begin, end - begin);
    }
    return memory;
}

}  // namespace

Memory* allocate(size_t bytes, Part part, bool zeroed) {
    const auto known = std::find_if(idle.rbegin(), idle.rend(), [&](const Memory& memory) {
        return !zeroed && memory.bytes == bytes && memory.part == part;
    });
    Memory found;
    if (known != idle.rend()) {
        found = *known;
        idle.erase(known.base() - 1);
        idle_bytes -= part.of(bytes);
    } else {
        for (size_t freed = 0; idle_bytes > kBytesBeyondPeak && freed < part.of(bytes);)
            freed += free_oldest();
        found = map(bytes, part);
    }
    Memory* memory = Memory::adopt(found.data, bytes, nullptr);
    memory->mapping = found.mapping, memory->part = part;
    return memory;
}

void release(const Memory& memory) {
    if (!memory.part.period || memory.has_large_copies) return unmap(memory);
    if (idle.size() == kMostIdle) free_oldest();
    idle.push_back(memory);
    idle_bytes += memory.part.of(memory.bytes);
}

void free_idle() {
    while (!idle.empty()) free_oldest();
}

}  // namespace starloom::array::sparse
