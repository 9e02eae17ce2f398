// Gives tiles priorities by which a band of successive kernels passes over the arrays together.
// Each then finds in the cache what the one before it has used.
#pragma once

#include "array/kernel.hpp"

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
        bytes /= rounds_;
        if ((bytes_ += bytes) > cache_bytes) ++band_, bytes_ = bytes;
    }

    // For a tile of the latest kernel. Those of one round are equal, so each can stay with the
    // worker that has its data.
    int64_t priority(int tile) const {
        return -(band_ * kPositions + tile / workers_ * kPositions / rounds_);
    }

    int64_t cache_bytes = 0;  // of all the workers' last-level caches

  private:
    static constexpr int64_t kPositions = 1 << 16;

    int64_t band_ = 0, rounds_ = 1;
    int workers_ = 1;
    double bytes_ = 0;
};

}  // namespace starloom::array
