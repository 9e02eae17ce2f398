// Gives tiles priorities by which a band of successive kernels passes over the arrays together.
// Each then finds in a core's cache what the one before it has used.
#pragma once

#include "array/kernel.hpp"
#include "engine/task.hpp"

namespace starloom::array {

class Wavefront {
  public:
    // A band ends when one round of tiles of each of its kernels would fill the cache.
    void add(const Kernel& kernel, int tiles, int workers) {
        double bytes = 0;
        for (const Stream& stream : kernel.streams) {
            if (&stream != &*std::ranges::find(kernel.streams, stream.memory, &Stream::memory))
                continue;
            double own = stream.size;
            for (int d = 0; d < kernel.ndim; ++d) own *= stream.strides[d] ? kernel.shape[d] : 1;
            bytes += own;
        }
        rounds_ = divide_up(tiles, workers_ = workers);
        is_shared_ = tiles > 1;
        bytes /= rounds_;
        if ((bytes_ += bytes) > cache_bytes) ++band_, bytes_ = bytes;
    }

    // For a tile of the latest kernel. It goes to the worker that had the same tile of the kernels
    // before, which may get a few rounds ahead of the others before it helps them.
    void place(Task& task, int tile) const {
        task.priority = -(band_ * kPositions + tile / workers_ * kPositions / rounds_);
        if (!is_shared_) return;
        task.home = tile % workers_;
        task.slack = std::min(kRoundsAhead * kPositions / rounds_, kPositions - 1);
    }

    // For a receive, which holds its worker until the bytes come. It goes after the rest of the
    // band, but before the next one, so that the tiles which wait for it are few enough for the
    // cache.
    void place_last(Task& task) const { task.priority = 1 - (band_ + 1) * kPositions; }

    // For a task that has several kernels whole. It stays with one worker, and ends the band.
    void place_whole(Task& task) {
        task.priority = -(++band_ * kPositions);
        task.home = 0;
        task.slack = kPositions - 1;
        bytes_ = 0;
    }

    int64_t cache_bytes = 0;  // of all the workers' last-level caches

  private:
    static constexpr int64_t kPositions = 1 << 16, kRoundsAhead = 5;

    int64_t band_ = 0, rounds_ = 1;
    int workers_ = 1;
    bool is_shared_ = false;
    double bytes_ = 0;
};

}  // namespace starloom::array
