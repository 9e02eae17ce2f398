// A call to a C function, prepared now and made later on a thread that never touches Python.
#pragma once

#include <starloom.h>

#include <cstddef>
#include <vector>

#include "engine/small_vector.hpp"

namespace starloom {

// Leaves out libffi, whose headers a fresh machine lacks. The x86-64 System V and AArch64 calling
// conventions give integers and floats separate registers and let a callee ignore extra
// arguments, so one wide prototype can call any function within these limits.
class CCall {
  public:
    static constexpr int kMaxFloats = 8;
#if defined(__APPLE__) && defined(__aarch64__)
    static constexpr int kMaxWords = 8;  // Apple packs the arguments that spill to the stack
#else
    static constexpr int kMaxWords = 24;
#endif

    explicit CCall(uint32_t argument_count) : count_(argument_count) {}

    void pass_word(uint64_t value) { values_.push_back(value); }
    // The bits of a double, or of a float in the low half.
    void pass_float(uint64_t bits) {
        floats_ |= 1u << values_.size();
        values_.push_back(bits);
    }
    void pass_by_reference(uint64_t bits) { add(Passing::Reference).bits = bits; }
    void pass_descriptor(const sl_array& array) { add(Passing::Descriptor).array = array; }
    // Passes a pointer to a C-ordered copy, which is copied back if `written`.
    void pass_packed(const sl_array& array, bool written) {
        add(written ? Passing::PackedAndWritten : Passing::Packed).array = array;
    }

    // Returns the bits of the result. Throws std::bad_alloc if a copy does not fit.
    uint64_t invoke(void* function, bool returns_float);

  private:
    static_assert(kMaxWords + kMaxFloats <= 32);

    enum class Passing { Reference, Descriptor, Packed, PackedAndWritten };
    // An argument that is passed as a pointer to something of the call's own.
    struct Indirect {
        Indirect(Passing how, uint32_t at) : passing(how), index(at) {}
        Passing passing;
        uint32_t index;
        union {
            uint64_t bits;
            sl_array array;
        };
    };

    Indirect& add(Passing passing) {
        if (indirect_.empty()) indirect_.reserve(count_ - values_.size());
        values_.push_back(0);
        return indirect_.emplace_back(passing, values_.size() - 1);
    }

    // They belong to the thread that prepares the call, and then to the one that makes it.
    // A typical call allocates nothing, and lies in the memory that its task brings into the cache.
    uint32_t count_;
    uint32_t floats_ = 0;  // a bit for each value
    std::vector<Indirect> indirect_;
    SmallVector<uint64_t, 6> values_;
};

}  // namespace starloom
