// Keeps the program from running too far ahead of its tasks, in their number or in the memory that
// only they keep alive, and from keeping the GIL from the workers.
#pragma once

#include "python/session/gil_sharing.hpp"
#include "python/session/waiter.hpp"

namespace starloom {

class BackPressure {
  public:
    // `window` is the weight of unfinished tasks at which the program starts to wait.
    BackPressure(const Core& core, Waiter& waiter, Retirement& retirement, Buffers& buffers,
                 uint64_t window)
        : core_(core),
          waiter_(waiter),
          retirement_(retirement),
          buffers_(buffers),
          window_(window) {}

    // `pending` is the weight of all unfinished tasks. The other two describe the new one.
    void after_submission(uint64_t pending, bool needs_gil, int64_t copied_bytes);
    GilSharing& gil_sharing() { return gil_sharing_; }

  private:
    void make_room();
    void wait_for_batch();
    // Waits until the unfinished tasks weigh this much. False if none finishes for too long.
    bool wait_for_weight(uint64_t weight, double patience_s);

    const Core& core_;
    Waiter& waiter_;
    Retirement& retirement_;
    Buffers& buffers_;
    const uint64_t window_;

    // Guarded by the GIL. Tasks that make no progress may be waiting for something that the program
    // has yet to submit, so each limit doubles when that has gone on for a while.
    int window_doublings_ = 0;
    int memory_doublings_ = 0;
    GilSharing gil_sharing_;
};

}  // namespace starloom
