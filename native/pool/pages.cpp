#include "pool/pages.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace starloom::pages {
namespace {

const size_t kPage = sysconf(_SC_PAGESIZE);
constexpr int kReadWrite = PROT_READ | PROT_WRITE, kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

char* aligned_up(char* address, size_t unit) {
    return address + -reinterpret_cast<uintptr_t>(address) % unit;
}

void advise(char* data, size_t bytes, int advice) {
    char* first = aligned_up(data, kPage);
    if (first < data + bytes) madvise(first, (data + bytes - first) / kPage * kPage, advice);
}

void* map_unreserved(char* at, size_t bytes) {
    void* mapping =
        mmap(at, bytes, kReadWrite, kAnonymous | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
#ifdef MADV_NOHUGEPAGE  // a few bytes must not take a huge page
    if (mapping != MAP_FAILED) madvise(mapping, bytes, MADV_NOHUGEPAGE);
#endif
    return mapping;
}

}  // namespace

size_t rounded_up(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

char* map(size_t bytes, void*& mapping) {
    mapping = mmap(nullptr, bytes + kHugePage, kReadWrite, kAnonymous, -1, 0);
    return mapping == MAP_FAILED ? nullptr : aligned_up(static_cast<char*>(mapping), kHugePage);
}

char* reserve(size_t bytes, void*& mapping) {
    mapping = map_unreserved(nullptr, bytes + kHugePage);
    return mapping == MAP_FAILED ? nullptr : aligned_up(static_cast<char*>(mapping), kHugePage);
}

// If the old pages stayed, later writes would reach a part of a file that is now another block's.
void reserve_again(char* data, size_t bytes) {
    if (map_unreserved(data, bytes) == MAP_FAILED) std::abort();
}

void unmap(void* mapping, size_t bytes) { munmap(mapping, bytes + kHugePage); }

void discard(char* data, size_t bytes) { advise(data, bytes, MADV_DONTNEED); }

size_t shared_resident_bytes() {
    size_t count = 0;
    if (FILE* file = std::fopen("/proc/self/statm", "re")) {
        if (std::fscanf(file, "%*u %*u %zu", &count) != 1) count = 0;
        std::fclose(file);
    }
    return count * kPage;
}

#ifdef __linux__

bool prefer_huge(char* data, size_t bytes) {
    static const char* const setting = std::getenv("NUMPY_MADVISE_HUGEPAGE");
    if (bytes < kHugePage || (setting && std::string_view(setting) == "0")) return false;
    advise(data, bytes, MADV_HUGEPAGE);
    return true;
}

bool are_absent(char* data, size_t bytes) {
    unsigned char states[4096];
    for (size_t done = 0; done < bytes; done += sizeof states * kPage) {
        const size_t count = std::min(sizeof states, (bytes - done) / kPage);
        if (mincore(data + done, count * kPage, states) != 0) return false;
        if (std::any_of(states, states + count, [](int state) { return state & 1; })) return false;
    }
    return true;
}

// These are raw system calls, because some MPI libraries replace `mremap` with a function that
// loses its last argument. Those libraries still see `from` go when it is unmapped.
void move(char* from, char* to, size_t bytes) {
    constexpr long kMove = MREMAP_MAYMOVE | MREMAP_FIXED | 4;  // MREMAP_DONTUNMAP, from Linux 5.7
    // A move fails after it has unmapped `to` if other code has split `from`, as `mlock` does. So
    // first ask to grow `from` in place. `map` leaves no room for that, and the error tells which.
    if (syscall(SYS_mremap, from, bytes, bytes + kPage, 0L) != -1 || errno != ENOMEM) return;
    if (syscall(SYS_mremap, from, bytes, bytes, kMove, to) != -1 || errno == EINVAL) return;
    mmap(to, bytes, kReadWrite, kAnonymous | MAP_FIXED, -1, 0);  // it may have been unmapped
}

#else

bool prefer_huge(char*, size_t) { return false; }
bool are_absent(char*, size_t) { return false; }
void move(char*, char*, size_t) {}

#endif

}  // namespace starloom::pages
