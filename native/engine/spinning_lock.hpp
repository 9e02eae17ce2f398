#pragma once

#include <mutex>

namespace starloom {

// For a mutex that is held for well under a microsecond, far less than a sleep in the kernel costs.
inline std::unique_lock<std::mutex> lock_spinning(std::mutex& mutex) {
    for (int attempt = 0; attempt < 100; ++attempt) {
        if (mutex.try_lock()) return std::unique_lock(mutex, std::adopt_lock);
        for (int i = 0; i < 4; ++i) {
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            asm volatile("yield");
#endif
        }
    }
    return std::unique_lock(mutex);
}

}  // namespace starloom
