#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace starloom {

// Working memory that starts on a cache line, and only ever grows.
template <class T>
class Scratch {
  public:
    T* at_least(size_t count) {
        storage_.resize(std::max(storage_.size(), count + 64 / sizeof(T)));
        return storage_.data() + -reinterpret_cast<uintptr_t>(storage_.data()) % 64 / sizeof(T);
    }

  private:
    std::vector<T> storage_;
};

}  // namespace starloom
