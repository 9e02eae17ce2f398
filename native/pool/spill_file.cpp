#include "pool/spill_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>
#ifdef __linux__
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <utility>
#include <vector>

#include "pool/pages.hpp"

namespace starloom {
namespace {

constexpr size_t kMostAddresses = size_t{1} << 43;
constexpr size_t kCopiedAtOnce = 1 << 20;

[[noreturn]] void fail(int error) { throw std::system_error(error, std::generic_category()); }

// Where it can't be made without a name, it has one for an instant.
int open_nameless(const std::string& folder) {
    int file = -1;
#ifdef __linux__
    file = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
#endif
    std::string name = folder + "/starloom-XXXXXX";
    if (file < 0 && (file = mkostemp(name.data(), O_CLOEXEC)) >= 0) unlink(name.c_str());
    if (file < 0) fail(errno);
#ifdef __linux__
    int in_place = FS_NOCOW_FL;  // Btrfs would otherwise need new space for each write
    if (struct statfs system; !fstatfs(file, &system) && system.f_type == BTRFS_SUPER_MAGIC)
        ioctl(file, FS_IOC_SETFLAGS, &in_place);
#endif
    return file;
}

// Without this test, a request that is too large would fill the disk before it failed.
void require_space(int file, size_t bytes) {
    if (struct statvfs disk;
        !fstatvfs(file, &disk) && disk.f_blocks && bytes > size_t(disk.f_bavail) * disk.f_frsize)
        fail(ENOSPC);
}

void read_exactly(int file, std::vector<char>& into, size_t offset) {
    if (pread(file, into.data(), into.size(), offset) != ssize_t(into.size())) fail(EIO);
}

#ifdef __linux__

constexpr int kPopulateRead = 22, kPopulateWrite = 23;  // from Linux 5.14

int reserve(int file, size_t offset, size_t bytes) { return posix_fallocate(file, offset, bytes); }

bool punch(int file, size_t offset, size_t bytes) {
    return !fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

#else

int reserve(int, size_t, size_t) { return ENOTSUP; }
bool punch(int, size_t, size_t) { return false; }

#endif

}  // namespace

// One mapping serves all blocks, since a process may have only so many.
SpillFile::SpillFile(std::string path, size_t least)
    : folder(std::move(path)), file_(open_nameless(folder)) {
    struct statvfs disk{};
    fstatvfs(file_, &disk);
    least = pages::rounded_up(least) + pages::kHugePage;
    for (size_t size = std::min(2 * size_t(disk.f_blocks) * disk.f_frsize, kMostAddresses);;
         size /= 16) {
        capacity_ = std::max(pages::rounded_up(size), least);
        void* mapping = mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
        if (mapping != MAP_FAILED) {
            base_ = static_cast<char*>(mapping);
            break;
        }
        if (const int error = errno; capacity_ == least) close(file_), fail(error);
    }
    pages::prefer_huge(base_, capacity_);
    gaps_[0] = capacity_;
}

SpillFile::~SpillFile() {
    munmap(base_, capacity_);
    for (int file : {file_, copy_}) {
        if (file >= 0) close(file);
    }
}

bool SpillFile::is_on_disk(const std::string& folder) {
#ifdef __linux__
    struct statfs system;
    return !statfs(folder.c_str(), &system) && system.f_type != TMPFS_MAGIC &&
           system.f_type != RAMFS_MAGIC && !access(folder.c_str(), W_OK | X_OK);
#else
    return false;
#endif
}

char* SpillFile::allocate(size_t size, bool zeroed, char* alias) {
    require_space(file_, size);
    size = pages::rounded_up(size);
    auto padding = [&](size_t offset) { return alias ? -offset % pages::kHugePage : 0; };
    const auto gap = std::ranges::find_if(
        gaps_, [&](auto& each) { return each.second >= padding(each.first) + size; });
    if (gap == gaps_.end()) return nullptr;
    const size_t before = padding(gap->first);
    const size_t offset = gap->first + before, room = gap->second - before;
    int error;
    while ((error = reserve(file_, offset, size)) == EINTR) {
    }
    if (!error && alias &&
        mmap(alias, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_, offset) ==
            MAP_FAILED)
        error = errno;
    if (error) punch(file_, offset, size), fail(error);
    if (alias) aliases_[offset] = alias, pages::prefer_huge(alias, size);
    gap->second = before;
    if (!before) gaps_.erase(gap);
    if (room > size) gaps_[offset + size] = room - size;
    blocks_[offset] = size;
    used_bytes_ += size;
    extent_ = std::max(extent_, offset + size);
    if (zeroed && !gaps_are_zero_) std::memset(base_ + offset, 0, size);
    return base_ + offset;
}

void SpillFile::release(void* block) {
    size_t offset = offset_of(block), size = blocks_.extract(offset).mapped();
    used_bytes_ -= size;
    if (const auto alias = aliases_.extract(offset)) unmap_pages(alias.mapped(), size);
    unmap_pages(base_ + offset, size);  // a network library that has registered them sees this
    if (is_inherited_) return;
    gaps_are_zero_ &= punch(file_, offset, size);
    if (const auto after = gaps_.extract(offset + size)) size += after.mapped();
    if (auto before = gaps_.lower_bound(offset); before != gaps_.begin()) {
        if (--before; before->first + before->second == offset)
            offset = before->first, size += before->second;
    }
    gaps_[offset] = size;
}

bool SpillFile::copy_is_current() const {
    std::vector<char> ours, theirs;
    for (const auto& [offset, size] : blocks_) {
        for (size_t done = 0; done < size; done += ours.size()) {
            ours.resize(std::min(kCopiedAtOnce, size - done));
            theirs.resize(ours.size());
            read_exactly(file_, ours, offset + done);
            const ssize_t count = pread(copy_, theirs.data(), theirs.size(), offset + done);
            if (count != ssize_t(theirs.size()) || ours != theirs) return false;
        }
    }
    return true;
}

void SpillFile::copy_for_child() try {
    for_child_ = Copy::Made;
    if (copy_ >= 0 && copy_is_current()) return;
    if (copy_ >= 0) close(std::exchange(copy_, -1));
    require_space(copy_ = open_nameless(folder), used_bytes_);
    std::vector<char> part;
    for (const auto& [offset, size] : blocks_) {
        for (size_t done = 0; done < size; done += part.size()) {
            part.resize(std::min(kCopiedAtOnce, size - done));
            read_exactly(file_, part, offset + done);
            const ssize_t count = pwrite(copy_, part.data(), part.size(), offset + done);
            if (count != ssize_t(part.size())) fail(count < 0 ? errno : ENOSPC);
        }
    }
} catch (const std::system_error& error) {
    std::fprintf(stderr,
                 "Starloom can't copy its spilled data in %s for a forked child: %s. The child "
                 "will crash if it uses that data.\n",
                 folder.c_str(), error.code().message().c_str());
    if (copy_ >= 0) close(std::exchange(copy_, -1));
    for_child_ = Copy::Failed;
}

// A fork that Python does not announce is nearly always followed by an exec.
void SpillFile::after_fork(bool is_child) {
    const Copy copy = std::exchange(for_child_, Copy::NotAskedFor);
    if (!is_child || std::exchange(is_inherited_, true)) return;
    const int access = copy == Copy::Failed ? PROT_NONE : PROT_READ | PROT_WRITE;
    auto make_private = [&](char* data, size_t bytes, size_t offset) {
        if (mmap(data, bytes, access, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                 copy == Copy::Made ? copy_ : file_, offset) == MAP_FAILED)
            mprotect(data, bytes, PROT_NONE);
    };
    make_private(base_, capacity_, 0);
    for (const auto& [offset, alias] : aliases_) make_private(alias, blocks_.at(offset), offset);
    for (int* file : {&file_, &copy_}) {
        if (*file >= 0) close(std::exchange(*file, -1));
    }
}

void SpillFile::unmap_pages(char* data, size_t bytes) const { pages::discard(data, bytes); }

void SpillFile::check_writes() const { sync(capacity_, 1, false); }

#ifdef __linux__

void SpillFile::map_pages(char* data, size_t bytes, bool for_writing) const {
    madvise(data, bytes, for_writing ? kPopulateWrite : kPopulateRead);
}

void SpillFile::start_reading(char* data, size_t bytes) const {
    posix_fadvise(file_, offset_of(data), bytes, POSIX_FADV_WILLNEED);
}

void SpillFile::start_writing(char* data, size_t bytes) const {
    sync_file_range(file_, offset_of(data), bytes, SYNC_FILE_RANGE_WRITE);
}

void SpillFile::uncache(char* data, size_t bytes) const {
    sync(offset_of(data), bytes, true);
    posix_fadvise(file_, offset_of(data), bytes, POSIX_FADV_DONTNEED);
}

void SpillFile::clear(char* data, size_t bytes) const {
    unmap_pages(data, bytes);
    fallocate(file_, FALLOC_FL_ZERO_RANGE | FALLOC_FL_KEEP_SIZE, offset_of(data), bytes);
}

// It reports any write to the file that has failed since it was last called.
void SpillFile::sync(size_t offset, size_t bytes, bool writes) const {
    const int steps = SYNC_FILE_RANGE_WAIT_AFTER | (writes ? SYNC_FILE_RANGE_WRITE : 0);
    if (!sync_file_range(file_, offset, bytes, steps)) return;
    if (errno != EIO && errno != ENOSPC && errno != EDQUOT) return;
    std::fprintf(stderr, "Starloom stops, since a write of its spilled data in %s failed: %s\n",
                 folder.c_str(), std::strerror(errno));
    _exit(1);
}

#else

void SpillFile::map_pages(char*, size_t, bool) const {}
void SpillFile::start_reading(char*, size_t) const {}
void SpillFile::start_writing(char*, size_t) const {}
void SpillFile::uncache(char*, size_t) const {}
void SpillFile::clear(char*, size_t) const {}
void SpillFile::sync(size_t, size_t, bool) const {}

#endif

}  // namespace starloom
