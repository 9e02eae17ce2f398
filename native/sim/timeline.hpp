// The virtual clock, and the steps that take time on it.
#pragma once

#include <cmath>
#include <memory>
#include <queue>

#include "engine/platform.hpp"
#include "exec/recorder.hpp"

namespace starloom {

struct Step;
using StepPtr = std::shared_ptr<Step>;
using Steps = std::vector<StepPtr>;

struct Step {
    enum class Kind { Compute, Copy, Send, Receive, Arrival, Join };

    Kind kind;
    int node = 0;
    int from = 0;  // a place, or for a message a node
    int to = 0;
    int64_t bytes = 0;
    double seconds = 0;  // of a Compute
    Work* work = nullptr;
    uint64_t for_task = 0;

    double start = 0;
    int unmet = 0;
    bool done = false;
    Steps next{};
};

inline bool is_over(const StepPtr& step) { return !step || step->done; }

// A step begins when all that it follows have ended. As in a real run, each device has an in-order
// queue for each direction. Copies then take turns on the link that the node's devices share, and
// messages on the sender's and the receiver's network interface.
class Timeline {
  public:
    explicit Timeline(const Platform& platform);

    double now() const { return now_; }
    int64_t now_ns() const { return to_ns(now_); }
    // A trace keeps zero for "unknown".
    static int64_t to_ns(double seconds) { return 1 + std::llround(seconds * 1e9); }
    // The clock counts whole nanoseconds, so that 0.1 + 0.2 and 0.3 are the same instant.
    static double rounded(double seconds) { return std::round(seconds * 1e9) / 1e9; }
    double next_end() const { return ends_.empty() ? kNever : ends_.top().time; }
    // The clock stops here, well before its nanoseconds overflow. runtime/stats.py then raises.
    static double bounded(double seconds) { return seconds < 4e9 ? seconds : 4e9; }
    void advance_to(double time) { now_ = std::max(now_, rounded(bounded(time))); }

    // Null and ended steps in `after` are ignored.
    StepPtr add(Step step, std::span<const StepPtr> after);
    StepPtr copy(int node, int from, int to, int64_t bytes, uint64_t task, Steps after);
    StepPtr message(int from, int to, int64_t bytes, uint64_t task, const StepPtr& after);
    const Steps& last_copies() const { return last_copies_; }
    // Ends when both have. Either may be null.
    StepPtr join(const StepPtr& first, const StepPtr& second);
    // Ends the step that is next, and returns it.
    StepPtr end_next();

    int memory_of(int node, int place) const {
        return node * static_cast<int>(platform_.places.size()) + place;
    }

    Recorder* recorder = nullptr;
    int64_t bytes_moved = 0;
    int64_t messages = 0;

  private:
    struct End {
        double time;
        uint64_t order;
        StepPtr step;
        bool operator<(const End& other) const {
            return time != other.time ? time > other.time : order > other.order;
        }
    };
    struct Node {
        double host_link_free = 0;
        double sending_free = 0;
        double receiving_free = 0;
    };

    void begin(const StepPtr& step);
    double end_of_copy(Step& step);

    const Platform& platform_;
    double now_ = 0;
    uint64_t order_ = 0;
    std::priority_queue<End> ends_;
    std::vector<Node> nodes_;
    Steps last_copies_;  // of each queue: for each memory, its uploads and then its downloads
};

}  // namespace starloom
