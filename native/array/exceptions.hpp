// The processor's floating-point flags.
#pragma once

#include <cfenv>

namespace starloom::array {

// Returns those that NumPy reports, and clears them.
inline int take_exceptions() {
    constexpr int kExceptions = FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID;
#ifdef __x86_64__  // the library's calls cost as much as a small operation
    unsigned vector;
    unsigned short x87;
    asm volatile("stmxcsr %0\n\tfnstsw %1" : "=m"(vector), "=a"(x87)::"memory");
    const int raised = (vector | x87) & kExceptions;
    if (raised) [[unlikely]] {
        vector &= ~kExceptions;
        asm volatile("ldmxcsr %0" ::"m"(vector) : "memory");
        if (x87 & kExceptions) std::feclearexcept(kExceptions);
    }
#else
    const int raised = std::fetestexcept(kExceptions);
    if (raised) std::feclearexcept(kExceptions);
#endif
    return raised;
}

}  // namespace starloom::array
