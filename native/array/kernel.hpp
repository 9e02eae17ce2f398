// Fused operations as a program for the block interpreter.
//
// A kernel covers its shape with blocks that fit the first-level cache, and runs all its
// instructions on one block before the next. A value is one block's elements: in a register,
// straight in an array's memory, or a constant.
#pragma once

#include <functional>
#include <memory>
#include <memory_resource>
#include <vector>

#include "array/operation.hpp"

namespace starloom::array {

// A view of memory that a kernel reads or writes.
struct Stream {
    enum class Reach : uint8_t {
        Pointwise,
        Rolled,    // by `extra`
        Segments,  // one element for each segment of length `extra`
        Compact,   // contiguous, from each block's offset on
        Whole,
    };

    Memory* memory;
    char* data;
    int size;
    Reach reach;
    bool is_written = false;
    bool shares_written_memory = false;  // with another stream, and one of the two writes
    Extents strides;
    Extents extra{};
    Extents gaps{};  // of a roll: it wraps round at the kernel's shape plus these
    const int64_t* offsets = nullptr;
    int64_t step = -1;  // within a block it has this one stride, which is zero or `size`
};

struct Value {
    enum class Home : uint8_t { Register, Stream, Constant };
    Home home;
    int index;  // of its home
    int size;
    int step;
    int last_use = -1;
};

struct Instruction {
    enum class Code : uint8_t { Call, Move, Gather, Scatter, Roll, Reduce, Take, Compress, Expand };
    Code code;
    int inputs = 0, outputs = 0;
    int stream = -1;
    Site* site;
    int values[kMostLoopArguments] = {};
    intptr_t steps[kMostLoopArguments] = {};
    const Loop* loop = nullptr;
    bool may_warn = false;
    bool is_repeat = false;  // so it has warned already
    mutable int raised = 0;  // its floating-point exceptions; workers add to them atomically

    std::span<const int> arguments() const { return {values, size_t(inputs)}; }
    std::span<const int> results() const { return {values + inputs, size_t(outputs)}; }
};

// Instructions that run as one loop of machine code. If that raises a floating-point exception,
// the block is done again by the instructions themselves, to find the one to blame.
struct Chain {
    struct Operand {
        int value = -1, stream = -1;  // one of the two
        int64_t step = 0;             // along a row
        bool is_written = false;
    };
    // What the chain has overwritten of its inputs.
    struct Backup {
        int value, stream;
    };

    Chain(int begin, int end, int width, std::pmr::memory_resource* room)
        : begin(begin), end(end), width(width), operands(room), constants(room), backups(room) {}

    int begin, end;
    int width;
    int steps = 0;
    int watched = 0;
    bool has_rolls = false;
    ChainFunction function = nullptr;
    std::pmr::vector<Operand> operands;
    std::pmr::vector<uint64_t> constants;
    std::pmr::vector<Backup> backups;
};

// Part of a kernel's shape: a range of its cut axis.
struct Tile {
    int64_t begin, end;
};

// Constant once it is compiled, but for the exceptions that it has raised.
struct Kernel {
    struct Constant {
        alignas(16) char bytes[kLargestItem];
    };
    struct Touch {
        Layout layout;
        bool writes;
    };

    // A short kernel runs in less time than a dozen calls of malloc take, so all its parts share
    // one.
    explicit Kernel(size_t operations = 0) : room(1024 + 640 * operations) {}

    std::pmr::monotonic_buffer_resource room;
    int ndim = 0;
    Extents shape{}, block{};
    int cut_axis = 0;
    int64_t cut_unit = 1;
    std::pmr::vector<Stream> streams{&room};
    std::pmr::vector<Value> values{&room};
    std::pmr::vector<Constant> constants{&room};
    std::pmr::vector<Instruction> code{&room};
    std::pmr::vector<Chain> chains{&room};
    int registers = 0;
    int64_t register_bytes = 0;
    bool times_lines = false;
    // If set, it is a message to or from another rank: one tile, which calls this.
    std::function<void()> message;
    int64_t priority = 0;

    void find_last_uses() {
        for (size_t i = 0; i < code.size(); ++i) {
            for (int k = 0; k < code[i].inputs + code[i].outputs; ++k)
                values[code[i].values[k]].last_use = i;
        }
    }

    Tile whole() const { return {0, shape[cut_axis]}; }
    // Any thread may call it, for tiles that don't overlap.
    void run(Tile tile) const;

    // Chooses the axis to cut, and returns the number of tiles: `wanted` at most.
    int cut(int wanted, int workers, const Operation* fixes_blocks);
    Tile tile(int index, int tiles) const;
    // The bytes that a tile uses, or a few more. With `may_widen`, a view that has gaps and that no
    // running kernel writes counts as all its memory, since the engine pays much for each new one.
    void find_touches(Tile tile, bool may_widen, std::vector<Touch>& touches) const;
};

}  // namespace starloom::array
