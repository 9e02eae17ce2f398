// The device's one queue, which starloom.arrays.offload drives, and what comes back from it:
// durations and floating-point errors. All times are in nanoseconds.
#pragma once

#include <deque>

#include "array/device_code.hpp"
#include "python/arrays/device_costs.hpp"

namespace starloom::arrays::device {

struct Block {
    nb::object buffer;
    uint64_t address = 0;  // zero if its kernels take the buffer
    size_t bytes = 0;
};

struct Address {
    const Block* block;
    int64_t offset;
};

// The GIL guards it. Only a thread inside `exclusively` may call the methods that run Python.
class Queue {
  public:
    static constexpr double kLaunchNs = 12e3;  // of the host's time

    struct Counts {
        uint64_t launches = 0, uploaded_bytes = 0, downloaded_bytes = 0;
        double busy_ns = 0;  // a launch that is not timed counts as its kernel usually does
    };

    nb::object driver;  // null while no device is open
    std::string fault;  // once it is set, what only the device had is lost
    array::Placement placement;
    Counts counts;
    Learned link;  // for each byte

    double transfer_ns(int64_t bytes) const { return kTransferNs + bytes * link.value_or(0.1); }
    double launch_ns(const Costs& costs, int64_t bytes) const;
    bool is_done_through(uint64_t launch) const { return !unfinished_ || launch < unfinished_; }

    // These run Python. A failure gives an empty block, or false.
    Block allocate(size_t bytes);
    bool upload(Address to, const array::Memory& memory, array::Range range);
    bool download(Address from, const array::Memory& memory, array::Range range);
    // `addresses` has one for each pointer. `label` is for traces, and may be None.
    bool launch(nb::handle kernel, array::DeviceCode& code, std::span<const Address> addresses,
                uint64_t number, Costs& costs, int64_t bytes, nb::handle label);
    // Waits for all launches, and gives the log their warnings.
    void finish();
    // Makes the latest failure a fault.
    void give_up();

  private:
    static constexpr double kTransferNs = 25e3;

    struct Sample {
        Costs* costs;  // null if it is not to be learned from
        int64_t bytes;
        double counted_ns;  // in place of its time
    };

    // Null if it raised, and then the driver has been told.
    template <class... Arguments>
    nb::object attempt(const char* method, Arguments&&... arguments);
    bool copy(const char* method, Address address, const char* host, int64_t bytes);
    bool prepare_alarms(size_t count);
    void read_alarms();
    bool wait(const char* method);

    Learned kernels_;          // for each byte
    uint64_t unfinished_ = 0;  // the number of the latest launch, unless it is known to be over
    double unpaced_ns_ = 0;
    std::deque<Sample> samples_;
    Block alarm_flags_;
    std::vector<array::DeviceCode::Alarm> alarms_;
    std::string why_;  // of the latest failure
};

// Never destroyed.
inline Queue& queue = *new Queue;

// One thread at a time uses the queue, though its calls let go of the GIL. Neither a signal's
// handler nor the cyclic collector comes between, since either might use an array.
void exclusively(const std::function<void()>& section);
void bind_queue(nb::module_& module);

}  // namespace starloom::arrays::device
