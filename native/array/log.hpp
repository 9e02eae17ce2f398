// The operations that have been recorded and have not run, and the memory of their buffers.
//
// It has no threads and no lock, and never calls the driver's language. The driver guards it.
#pragma once

#include <functional>

#include "array/compiler.hpp"

namespace starloom::array {

// A kernel that has been started, and the memory that it keeps until the log retires it.
struct Launch {
    explicit Launch(size_t operations = 0) : kernel(operations) {}

    Kernel kernel;
    uint64_t number = 0;
    uint32_t unretired = 0;  // tiles; the driver's
};

struct Warning {
    Site* site;
    const char* name;  // of the loop, as NumPy gives it
    int exceptions;
    bool operator==(const Warning&) const = default;
};

// What the log needs of the driver while arrays are split among ranks.
class Messenger {
  public:
    virtual void prepare(Kernel& kernel, const Operation& message) = 0;
    // The other ranks could not go on without the results that would be lost.
    [[noreturn]] virtual void on_no_memory() = 0;

  protected:
    ~Messenger() = default;
};

class Log {
  public:
    void append(const Operation& operation);
    std::span<const Operation> operations() const { return operations_; }
    // It changes whenever a plan may have become invalid.
    uint64_t version() const { return version_; }

    // The driver calls these when a buffer gains its first handle or loses its last, and when it
    // frees a buffer that has neither handles nor uses.
    void note_handles(Buffer& buffer) {
        if (!buffer.uses) return;
        ++version_;
        update_account(buffer);
    }
    void release(Buffer& buffer);

    // What must be done to keep the log and its memory within bounds, if anything.
    bool is_full() const;
    Request request_when_full() const;
    bool holds_dead_buffers() const { return held_bytes_ > owed_bytes_ + kSpareBytes; }
    bool has_much_spare_memory() const { return spare_bytes_ > kSpareBytes; }

    const Plan& plan(const Request& request) { return plan_.make(operations_, request), plan_; }
    // Carries out the latest plan. `start` takes over each launch, and retires it sooner or later.
    // If memory runs out, the results of that kernel are lost, and all that depends on them.
    void commit(const std::function<void(std::unique_ptr<Launch>, const Fusion&)>& start);
    // Makes it the latest. From now until it is retired, it keeps the memory of its streams.
    void number(Launch& launch);
    void retire(std::unique_ptr<Launch> launch);
    uint64_t last_launch() const { return last_launch_; }

    // For the driver to empty. The buffers have neither handles nor uses.
    std::vector<Buffer*> unused_buffers;
    std::vector<void*> unused_owners;
    std::vector<Warning> warnings;
    bool times_lines = false;
    Messenger* messenger = nullptr;

  private:
    static constexpr size_t kSpareBytes = 48 << 20;

    void update_account(Buffer& buffer);
    void provide_memory(const Fusion& fusion);
    void provide_memory(Buffer& buffer);
    void drop_uses(const Operation& operation);
    void free_memory(Memory& memory);
    void compact(bool is_complete);

    std::vector<Operation> operations_;
    Plan plan_;
    uint64_t version_ = 0;
    double work_ = 0;       // elements of the operations since the last flush
    double kept_work_ = 0;  // and of those that it left
    uint64_t last_launch_ = 0;

    // NumPy would have memory for the owed buffers, and would have freed the held ones, which only
    // the log still reads. Spare memory has lost its buffer, and launches still use it.
    size_t owed_bytes_ = 0, held_bytes_ = 0, spare_bytes_ = 0;
    std::vector<Memory*> spare_;
    std::vector<Buffer*> handed_over_;  // in the current fusion, results have taken their memory
};

}  // namespace starloom::array
