#pragma once

#include <cstddef>

namespace starloom {

// A task is written by the submitter and read much later on another core, so with tiny bodies most
// of the time goes to cache misses. Asking early lets them overlap.
inline void prefetch(const void* object, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += 64) {
        const char* line = static_cast<const char*>(object) + offset;
#ifdef __x86_64__
        // It asks for the line in order to write it. The compiler would ask for a shared copy, and
        // the write would miss again.
        asm("prefetchw (%0)" : : "r"(line));
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

}  // namespace starloom
