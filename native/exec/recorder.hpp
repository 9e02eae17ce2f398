// Collects what happens as packed records; docs/reference/trace-format.md describes them. Guarded
// by the executor's mutex.
#pragma once

#include <array>
#include <span>
#include <unordered_set>
#include <vector>

#include "engine/region_table.hpp"
#include "exec/work.hpp"

namespace starloom {

class Recorder {
  public:
    enum Kind {
        Regions,
        Overlaps,
        Accesses,
        Tasks,
        Waits,
        Transfers,
        Evictions,
        Requests,
        Undeclared,
        Uses,
        kKinds
    };
    enum class Pause : uint32_t { Idle, Interpreter, Transfer, HeldBack, Program };
    // What the program did between two submissions. The values before these are the modes.
    enum class Request { Outcome = 5, Drain, HandBack, Free };
    using Buffers = std::array<std::vector<char>, kKinds>;
    static constexpr uint32_t kProgram = 0xFFFFFFFF;

    // Without `everything`, only tasks are recorded.
    explicit Recorder(bool everything) : everything_(everything) {}

    // `after` has the sequence numbers of the tasks whose futures it takes.
    void submitted(const Work& work, std::span<const uint64_t> after);
    // After `submitted`: no parameter's mode asks for the task's write to this. `awaited` says that
    // the call does not return until the task has ended. Gives the region's number, or 0.
    uint32_t undeclared(uint64_t task, const Layout& written, bool awaited);
    // Whether it has been given to `undeclared` before.
    bool is_named(const Layout& written);
    // `launched` says that it ran on a device.
    void finished(const Work& work, bool launched);
    void paused(uint32_t thread, Pause why, int64_t start, int64_t end);
    void transferred(uint32_t from, uint32_t to, int64_t bytes, int64_t start, int64_t end,
                     uint64_t task);
    void evicted(uint32_t memory, int64_t bytes, int64_t time, bool written_back);
    void memory_used(uint32_t memory, int64_t bytes, int64_t time);
    void requested(Request what, uint32_t value = 0);
    void held(const Task& hold);
    // What is put at these addresses later is other data.
    void forget(const Layout& memory);

    // The time, and the sequence number that comes next. No request is recorded without it.
    std::function<std::pair<int64_t, uint64_t>()> position;

    // Swaps its buffers for these, which it empties.
    void exchange(Buffers& buffers);

  private:
    // Beyond this, the regions seen so far are forgotten, and with them their dependencies.
    static constexpr size_t kMostRegionsAndOverlaps = 1 << 19;

    template <class... Fields>
    void add(Kind kind, Fields... fields);
    uint32_t number_of(const Group& group);
    void declare(Region& region, bool writing);

    const bool everything_;
    Buffers buffers_;
    // The engine forgets a region once it is idle, but a later task still depends on its writer.
    std::unique_ptr<RegionTable> regions_ = std::make_unique<RegionTable>();
    std::unordered_set<uint32_t> named_;
    size_t remembered_ = 0;
    uint32_t next_region_ = 1;
    uint32_t first_remembered_ = 1;
};

}  // namespace starloom
