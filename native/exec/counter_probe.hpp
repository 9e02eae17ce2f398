// Reads a worker's perf event groups before and after each task body.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "exec/stopwatch.hpp"

namespace starloom {

class CounterProbe final : public Probe {
  public:
    // The packed perf_event_attr of each member. The leader starts disabled, and its read format
    // is the group with both times.
    using Group = std::vector<std::string>;

    // A row is the task and its entry. Then, for each group: the time enabled, the time running,
    // and each member's count, all as differences.
    static constexpr size_t kHeadWords = 2;

    CounterProbe(std::vector<Group> groups, int workers);
    CounterProbe(const CounterProbe&) = delete;
    ~CounterProbe() override { close(); }

    // On the worker's own thread, which is the one that gets counted.
    void before(int worker) noexcept override;
    void after(int worker, uint64_t task, uint32_t entry) noexcept override;

    // From any thread.
    std::vector<uint64_t> take_rows();
    size_t row_words() const { return kHeadWords + words_ - groups_.size(); }
    // The errno of a worker that could not count, or 0. Such a worker adds no rows.
    int error() const { return error_; }
    // Once no worker runs any more.
    void close();

  private:
    struct alignas(64) Worker {
        // They belong to the worker's thread, until `close`.
        std::vector<int> descriptors, leaders;
        std::vector<uint64_t> start, end;
        bool tried = false;  // it counts while it has leaders
        std::mutex mutex;    // guards the rows
        std::vector<uint64_t> rows;
    };

    void open(Worker& worker);
    bool read(Worker& worker, uint64_t* words);
    // `error` is the errno that stops it, or 0.
    void stop(Worker& worker, int error);

    // Constant.
    const std::vector<Group> groups_;
    size_t words_ = 0;  // of all groups' readings
    std::vector<Worker> workers_;

    std::atomic<int> error_ = 0;
};

}  // namespace starloom
