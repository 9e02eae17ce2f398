// The pool for all host memory that the runtime owns.
//
// malloc gives large blocks back to the system, which must then map and clear their pages again.
// That costs as much as simple arithmetic on them, so the pool keeps a freed block for the next
// request of about its size. Tuning malloc instead would change the whole process for good.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "pool/sparse_block.hpp"
#include "pool/spill.hpp"

namespace starloom {

// Any thread may call any method, with or without the GIL. Idle blocks are bounded in four ways:
// - by what the pool's users allow, so that none is kept while it has no user;
// - a request for fresh memory first frees those that would take the total above its peak,
//   but for some sparse ones;
// - a block that has been idle for `keep_for` is freed;
// - all are freed before a request fails, or is spilled because it would pass the budget.
class HostPool {
  public:
    static constexpr size_t kSmallest = 128 << 10;          // malloc keeps smaller blocks by itself
    static constexpr size_t kLargestFromMalloc = 32 << 20;  // and never keeps larger ones
    static constexpr size_t kIdleBlocksPerWorker = 4;
    static constexpr size_t kIdleBytesPerWorker = 64 << 20;  // as glibc allows each thread's heap

    enum class Request {
        Now,
        Zeroed,
        // For memory that a task will write later. Above kLargestFromMalloc it has no pages until
        // then, however far ahead the task is submitted. See FirstWrite.
        Reserve,
    };
    struct Usage {
        size_t in_use_bytes, idle_bytes;  // in blocks of kSmallest or more
    };
    class FirstWrite;

    explicit HostPool(std::chrono::milliseconds keep_for = std::chrono::seconds(2));
    ~HostPool();
    // The process's pool. It is never destroyed, since arrays may outlive everything else.
    static HostPool& shared();

    // These are like malloc, realloc and free. A wrong `size` only keeps a block from being reused.
    void* allocate(size_t size, Request request = Request::Now) noexcept;
    void* resize(void* data, size_t size) noexcept;
    void release(void* data, size_t size) noexcept;

    // A sparse block has `size` addresses, and memory or disk only for the ranges. Only those count
    // against the budget. Call `provide` before a write anywhere else. One thread at a time may use
    // a block here, and `release` frees it. The first two throw std::bad_alloc.
    SparseBlock& allocate_sparse(size_t size, SparseBlock::Ranges ranges, bool zeroed);
    void provide(SparseBlock& block, SparseBlock::Ranges ranges);
    void give_back(SparseBlock& block, Extent range);

    // Allows idle blocks for so many workers, until `remove_user` is given the result. Pass
    // `any_size` only if the workers allocate nearly everything here, so that the peak is a bound.
    uint64_t add_user(size_t workers, bool any_size = false);
    void remove_user(uint64_t user);
    Usage usage() const;

    // With no budget, as in a simulation, new blocks are never counted. Unless `is_strict`, the
    // budget gives way if there is no disk to spill to.
    void set_budget(std::optional<size_t> bytes, bool is_strict);
    size_t budget() const { return budget_.load(std::memory_order_relaxed); }
    Spill& spill() { return spill_; }

    // For the submitter of a task that overwrites this range and reads none of it. Null unless the
    // range is a whole reserved block, about which nobody has asked before.
    std::unique_ptr<FirstWrite> expect_write(void* data, size_t size);

  private:
    using Clock = std::chrono::steady_clock;
    using Lock = std::unique_lock<std::mutex>;
    struct Block {
        char* data = nullptr;
        size_t capacity = 0;
        size_t size = 0;                // as requested
        void* mapping = nullptr;        // null if it came from malloc
        SparseBlock* sparse = nullptr;  // if set, the capacity is what that has in memory
        bool is_reserved = false, is_counted = false;
        Clock::time_point idle_since{};
    };
    struct Limit {
        size_t blocks = 0, bytes = 0;
    };
    struct Timer;
    static constexpr size_t kNoBudget = PTRDIFF_MAX;

    static Block make(size_t size, bool zeroed, bool aligns);
    static void destroy(const Block& block);
    std::optional<Block> take_in_use(void* data);
    std::optional<Block> take_idle(size_t size);
    std::optional<Block> take_idle_sparse(size_t size, SparseBlock::Ranges ranges);
    Block take_idle(std::deque<Block>::reverse_iterator found);
    void fill(SparseBlock& block, SparseBlock::Ranges ranges, bool is_new, bool zeroed);
    void count_again(const SparseBlock& block);
    size_t bytes_with_pages() const;
    size_t spill_window() const;
    // These unlock while they free blocks, oldest first.
    template <class Condition>
    void free_idle_while(Lock& lock, bool discard_pages, Condition&& holds);
    void make_room(Lock& lock, size_t fresh_bytes);
    void enforce_limit(Lock& lock, bool discard_pages);
    bool fits_budget(Lock& lock, size_t size);

    void start_timer();
    void after_fork();

    const std::chrono::milliseconds keep_for_;
    Spill spill_{[this] { return spill_window(); }};
    std::atomic<size_t> budget_{kNoBudget};
    mutable std::mutex mutex_;  // guards all that follows
    std::unordered_map<void*, Block> in_use_;
    std::deque<Block> idle_;  // oldest first
    std::map<uint64_t, Limit> users_;
    uint64_t last_user_ = 0;
    size_t in_use_bytes_ = 0, idle_bytes_ = 0;
    size_t counted_bytes_ = 0;  // those in use that the budget applies to
    bool counts_ = true, is_strict_ = false;
    size_t expected_bytes_ = 0;  // of all FirstWrites; they are in use, but have no pages
    size_t peak_bytes_ = 0;      // the most that has been in use with pages
    std::unique_ptr<Timer> timer_;
};

// A submitted task that will be the first to write a reserved block. The block's addresses order
// that task, so they can't change. Instead it takes over the pages of an idle block when the task
// starts. Until then, the pool may keep that many more idle bytes.
class HostPool::FirstWrite {
  public:
    FirstWrite(HostPool& pool, char* data, size_t capacity)
        : pool_(pool), data_(data), capacity_(capacity) {}
    FirstWrite(const FirstWrite&) = delete;
    ~FirstWrite();

    // Call it once, when the task starts on the host, while nothing else can touch the block.
    void start();

  private:
    HostPool& pool_;
    char* const data_;
    size_t capacity_;  // zero once it has started
};

// Memory from the process's pool, for as long as this object lives.
class HostBuffer {
  public:
    HostBuffer() = default;
    // Throws std::bad_alloc.
    explicit HostBuffer(size_t size, HostPool::Request request = HostPool::Request::Now)
        : data_(static_cast<char*>(HostPool::shared().allocate(size, request)), Release{size}) {
        if (!data_) throw std::bad_alloc();
    }

    char* data() const { return data_.get(); }
    size_t size() const { return data_.get_deleter().size; }

  private:
    struct Release {
        size_t size;
        void operator()(char* data) const { HostPool::shared().release(data, size); }
    };
    std::unique_ptr<char, Release> data_;
};

}  // namespace starloom
