// Counts the memory that only pending tasks keep alive.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "python/arguments/overlaps.hpp"
#include "python/calls/job.hpp"

namespace starloom {

// What the program itself still refers to costs nothing extra, however large. What it has dropped,
// as in `f(load(path))`, piles up when it runs ahead. Reference counts tell them apart.
class Buffers {
  public:
    explicit Buffers(int workers) : allowance_{workers} {}

    void add(Job& job) {
        const Description& description = job.description;
        for (int i = 0; i < description.size(); ++i) {
            const Node& node = description.nodes[i];
            const bool is_counted = node.kind == Kind::Text || node.kind == Kind::Array;
            if (is_counted && !node.has(kLate)) add_memory(job, i);
        }
        if (!job.buffers.empty() && !description.is_flat) add_holders(job);
        const int64_t own = description.plain_bytes + kBytesOfNode * description.size();
        if (own >= MemoryAllowance::kSmallestCounted) hold(job, {&job, 0}, own, nullptr);
    }

    void remove(const Job& job) {
        for (const Job::BufferUse& use : job.buffers) {
            auto entry = held_.find(use.owner);
            entry->second.references -= use.references;
            if (--entry->second.uses) continue;
            held_bytes_ -= entry->second.bytes;
            held_.erase(entry);
        }
    }

    // A check visits every array, so with much memory in use it waits for a fair share more.
    bool due_for_check() const {
        return added_since_check_ >= std::max(MemoryAllowance::kBytes / 8, held_bytes_ / 64);
    }

    bool exceed_allowance(int doublings) {
        added_since_check_ = 0;
        int64_t bytes = 0, count = 0;
        for (const auto& [owner, held] : held_) {
            if (!held.bytes || !is_ours_alone(owner, held)) continue;
            bytes += held.bytes;
            ++count;
        }
        return allowance_.exceeded_by(bytes, count, doublings);
    }

  private:
    static constexpr int64_t kBytesOfNode = 400;  // with its region and its object's header
    static constexpr int kMostHolders = 16;

    struct Held {
        int64_t bytes = 0;
        int64_t references = 0;  // none for a job's own memory
        int64_t uses = 0;
        const void* holder = nullptr;  // whose reference may be one more
    };

    void hold(Job& job, Job::BufferUse use, int64_t bytes, const void* holder) {
        Held& held = held_[use.owner];
        held.references += use.references;
        ++held.uses;
        if (holder && holder != use.owner) held.holder = holder;
        if (!held.bytes) held.bytes = bytes, added_since_check_ += bytes, held_bytes_ += bytes;
        job.buffers.push_back(use);
    }

    static const void* holder_of(const Description& description, const Node& node) {
        const bool is_held = node.parent >= 0 && node.part >= 0 &&
                             description.nodes[node.parent].kind != Kind::Variable;
        return is_held ? description.nodes[node.parent].object : nullptr;
    }

    // A node has one reference to its object, and its holder's parts have another.
    void add_memory(Job& job, int index) {
        const Description& description = job.description;
        const Node& node = description.nodes[index];
        const nb::handle owner = node.array() ? owner_of_memory(node.array()) : node.object;
        const int64_t bytes = node.array() ? bytes_of(as_array(owner)) : text_bytes(node.object);
        if (bytes < MemoryAllowance::kSmallestCounted) return;
        const void* holder = holder_of(description, node);
        if (holder && description.nodes[node.parent].kind == Kind::Custom &&
            !(node.array() && PyArray_CHKFLAGS(as_array(owner), NPY_ARRAY_OWNDATA))) {
            return hold(job, {holder, 0}, bytes, nullptr);  // a view that its rule made
        }
        const bool is_view = owner.ptr() != node.object;
        hold(job, {owner.ptr(), is_view || node.parent < 0 ? 1 : 2}, bytes, holder);
    }

    void add_holders(Job& job) {
        const Description& description = job.description;
        for (const Node& node : description.nodes) {
            const bool holds = node.kind >= Kind::Data && node.kind < Kind::Variable;
            if (!holds || node.last_edge < 0 || node.has(kLate)) continue;
            const int references = 1 + (node.parent >= 0) + (node.kind == Kind::Tuple);
            hold(job, {node.object, references}, 0, holder_of(description, node));
        }
    }

    bool is_ours_alone(const void* owner, const Held& first) const {
        const Held* held = &first;
        for (int depth = 0; depth < kMostHolders; ++depth) {
            if (!held->references) return true;
            const int64_t others =
                Py_REFCNT(static_cast<PyObject*>(const_cast<void*>(owner))) - held->references;
            auto holder = held_.find(held->holder);
            if (others <= 0 || others > 1 || holder == held_.end()) return others <= 0;
            owner = holder->first;
            held = &holder->second;
        }
        return true;
    }

    static int64_t bytes_of(PyArrayObject* array) {
        int64_t bytes = PyArray_ITEMSIZE(array);
        for (int i = 0; i < PyArray_NDIM(array); ++i) bytes *= PyArray_DIM(array, i);
        if (bytes < MemoryAllowance::kSmallestCounted || !PyArray_BASE(array)) return bytes;
        return bytes_kept(array, layout_of(array));
    }

    // Guarded by the GIL.
    MemoryAllowance allowance_;
    std::unordered_map<const void*, Held> held_;
    int64_t held_bytes_ = 0;
    int64_t added_since_check_ = 0;
};

}  // namespace starloom
