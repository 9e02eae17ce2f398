#pragma once

#include <cstdint>

#include "pool/host_pool.hpp"

namespace starloom {

// A thread's working memory. It starts on a cache line, and loses its contents when it grows.
template <class T>
class Scratch {
  public:
    T* at_least(size_t count) {
        const size_t bytes = count * sizeof(T) + kCacheLine;
        // The kernels compute on their padding too, and denormal leftovers there would be slow.
        if (bytes > buffer_.size()) buffer_ = HostBuffer(bytes, HostPool::Request::Zeroed);
        char* data = buffer_.data();
        return reinterpret_cast<T*>(data + -reinterpret_cast<uintptr_t>(data) % kCacheLine);
    }

  private:
    static constexpr size_t kCacheLine = 64;
    HostBuffer buffer_;
};

}  // namespace starloom
