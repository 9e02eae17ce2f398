#include "pool/host_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>
#include <utility>

#include "pool/pages.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, size)
#define ASAN_UNPOISON_MEMORY_REGION(data, size)
#endif

namespace starloom {
namespace {

constexpr size_t kSlackDivisor = 32;  // a block may be about 3% larger than the request

constexpr size_t kSparseSlackDivisor = 4;  // an idle sparse one may hold a quarter in vain

// A tile of a few MiB gets huge pages only if it is aligned. Each then takes two of the 65,530
// mappings that Linux allows a process.
constexpr size_t kMostAligned = 8192;

// Sparse blocks seldom suit another shape. With none to spare, a step whose arrays have several
// shapes would clear fresh pages for most of them.
constexpr size_t kSparseBeyondPeak = 96 << 20;

// The part of a budget that is kept for the resident pages of spilled blocks.
size_t least_window(size_t budget) {
    return std::min<size_t>(budget / 2, std::max<size_t>(budget / 16, 256 << 20));
}

bool may_be_mapped(void* data) { return reinterpret_cast<uintptr_t>(data) % pages::kHugePage == 0; }

}  // namespace

// A thread that frees blocks as they expire. It ends when no block is idle.
struct HostPool::Timer {
    std::promise<void> stop;
    std::thread thread;
    bool has_ended = false;  // guarded by the pool's mutex, which the thread never takes after it

