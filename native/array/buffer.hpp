// Where the elements of arrays are. Whoever guards the log guards all of this.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace starloom {
class SparseBlock;
struct Layout;
namespace split {
struct Record;
}
}  // namespace starloom

namespace starloom::array {

// A place in the user's program.
struct Site {
    // How many of its results in a row were stored for the program, which then never read them.
    uint8_t unread = 0;
    bool ran_alone = false;           // its latest operation was all that a flush had to do
    int watched = 0;                  // the floating-point exceptions that it would warn of
    std::atomic<int64_t> busy_ns{0};  // workers add to it, while lines are being timed
};

// The bytes of a split buffer that this rank owns: a range in each period. With no period, all.
struct Part {
    int64_t begin = 0, end = 0, period = 0;

    size_t of(size_t bytes) const { return period ? bytes / period * (end - begin) : bytes; }
    bool operator==(const Part&) const = default;
};

struct DeviceCopy;

// One allocation. It outlives its buffer while kernels use it, and may then serve another one: the
// engine orders those kernels by its bytes.
struct Memory {
    // GCC would clear an aggregate of this size with `rep stos`, which is slow to start.
    explicit Memory(char* data = nullptr, size_t bytes = 0, void* owner = nullptr)
        : data(data), bytes(bytes), owner(owner) {}

    char* data;
    size_t bytes;
    void* owner;  // if set, something of the driver's that has the allocation
    char* pooled = nullptr;
    SparseBlock* sparse = nullptr;  // if it was made for a part
    Part part{};
    bool has_buffer = true;
    bool recurs = false;     // so the pool should keep it
    uint32_t launches = 0;   // that have not been retired
    size_t block_bytes = 0;  // if it and its elements are one block

    uint64_t written_in = 0, used_in = 0;  // the numbers of the latest launches that did so
    uint64_t provided_for = 0;             // the launch before which its bytes mean nothing
    DeviceCopy* copy = nullptr;
    bool is_behind = false;  // that has newer values

    static inline bool (*drop_copy)(Memory&);      // false if it will destroy the memory later
    static inline bool has_held_launches = false;  // the engine has not been given them yet
    static inline uint64_t finished_through = 0;   // no launch up to this number is still running
    bool is_being_written() const { return launches && written_in > finished_through; }
    bool is_being_used() const { return launches && used_in > finished_through; }

    // Both throw std::bad_alloc.
    static Memory* allocate(size_t bytes, bool zeroed = false, Part part = {});
    static Memory* adopt(char* data, size_t bytes, void* owner);
    // Sparse memory has all the addresses of its buffer, so that views work as they do in one
    // process. But it holds only its part, and the views that have been provided before they were
    // written. This throws std::bad_alloc.
    void provide(const Layout& view);
    void give_back(size_t begin, size_t end);
    // Nothing will read what the launches so far leave in it.
    void expire() const;
    // Returns the owner, for the driver to release.
    void* destroy();
};

// The elements that an array and all its views share. It has no memory until they are stored.
struct Buffer {
    enum class Account : uint8_t { None, Owed, Held };

    size_t bytes = 0;
    Memory* memory = nullptr;
    uint32_t handles = 0;  // arrays of the program
    uint32_t uses = 0;     // operands in the log
    uint32_t writes = 0;   // those that are outputs
    bool is_lost = false;  // there was no memory to compute it
    Account account = Account::None;
    Site* stored_unread_at = nullptr;
    split::Record* split = nullptr;  // the driver's; null if this process has all of it
    Part part{};

    // Scratch space of the planner and the compiler.
    uint64_t planned_in = 0, compiled_in = 0;
    int notes = 0, variable = 0;

    bool is_unwritten() const {
        return writes || !memory || memory->is_being_written() || memory->is_behind;
    }
    bool is_in_use() const { return uses || !memory || memory->is_being_used() || memory->copy; }
    void note_read() {
        if (stored_unread_at) stored_unread_at->unread = 0;
        stored_unread_at = nullptr;
    }
};

}  // namespace starloom::array
