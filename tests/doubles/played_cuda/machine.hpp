// The played GPUs. A stream is a queue that runs only when, and as far as, something waits for it.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

struct Stream;

// The moment at which a stream has done so many operations.
struct Point {
    Stream* stream = nullptr;
    size_t count = 0;
};

struct Operation {
    std::vector<Point> after;
    std::function<void()> work;
    double enqueued_ms;
};

struct Stream {
    int gpu;
    bool blocking;  // it and the null stream wait for each other
    std::deque<Operation> queue;
    size_t done = 0;
    double clock_ms = 0;  // when a real GPU, which starts at once, would have got this far

    Point end() { return {this, done + queue.size()}; }
};

struct Gpu {
    int number;  // before CUDA_VISIBLE_DEVICES
    size_t memory, used = 0;
    bool has_context = false;
    int refusal = 0;  // the error with which it refuses a context
    int fault = 0;    // the error of a kernel, which every later call repeats
    std::set<int> peers;
    Stream null;
    std::set<Stream*> streams;  // destroyed ones too, until they are idle

    std::array<unsigned char, 16> uuid() const;
};

struct Block {
    size_t size;
    int gpu;
};
using Blocks = std::map<const char*, Block>;

// One mutex guards all of it, and is held while an operation runs.
struct Machine {
    std::mutex mutex;
    std::deque<Gpu> gpus;
    Blocks device_memory, pinned_memory;
    std::set<Stream*> live_streams;
    bool started = false, forked = false;
    long pageable_copies = 0;
    std::vector<const void*> waiters;
    std::condition_variable waiter_left;
};
Machine& machine();

// The GPUs of this thread's stack of contexts.
std::vector<int>& context_stack();

// An API call in progress. It fails by throwing its status.
class Call {
  public:
    Call();
    Gpu& gpu(int ordinal);
    Gpu& open(int ordinal);
    int current();  // makes a context on GPU 0 if the thread has none, as the runtime does
    Stream& stream(cudaStream_t handle);
    Point enqueue(Stream& stream, std::function<void()> work, Point after = {});
    void wait(Point point);
    void wait_for_gpu(int ordinal);

  private:
    std::unique_lock<std::mutex> lock_;
};

inline void require(bool holds, int status) {
    if (!holds) throw status;
}

template <class Status = cudaError_t>
Status api(auto body) {
    try {
        Call call;
        body(call);
        return Status(0);
    } catch (int status) {
        return Status(status);
    }
}

// The block that holds this byte, or null.
const Blocks::value_type* find(const Blocks& blocks, const void* address);
