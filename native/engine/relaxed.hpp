#pragma once

#include <atomic>

namespace starloom {

// A value that changes only under the driver's lock, and that a plan may read without it.
template <class T>
class Relaxed {
  public:
    Relaxed(T value = {}) : value_(value) {}
    Relaxed(const Relaxed& other) : value_(T(other)) {}
    Relaxed& operator=(const Relaxed& other) { return *this = T(other); }
    Relaxed& operator=(T value) {
        value_.store(value, std::memory_order_relaxed);
        return *this;
    }
    operator T() const { return value_.load(std::memory_order_relaxed); }

    T operator+=(T step) {
        const T value = *this + step;
        return *this = value, value;
    }
    T operator++() { return *this += 1; }
    T operator--() { return *this += -1; }

  private:
    std::atomic<T> value_;
};

}  // namespace starloom
