// One recorded array operation.
#pragma once

#include <span>

#include "array/box.hpp"
#include "array/buffer.hpp"
#include "array/loop.hpp"
#include "engine/layout.hpp"

namespace starloom::array {

// Sizes in elements. Tests lower them, so that small arrays take the path of large ones.
struct Limits {
    int64_t smallest_recorded = 4096;
    int64_t block = 1024;     // of 8 bytes each; the interpreter does this many at a time
    int64_t tile = 64 << 10;  // about what one task does
    size_t window = 1024;     // operations that one flush takes, and that it looks ahead
    int vector_bytes = 64;    // for machine code, at most: 64, 32 or none
    double shared_ns = 30e3;  // a shorter kernel is not cut into tiles
};
inline Limits limits;

struct Operand {
    Buffer* buffer;    // null for a constant
    const Loop* cast;  // of an input before the operation, or of its result
    int size;          // of an element, before the input's cast or after the output's
    int64_t offset;
    union {
        Extents strides;  // zero beyond the operation's axes
        alignas(16) char constant[kLargestItem];
    };

    bool is_same_view(const Operand& other) const {
        return offset == other.offset && size == other.size && strides == other.strides;
    }
};

// Its axes are those of the result that are longer than one, with the largest stride first.
struct Operation {
    enum class Kind : uint8_t {
        Call,  // of `loop`
        Copy,
        Roll,      // by `shifts`
        Reduce,    // the first input with `loop`, from the second, into one result for each segment
        Take,      // at the indices in the first input, from the `length` elements of the second
        Compress,  // the first input where the second is true; the third has each block's offset
        Expand,    // the reverse: the first input is the mask. Elsewhere the result is arbitrary.
        Send,      // the first input to another rank; the output only orders it
        Receive,
    };

    Kind kind;
    bool defines;    // its output is the whole of a new buffer
    bool is_repeat;  // it has run before, without being stored
    uint8_t age;     // in flushes
    int ndim;
    int input_count;
    const Loop* loop;
    Site* site;
    Extents shape;  // zero beyond its axes
    union {
        Extents block;  // for the kinds that depend on it
        Extents gaps;   // a roll of one rank's slab wraps round over so many indices of the others
    };
    union {
        Extents shifts;
        Extents segments;  // zero for an axis that is kept
        int64_t length;
        struct {
            int peer;
            uint64_t exchange;
        } message;
    };
    Operand out;
    Operand in[kMostInputs];

    std::span<Operand> inputs() { return {in, size_t(input_count)}; }
    std::span<const Operand> inputs() const { return {in, size_t(input_count)}; }
    int64_t count() const {
        int64_t total = 1;
        for (int d = 0; d < ndim; ++d) total *= shape[d];
        return total;
    }
    bool is_message() const { return kind >= Kind::Send; }
    bool fixes_blocks() const {
        return kind == Kind::Reduce || kind == Kind::Compress || kind == Kind::Expand;
    }
    // Whether the work at each position touches that position of the operand, and no other.
    bool is_pointwise(const Operand& operand) const {
        if (is_message()) return false;
        if (&operand == &out) return kind != Kind::Reduce && kind != Kind::Compress;
        if (kind == Kind::Compress) return &operand != in + 2;
        return kind == Kind::Take || kind == Kind::Expand ? &operand == in : kind != Kind::Roll;
    }
    // Its addresses count from the start of the buffer.
    Layout layout_of(const Operand& operand) const;
    // For an operand whose layout overlaps the other: whether that is only within a roll's gap.
    bool skips(const Operand& operand, const Layout& other) const;
};

// A box of about `most` elements that is contiguous in C order.
Extents block_for(const Extents& shape, int ndim, int64_t most);

// Sets the block and the segments of a reduction over the axes in the mask `reduced`. They depend
// on nothing but its shape, and so neither do the bits of a sum.
void divide_reduction(Operation& reduction, unsigned reduced);

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace starloom::array
