// The blocks that don't fit the memory budget, and which of their pages are resident.
//
// They live in spill files, where any access works. Tasks announce what they will use, so that the
// pages that leave memory are those that are needed last, and the next ones are read ahead.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "pool/spill_file.hpp"

namespace starloom {

// Any thread may call any method. Its mutex is taken after all others.
class Spill {
    struct Chunk;
    struct File;

  public:
    static constexpr size_t kChunk = 2 << 20;  // the unit of residence

    struct Settings {
        std::vector<std::string> folders;
        bool is_default = true;  // so it takes the first of those that is on a disk
        size_t cache_bytes = 0;  // what the system may keep of the pages that have left
    };
    struct Range {
        char* data;
        size_t bytes;
        bool writes;
        bool is_dense;  // it uses most of those bytes
    };
    // Bytes that have left the budget changed, and come back; and the time that workers spent.
    struct Totals {
        uint64_t written_bytes = 0, read_bytes = 0, nanoseconds = 0;
        size_t used_bytes = 0, resident_bytes = 0;
    };
    class Claim;

    // `window` gives the bytes that may be resident now.
    explicit Spill(std::function<size_t()> window) : window_(std::move(window)) {}
    void configure(Settings settings);
    bool is_in_use() const { return is_in_use_.load(std::memory_order_relaxed); }
    bool has_folder();

    // Null if it fails, and then `failure` says why. A block with an `alias` is whole chunks, and
    // is used only at that address. The result then serves only to release it.
    void* allocate(size_t size, bool zeroed, char* alias = nullptr) noexcept;
    bool contains(const void* data);
    // Zero for a block that is not spilled, which `release` leaves alone.
    size_t size_of(const void* block);
    bool release(void* block) noexcept;
    std::string failure();
    void forget_failure();
    Totals totals();

    // For each task, in the order of submission. Null if it uses no spilled memory.
    std::unique_ptr<Claim> claim(std::span<const Range> ranges);
    // Around the task. Both may wait for the disk.
    void begin(Claim& claim);
    void end(std::unique_ptr<Claim> claim);
    // Nothing will read what the tasks so far leave in this range. Until they have ended, only
    // tasks may use it.
    void expire(char* data, size_t bytes);

    // For code that is no task, and has just used this range. It need not wait for the watching
    // thread, which may lag on a crowded machine.
    void unmap_unannounced(char* data, size_t bytes);

    void copy_for_child();
    void before_fork() { mutex_.lock(); }
    void after_fork(bool is_child);

  private:
    using Lock = std::unique_lock<std::mutex>;
    using ChunkRef = std::shared_ptr<Chunk>;  // it keeps its file open

    struct Chunk {
        Chunk(File& file, char* data) : file(file), data(data) {}
        bool is_dead() const { return !uses.empty() && uses.front() % 2; }

        File& file;
        char* const data;
        char* alias = nullptr;  // once that is released, it may be the address of anything
        // The even numbers are unfinished claims. At an odd one, its contents expire.
        std::vector<uint64_t> uses;
        uint64_t last_use = 0;
        int pins = 0;
        std::atomic<bool> is_resident{false};
        bool has_data = false, is_changed = false;
        bool is_cached = false;  // as far as we know
        bool is_busy = false;    // it is being cleared
    };
    struct File : SpillFile {
        using SpillFile::SpillFile;
        std::deque<Chunk> chunks;
    };

    struct Alias {
        char* block;
        size_t size;
    };

    const std::string* folder() const;
    std::shared_ptr<File> file_of(const void* data) const;
    template <class Visit>
    void for_each_chunk_in_file(char* data, size_t bytes, Visit&& visit);
    // It also finds those that have an alias in the range.
    template <class Visit>
    void for_each_chunk(char* data, size_t bytes, Visit&& visit);
    bool overflows_cache(size_t window) const;
    // These unlock while they wait for the disk.
    void make_room(Lock& lock, size_t window);
    void clear(Lock& lock, std::span<const ChunkRef> dead);
    void read_ahead(Lock& lock, size_t window);
    void unmap_unannounced_aliases();
    void watch();

    const std::function<size_t()> window_;
    std::atomic<bool> is_in_use_{false};
    std::mutex mutex_;  // guards all that follows, and the files and chunks
    std::unique_ptr<std::condition_variable> cleared_ = std::make_unique<std::condition_variable>();
    Settings settings_;
    std::vector<std::shared_ptr<File>> files_;
    std::map<const char*, Alias> aliases_;  // by their ends
    std::vector<ChunkRef> resident_;
    std::deque<ChunkRef> cached_;         // in the order that they left
    std::map<uint64_t, Claim*> waiting_;  // that have not begun
    uint64_t last_claim_ = 0;
    Totals totals_;
    std::string failure_;
    bool is_watched_ = false;
};

class Spill::Claim {
  public:
    // Needs no lock, and so may be out of date.
    size_t missing_bytes() const {
        size_t bytes = 0;
        for (const Use& use : uses_)
            bytes += use.chunk->is_resident.load(std::memory_order_relaxed) ? 0 : kChunk;
        return bytes;
    }

  private:
    friend class Spill;
    struct Use {
        ChunkRef chunk;
        Range range;  // within it
    };

    uint64_t number_ = 0;
    std::vector<Use> uses_;
};

}  // namespace starloom
