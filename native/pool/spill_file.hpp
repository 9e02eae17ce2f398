// A nameless file whose bytes have addresses, so that the system can move them to the disk.
//
// Any code may use those addresses at any time. Only `clear` changes what it finds there.
#pragma once

#include <map>
#include <string>

namespace starloom {

class SpillFile {
  public:
    // Throws std::system_error. `least` is a size that it must be able to hold.
    SpillFile(std::string folder, size_t least);
    SpillFile(const SpillFile&) = delete;
    ~SpillFile();
    // False for a folder that is missing, can't be written, or is itself in memory.
    static bool is_on_disk(const std::string& folder);

    const std::string folder;
    char* base() const { return base_; }
    bool contains(const void* data) const { return data >= base_ && data < base_ + capacity_; }

    // The owner guards these. A block has its space on the disk from the start, so that no write
    // can find the disk full. Null if no addresses are left. Throws std::system_error.
    // With an `alias`, the block's bytes also appear at that address, in place of what was there.
    // It and the size are multiples of a huge page. Its owner unmaps it after `release`.
    char* allocate(size_t size, bool zeroed, char* alias);
    size_t size_of(const void* block) const { return blocks_.at(offset_of(block)); }
    void release(void* block);
    size_t used_bytes() const { return used_bytes_; }
    size_t extent() const { return extent_; }

    // A child would share the file with its parent, so the parent copies it for the child first.
    void copy_for_child();
    void after_fork(bool is_child);
    bool is_inherited() const { return is_inherited_; }

    // Any thread may call these, on whole pages, unless the file is inherited.
    void map_pages(char* data, size_t bytes, bool for_writing) const;
    void unmap_pages(char* data, size_t bytes) const;
    void start_reading(char* data, size_t bytes) const;
    void start_writing(char* data, size_t bytes) const;
    // Waits until they are on the disk, and drops them from the system's cache.
    void uncache(char* data, size_t bytes) const;
    // For dead data, which is then neither written nor read.
    void clear(char* data, size_t bytes) const;
    // Ends the process if the disk has lost a write, since no value could be trusted after that.
    void check_writes() const;

  private:
    size_t offset_of(const void* data) const { return static_cast<const char*>(data) - base_; }
    bool copy_is_current() const;
    void sync(size_t offset, size_t bytes, bool writes) const;

    int file_ = -1;
    char* base_ = nullptr;
    size_t capacity_ = 0;
    std::map<size_t, size_t> blocks_, gaps_;  // sizes by offset
    std::map<size_t, char*> aliases_;         // by offset
    size_t used_bytes_ = 0, extent_ = 0;
    bool gaps_are_zero_ = true;

    int copy_ = -1;  // children never write it, so all that were forked from one state share it
    enum class Copy { NotAskedFor, Made, Failed } for_child_ = Copy::NotAskedFor;
    bool is_inherited_ = false;
};

}  // namespace starloom
