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
constexpr size_t kMostIdle = 64, kMostAdvisedPlanes = 256;

auto& idle = *new std::deque<Memory>;  // oldest first

void unmap(const Memory& memory) { munmap(memory.mapping, memory.bytes + kRoom); }

size_t free_oldest() {
    const Memory oldest = idle.front();
    idle.pop_front();
    unmap(oldest);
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
    for (size_t at = 0; at < bytes && bytes / part.period <= kMostAdvisedPlanes; at += part.period)
        pages::prefer_huge(memory.data + at + part.begin, part.end - part.begin);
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
    } else {
        for (size_t freed = 0; !idle.empty() && freed < part.of(bytes);) freed += free_oldest();
        found = map(bytes, part);
    }
    Memory* memory = Memory::adopt(found.data, bytes, nullptr);
    memory->mapping = found.mapping, memory->part = part;
    return memory;
}

void release(const Memory& memory) {
    if (!memory.part.period) return unmap(memory);
    if (idle.size() == kMostIdle) free_oldest();
    idle.push_back(memory);
}

void free_idle() {
    while (!idle.empty()) free_oldest();
}

}  // namespace starloom::array::sparse