    ~Timer() {
        stop.set_value();
        if (thread.joinable()) thread.join();
    }
};

HostPool::HostPool(std::chrono::milliseconds keep_for) : keep_for_(keep_for) {}

HostPool::~HostPool() {
    while (!users_.empty()) remove_user(users_.begin()->first);
}

HostPool& HostPool::shared() {
    static HostPool* const pool = [] {
        pthread_atfork([] { shared().mutex_.lock(), shared().spill_.before_fork(); },
                       [] { shared().spill_.after_fork(false), shared().mutex_.unlock(); },
                       [] { shared().spill_.after_fork(true), shared().after_fork(); });
        return new HostPool;
    }();
    return *pool;
}

// The child has neither the timer's thread nor any of the users.
void HostPool::after_fork() {
    Lock lock(mutex_, std::adopt_lock);
    static_cast<void>(timer_.release());
    users_.clear();
    enforce_limit(lock, false);
}

void* HostPool::allocate(size_t size, Request request) noexcept {
    const bool zeroed = request == Request::Zeroed;
    if (size < kSmallest) return zeroed ? std::calloc(size, 1) : std::malloc(size);
    if (size > PTRDIFF_MAX) return nullptr;
    const bool reserves = request == Request::Reserve && size > kLargestFromMalloc;

    Lock lock(mutex_);
    // Fresh zeros take no memory until they are written, so an idle block would be no gain.
    Block block = (zeroed || reserves ? std::nullopt : take_idle(size)).value_or(Block{});
    if (!block.data && !fits_budget(lock, size)) {
        lock.unlock();
        return spill_.allocate(size, zeroed);
    }
    if (!block.data && !reserves) make_room(lock, size);
    while (!block.data) {
        const bool aligns = request == Request::Reserve && size >= pages::kHugePage &&
                            in_use_.size() < kMostAligned;
        lock.unlock();
        block = make(size, zeroed, aligns);
        lock.lock();
        if (block.data) break;
        if (idle_.empty()) return spill_.forget_failure(), nullptr;
        free_idle_while(lock, false, [] { return true; });
    }
    block.size = size;
    block.is_reserved = reserves;
    block.is_counted = counts_;
    take_in_use(block.data);  // there is an entry if other code has called `free` on a block
    try {
        in_use_.emplace(block.data, block);
    } catch (const std::bad_alloc&) {
        destroy(block);
        return nullptr;
    }
    in_use_bytes_ += block.capacity;
    counted_bytes_ += block.is_counted * block.capacity;
    if (!reserves) peak_bytes_ = std::max(peak_bytes_, bytes_with_pages());
    return block.data;
}

// Unless it was spilled, the result is plain malloc memory, which can then grow without being
// copied.
void* HostPool::resize(void* data, size_t size) noexcept {
    if (const size_t old_size = spill_.size_of(data)) {
        void* moved = allocate(size);
        if (moved) std::memcpy(moved, data, std::min(size, old_size)), spill_.release(data);
        return moved;
    }
    Lock lock(mutex_);
    const auto found = in_use_.find(data);
    if (found == in_use_.end() || !found->second.mapping) {
        take_in_use(data);
        lock.unlock();
        return std::realloc(data, size);
    }
    const size_t old_size = found->second.size;
    lock.unlock();
    void* moved = std::malloc(size);
    if (!moved) return nullptr;
    std::memcpy(moved, data, std::min(size, old_size));
    release(data, old_size);
    return moved;
}

void HostPool::release(void* data, size_t size) noexcept {
    if (spill_.release(data)) return;
    if (size < kSmallest && !may_be_mapped(data)) return std::free(data);
    Lock lock(mutex_);
    Block block = take_in_use(data).value_or(Block{.data = static_cast<char*>(data)});
    try {
        const bool is_on_disk = block.sparse && block.sparse->has_spilled();
        if (block.capacity && block.size == size && !is_on_disk && !users_.empty()) {
            block.idle_since = Clock::now();
            start_timer();
            idle_.push_back(block);
            idle_bytes_ += block.capacity;
            ASAN_POISON_MEMORY_REGION(block.data, block.sparse ? 0 : block.capacity);
            return enforce_limit(lock, false);
        }
    } catch (const std::exception&) {  // out of threads or memory, so the block is not kept
    }
    lock.unlock();
    destroy(block);
}

SparseBlock& HostPool::allocate_sparse(size_t size, SparseBlock::Ranges ranges, bool zeroed) {
    Lock lock(mutex_);
    Block block = (zeroed ? std::nullopt : take_idle_sparse(size, ranges)).value_or(Block{});
    // With room to spare, it can later serve an array that is a little larger.
    std::unique_ptr<SparseBlock> sparse(
        block.sparse ? block.sparse : new SparseBlock(spill_, size + size / kSlackDivisor));
    in_use_[sparse->data()] = {.data = sparse->data(),
                               .size = sparse->size(),
                               .sparse = sparse.get(),
                               .is_counted = counts_};
    SparseBlock& made = *sparse.release();
    count_again(made);
    lock.unlock();
    try {
        fill(made, ranges, true, zeroed);
    } catch (const std::bad_alloc&) {
        release(made.data(), 0);
        throw;
    }
    return made;
}

void HostPool::provide(SparseBlock& block, SparseBlock::Ranges ranges) {
    fill(block, ranges, false, false);
}

void HostPool::fill(SparseBlock& block, SparseBlock::Ranges ranges, bool is_new, bool zeroed) {
    const size_t missing = block.bytes_in(ranges).missing;
    if (!missing) return;
    Lock lock(mutex_);
    const bool spills = missing >= kSmallest && !fits_budget(lock, missing);
    if (!spills && missing >= kSmallest) make_room(lock, missing);
    lock.unlock();
    if (spills && !block.spill(ranges, zeroed)) throw std::bad_alloc();
    block.keep(ranges, is_new);
    lock.lock();
    count_again(block);
}

void HostPool::give_back(SparseBlock& block, Extent range) {
    block.give_back(range);
    Lock lock(mutex_);
    count_again(block);
}

void HostPool::count_again(const SparseBlock& sparse) {
    Block& block = in_use_.at(sparse.data());
    const size_t before = std::exchange(block.capacity, sparse.bytes_in_memory());
    in_use_bytes_ += block.capacity - before;
    counted_bytes_ += block.is_counted * (block.capacity - before);
    peak_bytes_ = std::max(peak_bytes_, bytes_with_pages());
}

uint64_t HostPool::add_user(size_t workers, bool any_size) {
    Lock lock(mutex_);
    users_[++last_user_] = {workers * kIdleBlocksPerWorker,
                            any_size ? PTRDIFF_MAX : workers * kIdleBytesPerWorker};
    return last_user_;
}

void HostPool::remove_user(uint64_t user) {
    std::unique_ptr<Timer> stopped;  // it is joined after the mutex has been unlocked
    Lock lock(mutex_);
    users_.erase(user);
    if (users_.empty()) stopped = std::move(timer_);
    enforce_limit(lock, true);
    peak_bytes_ = bytes_with_pages() + idle_bytes_;  // the next user's peak may be far lower
}

HostPool::Usage HostPool::usage() const {
    Lock lock(mutex_);
    return {in_use_bytes_, idle_bytes_};
}

void HostPool::set_budget(std::optional<size_t> bytes, bool is_strict) {
    Lock lock(mutex_);
    budget_ = bytes.value_or(kNoBudget);
    counts_ = bytes.has_value();
    is_strict_ = is_strict;
    fits_budget(lock, 0);
}

bool HostPool::fits_budget(Lock& lock, size_t size) {
    const size_t most = budget() - least_window(budget());
    free_idle_while(lock, true, [&] { return counted_bytes_ + idle_bytes_ + size > most; });
    return counted_bytes_ + size <= most || !counts_ || !(is_strict_ || spill_.has_folder());
}

size_t HostPool::spill_window() const {
    Lock lock(mutex_);
    return std::max(budget() - std::min(budget(), counted_bytes_ + idle_bytes_),
                    least_window(budget()));
}

std::unique_ptr<HostPool::FirstWrite> HostPool::expect_write(void* data, size_t size) {
    if (size <= kLargestFromMalloc) return nullptr;
    Lock lock(mutex_);
    const auto found = in_use_.find(data);
    if (found == in_use_.end()) return nullptr;
    Block& block = found->second;
    if (!std::exchange(block.is_reserved, false) || block.size != size) return nullptr;
    auto write = std::make_unique<FirstWrite>(*this, block.data, block.capacity);
    expected_bytes_ += block.capacity;
    return write;
}

void HostPool::FirstWrite::start() {
    // Someone may have written the block another way, or registered its pages with a device.
    const bool is_untouched = pages::are_absent(data_, capacity_);
    const size_t capacity = std::exchange(capacity_, 0);
    Lock lock(pool_.mutex_);
    pool_.expected_bytes_ -= capacity;
    const std::optional<Block> idle = is_untouched ? pool_.take_idle(capacity) : std::nullopt;
    pool_.make_room(lock, 0);
    pool_.enforce_limit(lock, false);
    lock.unlock();
    if (!idle) return;
    pages::move(idle->data, data_, capacity);
    destroy(*idle);
}

HostPool::FirstWrite::~FirstWrite() {
    if (!capacity_) return;
    Lock lock(pool_.mutex_);
    pool_.expected_bytes_ -= capacity_;
    pool_.enforce_limit(lock, false);
}

HostPool::Block HostPool::make(size_t size, bool zeroed, bool aligns) {
    Block block{.capacity = size};
    if (size > kLargestFromMalloc) {
        block.capacity = pages::rounded_up(size);
        block.data = pages::map(block.capacity, block.mapping);
    } else if (void* data; aligns) {
        if (!posix_memalign(&data, pages::kHugePage, size)) block.data = static_cast<char*>(data);
    } else {
        block.data = static_cast<char*>(zeroed ? std::calloc(size, 1) : std::malloc(size));
    }
    if (block.data && (aligns || size >= 2 * pages::kHugePage))
        pages::prefer_huge(block.data, block.capacity);
    return block;
}

void HostPool::destroy(const Block& block) {
    if (block.sparse) return delete block.sparse;
    block.mapping ? pages::unmap(block.mapping, block.capacity) : std::free(block.data);
}

std::optional<HostPool::Block> HostPool::take_in_use(void* data) {
    const auto entry = in_use_.extract(data);
    if (!entry) return std::nullopt;
    in_use_bytes_ -= entry.mapped().capacity;
    counted_bytes_ -= entry.mapped().is_counted * entry.mapped().capacity;
    return entry.mapped();
}

// The latest is the likeliest to be in the cache.
std::optional<HostPool::Block> HostPool::take_idle(size_t size) {
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Block& block) {
        return !block.sparse && block.capacity >= size &&
               block.capacity - size <= size / kSlackDivisor;
    });
    return found == idle_.rend() ? std::nullopt : std::optional(take_idle(found));
}

