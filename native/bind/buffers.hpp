// Counts the array memory that only pending tasks keep alive.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "bind/job.hpp"

namespace starloom {

// Arrays that the program itself still refers to cost nothing extra, however large. Those it has
// dropped, as in `f(load(path))`, pile up when it runs ahead. Reference counts tell them apart.
class Buffers {
  public:
    explicit Buffers(int workers) : allowance_{workers} {}

    void add(Job& job) {
        uint32_t counted = 0;
        for (const Job::BufferUse& use : job.buffers) {
            const int64_t bytes = bytes_of(as_array(use.owner));
            if (bytes < MemoryAllowance::kSmallestCounted) continue;
            auto [entry, is_new] = held_.try_emplace(use.owner, Held{bytes, 0});
            entry->second.references += use.references;
            if (is_new) added_since_check_ += bytes, held_bytes_ += bytes;
            job.buffers[counted++] = use;
        }
        while (job.buffers.size() > counted) job.buffers.pop_back();
    }

    void remove(const Job& job) {
        for (const Job::BufferUse& use : job.buffers) {
            auto entry = held_.find(use.owner);
            if ((entry->second.references -= use.references) > 0) continue;
            held_bytes_ -= entry->second.bytes;
            held_.erase(entry);
        }
    }

    // A check visits every array, so with much memory in use it waits for a fair share more.
    bool due_for_check() const {
        return added_since_check_ >= std::max(MemoryAllowance::kBytes / 8, held_bytes_ / 64);
    }

    bool exceed_allowance(int stretch) {
        added_since_check_ = 0;
        int64_t bytes = 0, count = 0;
        for (const auto& [owner, held] : held_) {
            if (Py_REFCNT(owner) > held.references) continue;
            bytes += held.bytes;
            ++count;
        }
        return allowance_.exceeded_by(bytes, count, stretch);
    }

  private:
    struct Held {
        int64_t bytes;
        int64_t references;
    };

    static int64_t bytes_of(PyArrayObject* array) {
        int64_t bytes = PyArray_ITEMSIZE(array);
        for (int i = 0; i < PyArray_NDIM(array); ++i) bytes *= PyArray_DIM(array, i);
        if (bytes < MemoryAllowance::kSmallestCounted || !PyArray_BASE(array)) return bytes;
        return bytes_kept(array, Layout::of(view_of(array)));
    }

    MemoryAllowance allowance_;
    std::unordered_map<PyObject*, Held> held_;
    int64_t held_bytes_ = 0;
    int64_t added_since_check_ = 0;
};

}  // namespace starloom
