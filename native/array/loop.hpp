// The inner loops that array operations are made of: NumPy's own, and a few for moving data.
#pragma once

#include <cstdint>
#include <string>

#include "array/x86.hpp"

namespace starloom::array {

constexpr int kMostInputs = 3;
constexpr int kMostLoopArguments = 4;
constexpr int kLargestItem = 32;  // bytes

// Constant once it is made, but for its cache, and never freed.
struct Loop {
    // As a ufunc's: the inputs and then the outputs, their common length, and their strides.
    using Function = void (*)(char** arguments, const intptr_t* count, const intptr_t* steps,
                              void* data);

    Function function = nullptr;
    Function numpys_function = nullptr;  // ours may add up a sum in another order
    void *data = nullptr, *numpys_data = nullptr;
    int inputs = 1;
    int outputs = 1;
    int wanted = 0;  // of its outputs
    uint8_t sizes[kMostLoopArguments] = {};
    // Its bits do not depend on the strides. NumPy picks other code for some of them.
    bool is_exact = true;
    // Some of NumPy's loops, such as `isfinite`, are wrong for an output with gaps. NumPy's own
    // calls seldom come to such strides.
    bool needs_packed_output = false;
    bool may_warn = false;     // it can set a floating-point flag
    float nanoseconds = 0.1f;  // a guess for one element in the cache
    std::string name;          // as in NumPy's warnings
    VectorForm vector{};
    uint64_t id = 0;      // the same in every process
    std::string types{};  // as in "dd->d"; empty for those that take any
    // Machine code for it alone, by the size of vectors and the inputs that are splat; see
    // rows.cpp.
    mutable ChainFunction for_rows[2][1 << kMostInputs] = {};

    int result_size() const { return sizes[inputs + wanted]; }
};

// Picks the second input where the first is true, and otherwise the third.
const Loop& where_loop(int item_size);
// Adds the true elements of its second input to an int64. It is only for reductions.
const Loop& count_loop();
// Null unless ours is faster than NumPy's. `types` has NumPy's characters, as in "dd->d". These
// give the same bits as NumPy's loops, because IEEE 754 leaves no choice. Their data is their Loop.
Loop::Function faster_function(const std::string& name, const std::string& types);
// For contiguous arrays. Null for float16 and long doubles, and where NumPy would warn.
Loop::Function cast_function(char from, char to);

}  // namespace starloom::array