std::optional<HostPool::Block> HostPool::take_idle_sparse(size_t size, SparseBlock::Ranges ranges) {
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Block& block) {
        if (!block.sparse || block.size < size) return false;
        // Its ends may have been rounded to huge pages.
        const auto [useful, missing] = block.sparse->bytes_in(ranges);
        const size_t allowed = useful / kSparseSlackDivisor;
        return missing <= allowed &&
               block.capacity - useful <=
                   allowed + std::min(useful, pages::kHugePage * ranges.size());
    });
    return found == idle_.rend() ? std::nullopt : std::optional(take_idle(found));
}

HostPool::Block HostPool::take_idle(std::deque<Block>::reverse_iterator found) {
    const Block block = *found;
    idle_.erase(found.base() - 1);
    idle_bytes_ -= block.capacity;
    ASAN_UNPOISON_MEMORY_REGION(block.data, block.capacity);
    return block;
}

// `free` may keep a block's pages for malloc's next caller. `discard_pages` says that none is due.
template <class Condition>
void HostPool::free_idle_while(Lock& lock, bool discard_pages, Condition&& holds) {
    while (!idle_.empty() && holds()) {
        const Block block = idle_.front();
        idle_.pop_front();
        idle_bytes_ -= block.capacity;
        lock.unlock();
        ASAN_UNPOISON_MEMORY_REGION(block.data, block.capacity);
        if (discard_pages && !block.sparse) pages::discard(block.data, block.capacity);
        destroy(block);
        lock.lock();
    }
}

