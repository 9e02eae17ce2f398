#include "exec/thread_heap.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

namespace starloom {

#if defined(__GLIBC__) && defined(__linux__)

namespace {

constexpr size_t kBlockBytes = 120 << 10;  // malloc may map a larger one, outside the heap
constexpr size_t kMostBlocks = (64 << 20) / kBlockBytes;
constexpr int kColdBlocksAtTheEnd = 8;
constexpr size_t kSmallestPage = 4096;

// False if the block had no page of its own in memory.
bool release_pages(void* block) {
    const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    const auto address = reinterpret_cast<uintptr_t>(block);
    const uintptr_t first = (address + page - 1) / page * page;
    const uintptr_t end = (address + kBlockBytes) / page * page;
    void* pages = reinterpret_cast<void*>(first);
    std::array<unsigned char, kBlockBytes / kSmallestPage> states{};
    return first < end && mincore(pages, end - first, states.data()) == 0 &&
           std::ranges::any_of(
               states, [](unsigned char state) { return state & 1; }) &&
           madvise(pages, end - first, MADV_DONTNEED) == 0;
}

}  // namespace

// Only memory that we own may be discarded, so the free memory is first allocated.
void release_thread_heap() {
    std::array<void*, kMostBlocks> blocks;
    size_t count = 0;
    for (int cold = 0; cold < kColdBlocksAtTheEnd && count < kMostBlocks; ++count) {
        if (!(blocks[count] = std::malloc(kBlockBytes))) break;
        cold = release_pages(blocks[count]) ? 0 : cold + 1;
    }
    while (count) std::free(blocks[--count]);
}

#else

void release_thread_heap() {}

#endif

}  // namespace starloom
