// Machine code for a chain of vector steps, on processors with AVX2 or AVX-512.
//
// Making it takes microseconds, so there is no warm-up. Each step is one IEEE operation, in the
// order given, and so the bits are NumPy's.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace starloom::array {

// The fields of a VEX or EVEX prefix that select an instruction, and its opcode.
struct Opcode {
    uint8_t map, prefix, byte;
    bool operator==(const Opcode&) const = default;
};

constexpr uint8_t kMultiplyByte = 0x59, kDivideByte = 0x5e;
constexpr Opcode kAnd{1, 1, 0xdb}, kOr{1, 1, 0xeb}, kXor{1, 1, 0xef}, kCompareIntegers{3, 1, 0x1f};
enum Predicate { kEqual = 0, kLess = 1, kLessEqual = 2, kNotEqual = 4, kGreaterEqual, kGreater };

// It gives one vector, or stores one. A truth value fills its lane with ones or zeros.
struct Step {
    enum class Kind : uint8_t {
        None,
        Constant,  // number `slot`
        Load,      // from operand `slot`
        Store,
        Unary,
        Binary,
        Compare,
        Extreme,  // as Binary, but a NaN in either input wins
        Select,
    };
    enum Flag : uint8_t {
        kTruth = 1,  // in memory it is a byte
        kSplat = 2,  // one element serves the whole row
        kFar = 4,    // it is an array's memory, and so perhaps not in the cache
        kHasImmediate = 8,
    };

    Kind kind = Kind::None;
    Opcode opcode{};
    uint8_t flags = 0, immediate = 0;
    int16_t slot = 0;
    int16_t inputs[3] = {-1, -1, -1};  // earlier steps
};

// How a loop works on vectors, if it can.
struct VectorForm {
    enum class Second : uint8_t { Given, Same, Constant, ConstantFirst };

    Step step;
    uint8_t width = 0;  // of a lane in bytes; zero if it only has truth values
    Second second = Second::Given;
    uint64_t constant = 0;
    int least_bytes = 32;  // of the vectors that have its instruction

    // For a step that has the loop's inputs. `add_constant` makes a step of these bits.
    void add_second(Step& to, auto&& add_constant) const {
        if (second == Second::Given) return;
        to.inputs[1] = second == Second::Same ? to.inputs[0] : add_constant(constant);
        if (second == Second::ConstantFirst) std::swap(to.inputs[0], to.inputs[1]);
    }
};

// `types` has NumPy's characters, as in "dd->d".
VectorForm vector_form(const std::string& name, const std::string& types);

struct Row {
    char* first;  // the function moves it on
    int64_t stride;
};
// `spills` is aligned, with room for a vector for each step. `last_lanes` is the mask for what is
// left of a row after its whole vectors.
using ChainFunction = void (*)(Row* operands, int64_t columns, int64_t rows, char* spills,
                               uint32_t last_lanes, const uint64_t* constants);

constexpr int kVectorBytes = 64;  // at most

inline uint32_t last_lanes(int64_t columns, int width) {
    return (1u << (columns & ((width == 8 ? kVectorBytes / 8 : kVectorBytes / 4) - 1))) - 1;
}

// Zero if no code can be made.
int vector_bytes();
// The same steps give the same function, which is never freed. Null if no more can be made.
// Whoever guards the log guards this.
ChainFunction function_for(std::span<const Step> steps, int width, int operands);

}  // namespace starloom::array