// A task that never ran may outlive its block, so more may be expected than is in use.
size_t HostPool::bytes_with_pages() const {
    return in_use_bytes_ - std::min(expected_bytes_, in_use_bytes_);
}

void HostPool::make_room(Lock& lock, size_t fresh_bytes) {
    peak_bytes_ = std::max(peak_bytes_, bytes_with_pages());
    free_idle_while(lock, false, [&] {
        if (bytes_with_pages() + idle_bytes_ + fresh_bytes <= peak_bytes_) return false;
        size_t sparse = 0;
        for (const Block& block : idle_) sparse += block.sparse ? block.capacity : 0;
        const size_t counted = idle_bytes_ - std::min(sparse, kSparseBeyondPeak);
        return counted && bytes_with_pages() + counted + fresh_bytes > peak_bytes_;
    });
}

void HostPool::enforce_limit(Lock& lock, bool discard_pages) {
    free_idle_while(lock, discard_pages, [&] {
        return std::ranges::none_of(users_, [&](const auto& user) {
            const Limit& limit = user.second;
            return idle_.size() <= limit.blocks && idle_bytes_ <= limit.bytes + expected_bytes_;
        });
    });
}

void HostPool::start_timer() {
    if (timer_ && !timer_->has_ended) return;
    auto timer = std::make_unique<Timer>();
    timer->thread = std::thread([this, &self = *timer, stop = timer->stop.get_future()] {
        // It waits first, so that a block that is reused at once does not end it.
        Clock::time_point due = Clock::now() + keep_for_;
        while (stop.wait_until(due) == std::future_status::timeout) {
            Lock lock(mutex_);
            free_idle_while(lock, true, [&] {
                return (due = idle_.front().idle_since + keep_for_) <= Clock::now();
            });
            if ((self.has_ended = idle_.empty())) return;
        }
    });
    timer_ = std::move(timer);
}

}  // namespace starloom
