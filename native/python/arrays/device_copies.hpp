// The device's copies of host memory, and which bytes are newer on which side.
#pragma once

#include <list>
#include <map>

#include "python/arrays/device_queue.hpp"

namespace starloom::array {

struct DeviceCopy {
    Memory& memory;
    arrays::device::Block block{};  // empty if it only says that values were lost
    Ranges newer_on_host{}, newer_on_device{};
    std::list<DeviceCopy>::iterator entry{};
    uint64_t used_in = 0;    // the number of a launch
    int parts_fetched = 0;   // since the device last wrote it
    bool is_busy = false;    // being downloaded, so its memory must stay
    bool is_orphan = false;  // its memory is to be destroyed after that
};

}  // namespace starloom::array

namespace starloom::arrays::device {

// Guarded like the queue. No tile may be running on memory that is copied in either direction.
class Copies {
  public:
    using Touches = std::span<const array::DeviceCode::Touch>;

    // What running a kernel would take, with times in nanoseconds.
    struct Needs {
        double upload_ns = 0, download_ns = 0;
        double later_ns = 0;  // to give the device again what the CPUs would overwrite
        int64_t touched_bytes = 0;
        size_t all_bytes = 0, missing_bytes = 0, largest_bytes = 0;  // of whole blocks
    };

    size_t capacity = 0;

    Needs needs_of(Touches touches) const;
    bool must_evict_for(const Needs& needs) const { return used_ + needs.missing_bytes > capacity; }
    bool has_newer() const;

    // Forgets the old contents of memory that the launch is the first to use for its array.
    void forget_blank(std::span<array::Memory* const> blank);
    // Both are false if they fail, and may run Python.
    bool bring_to_device(Touches touches, uint64_t launch, std::span<array::Memory* const> blank);
    bool bring_to_host(array::Memory& memory, array::Range range);
    void note_device_writes(Touches touches);
    void note_host_writes(Touches touches);

    // It may evict what the launch does not use, and so run Python. Empty if that fails.
    Block take_block(size_t bytes, uint64_t launch);
    void give_back(Block block);

    // Whatever is newer in it is given up. It runs no Python.
    void drop(array::Memory& memory);
    // These may run Python.
    void fetch_all();
    void drop_all_current();
    void free_idle_blocks();

  private:
    array::DeviceCopy& copy_of(array::Memory& memory);
    // False if the memory has been destroyed meanwhile.
    bool fetch_unheld(array::DeviceCopy& copy);

    std::list<array::DeviceCopy> copies_;  // the least recently used comes first
    std::multimap<size_t, Block> idle_;
    size_t used_ = 0, idle_bytes_ = 0, most_used_ = 0;
};

// Never destroyed.
inline Copies& copies = *new Copies;

}  // namespace starloom::arrays::device
