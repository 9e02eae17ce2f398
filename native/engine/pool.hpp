#pragma once

#include <new>
#include <vector>

#include "engine/prefetch.hpp"

namespace starloom {

// Recycles the storage of short-lived objects. The caller provides the locking.
template <class T>
class Pool {
  public:
    Pool() = default;
    Pool(const Pool&) = delete;
    Pool& operator=(const Pool&) = delete;
    ~Pool() {
        for (void* block : spare_) ::operator delete(block);
    }

    T* make() {
        if (spare_.empty()) return new (::operator new(sizeof(T))) T;
        void* block = spare_.back();
        spare_.pop_back();
        if (!spare_.empty()) prefetch(spare_.back(), sizeof(T));
        return new (block) T;
    }

    void recycle(T* object) {
        object->~T();
        if (spare_.size() < kMaxSpare) {
            spare_.push_back(object);
        } else {
            ::operator delete(object);
        }
    }

  private:
#ifdef __SANITIZE_ADDRESS__
    static constexpr size_t kMaxSpare = 0;  // reuse would hide a use after free
#else
    static constexpr size_t kMaxSpare = 1 << 15;
#endif
    std::vector<void*> spare_;
};

}  // namespace starloom
