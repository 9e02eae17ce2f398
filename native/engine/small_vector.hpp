#pragma once

#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>

namespace starloom {

// A vector of plain values whose first N live inline, so that a typical task allocates nothing.
template <class T, uint32_t N>
class SmallVector {
    static_assert(std::is_trivially_copyable_v<T>);

  public:
    SmallVector() {}
    SmallVector(const SmallVector&) = delete;
    SmallVector& operator=(const SmallVector&) = delete;
    ~SmallVector() { free_heap(); }

    void push_back(const T& value) { new (grow_by_one()) T(value); }
    T& emplace_back() { return *new (grow_by_one()) T; }
    void pop_back() { --size_; }
    void clear() { size_ = 0; }

    uint32_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    T& operator[](size_t i) { return data_[i]; }
    const T& operator[](size_t i) const { return data_[i]; }
    T& back() { return data_[size_ - 1]; }
    T* begin() { return data_; }
    T* end() { return data_ + size_; }
    const T* begin() const { return data_; }
    const T* end() const { return data_ + size_; }

  private:
    T* grow_by_one() {
        if (size_ == capacity_) double_capacity();
        return data_ + size_++;
    }
    // Inlined, it would crowd every caller's usual path.
    [[gnu::noinline]] void double_capacity() {
        T* larger = static_cast<T*>(::operator new(sizeof(T) * capacity_ * 2));
        std::memcpy(larger, data_, sizeof(T) * size_);
        free_heap();
        data_ = larger;
        capacity_ *= 2;
    }
    void free_heap() {
        if (capacity_ > N) ::operator delete(data_);
    }

    T* data_ = reinterpret_cast<T*>(inline_);
    uint32_t size_ = 0;
    uint32_t capacity_ = N;
    alignas(T) unsigned char inline_[sizeof(T) * N];
};

}  // namespace starloom
