#pragma once

#include <cstddef>

namespace starloom {

// A task is written by the submitter and read much later on another core, so with tiny bodies most
// of the time goes to cache misses. Asking early lets them overlap.
inline void prefetch(const void* object, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += 64) {
        __builtin_prefetch(static_cast<const char*>(object) + offset, 1);
    }
}

}  // namespace starloom
