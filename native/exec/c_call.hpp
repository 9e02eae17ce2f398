// A call to a C function, prepared now and made later on a thread that never touches Python.
#pragma once

#include <starloom.h>

#include <cstddef>
#include <vector>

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

    explicit CCall(size_t argument_count) { arguments_.reserve(argument_count); }

    void pass_word(uint64_t value) { add(Passing::Word).bits = value; }
    // The bits of a double, or of a float in the low half.
    void pass_float(uint64_t bits) { add(Passing::Float).bits = bits; }
    void pass_by_reference(uint64_t bits) { add(Passing::Reference).bits = bits; }
    void pass_descriptor(const sl_array& array) { add(Passing::Descriptor).array = array; }
    // Passes a pointer to a C-ordered copy, which is copied back if `written`.
    void pass_packed(const sl_array& array, bool written) {
        add(written ? Passing::PackedAndWritten : Passing::Packed).array = array;
    }

    // Returns the bits of the result. Throws std::bad_alloc if a copy does not fit.
    uint64_t invoke(void* function, bool returns_float);

  private:
    enum class Passing { Word, Float, Reference, Descriptor, Packed, PackedAndWritten };
    struct Argument {
        explicit Argument(Passing how) : passing(how) {}
        Passing passing;
        union {
            uint64_t bits;
            sl_array array;
        };
    };

    Argument& add(Passing passing) { return arguments_.emplace_back(passing); }

    std::vector<Argument> arguments_;
};

}  // namespace starloom
