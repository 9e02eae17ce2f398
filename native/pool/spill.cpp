#include "pool/spill.hpp"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <thread>
#include <utility>

#include "pool/pages.hpp"

namespace starloom {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod(10);
constexpr size_t kUnwatchedBytes = 16 << 20;
constexpr size_t kLeastCached = 32 << 20;  // so that the disk can write while the workers go on
constexpr size_t kMostReadAhead = 64 << 20;
constexpr int kClaimsReadAhead = 16;

}  // namespace

void Spill::configure(Settings settings) {
    Lock lock(mutex_);
    settings_ = std::move(settings);
    failure_.clear();
}

const std::string* Spill::folder() const {
    const auto found = std::ranges::find_if(settings_.folders, [&](const std::string& each) {
        return !settings_.is_default || SpillFile::is_on_disk(each);
    });
    return found == settings_.folders.end() ? nullptr : &*found;
}

bool Spill::has_folder() {
    Lock lock(mutex_);
    return folder();
}

void* Spill::allocate(size_t size, bool zeroed, char* alias) noexcept {
    Lock lock(mutex_);
    const std::string* where = folder();
    if (!where) {
        failure_ = "the memory budget is used up, and none of these is a folder on a disk:";
        for (const std::string& each : settings_.folders) failure_ += " " + each;
        return nullptr;
    }
    try {
        char* block = nullptr;
        for (const auto& file : files_) {
            if (!block && file->folder == *where && !file->is_inherited())
                block = file->allocate(size, zeroed, alias);
        }
        if (!std::exchange(is_watched_, true)) std::thread([this] { watch(); }).detach();
        if (!block) {
            const auto file = std::make_shared<File>(*where, size);
            block = file->allocate(size, zeroed, alias);
            files_.push_back(file);
        }
        File& file = *file_of(block);
        while (file.chunks.size() * kChunk < file.extent())
            file.chunks.emplace_back(file, file.base() + file.chunks.size() * kChunk);
        for (size_t done = 0; alias && done < size; done += kChunk)
            file.chunks[(block + done - file.base()) / kChunk].alias = alias + done;
        if (alias) aliases_[alias + size] = {block, size};
        totals_.used_bytes += file.size_of(block);
        is_in_use_ = true;
        failure_.clear();
        return block;
    } catch (const std::system_error& error) {
        failure_ = "the memory budget is used up, and " + std::to_string(size) +
                   " more bytes can't be spilled to " + *where + ": " + error.code().message();
    } catch (const std::bad_alloc&) {
    }
    return nullptr;
}

std::shared_ptr<Spill::File> Spill::file_of(const void* data) const {
    const auto found = std::ranges::find_if(files_, [&](auto& f) { return f->contains(data); });
    return found == files_.end() ? nullptr : *found;
}

template <class Visit>
void Spill::for_each_chunk_in_file(char* data, size_t bytes, Visit&& visit) {
    const std::shared_ptr<File> file = file_of(data);
    if (!file || file->is_inherited()) return;
    for (size_t i = (data - file->base()) / kChunk; i < file->chunks.size(); ++i) {
        Chunk& chunk = file->chunks[i];
        char *begin = std::max(data, chunk.data),
             *end = std::min(data + bytes, chunk.data + kChunk);
        if (begin >= end) break;
        visit(ChunkRef(file, &chunk), begin, size_t(end - begin));
    }
}

template <class Visit>
void Spill::for_each_chunk(char* data, size_t bytes, Visit&& visit) {
    for_each_chunk_in_file(data, bytes, visit);
    for (auto at = aliases_.upper_bound(data); at != aliases_.end(); ++at) {
        const auto& [block, size] = at->second;
        const char* alias = at->first - size;
        if (alias >= data + bytes) break;
        const size_t begin = std::max<ptrdiff_t>(data - alias, 0);
        const size_t end = std::min<size_t>(data + bytes - alias, size);
        for_each_chunk_in_file(block + begin, end - begin,
                               [&](ChunkRef chunk, char* in_file, size_t count) {
                                   char* used = chunk->alias + (in_file - chunk->data);
                                   visit(std::move(chunk), used, count);
                               });
    }
}

bool Spill::contains(const void* data) {
    Lock lock(mutex_);
    const auto alias = aliases_.upper_bound(static_cast<const char*>(data));
    return file_of(data) || (alias != aliases_.end() && data >= alias->first - alias->second.size);
}

size_t Spill::size_of(const void* block) {
    if (!is_in_use()) return 0;
    Lock lock(mutex_);
    const std::shared_ptr<File> file = file_of(block);
    return file ? file->size_of(block) : 0;
}

bool Spill::release(void* block) noexcept {
    if (!is_in_use()) return false;
    Lock lock(mutex_);
    const std::shared_ptr<File> file = file_of(block);
    if (!file) return false;
    const size_t size = file->size_of(block);
    const bool was_last = file->used_bytes() == size;
    bool was_resident = false;
    if (const char* alias = file->chunks[(static_cast<char*>(block) - file->base()) / kChunk].alias)
        aliases_.erase(alias + size);
    for_each_chunk_in_file(static_cast<char*>(block), size,
                           [&](const ChunkRef& chunk, char*, size_t bytes) {
                               chunk->alias = nullptr;
                               if (bytes < kChunk || chunk->pins) return;
                               was_resident |= chunk->is_resident.exchange(false);
                               chunk->has_data = chunk->is_changed = chunk->is_cached = false;
                           });
    auto is_gone = [&](const ChunkRef& chunk) { return was_last && &chunk->file == file.get(); };
    if (was_resident || was_last)
        std::erase_if(resident_, [&](auto& each) { return !each->is_resident || is_gone(each); });
    file->release(block);
    totals_.used_bytes -= size;
    if (was_last) std::erase_if(cached_, is_gone), std::erase(files_, file);
    is_in_use_ = !files_.empty();
    return true;
}

std::string Spill::failure() {
    Lock lock(mutex_);
    return failure_;
}

void Spill::forget_failure() {
    Lock lock(mutex_);
    failure_.clear();
}

Spill::Totals Spill::totals() {
    Lock lock(mutex_);
    totals_.resident_bytes = resident_.size() * kChunk;
    return totals_;
}

void Spill::copy_for_child() {
    Lock lock(mutex_);
    for (const auto& file : files_) {
        if (!file->is_inherited()) file->copy_for_child();
    }
}

void Spill::after_fork(bool is_child) {
    Lock lock(mutex_, std::adopt_lock);
    for (const auto& file : files_) file->after_fork(is_child);
    if (!is_child) return;
    resident_.clear(), cached_.clear(), waiting_.clear();
    is_watched_ = false;
    static_cast<void>(cleared_.release());  // threads that the child lacks may be waiting for it
    cleared_ = std::make_unique<std::condition_variable>();
}

std::unique_ptr<Spill::Claim> Spill::claim(std::span<const Range> ranges) {
    auto claim = std::make_unique<Claim>();
    Lock lock(mutex_);
    const uint64_t number = claim->number_ = last_claim_ += 2;
    for (const Range& range : ranges) {
        for_each_chunk(range.data, range.bytes, [&](ChunkRef chunk, char* data, size_t bytes) {
            // If no task has written it, the program has.
            chunk->has_data |= !range.writes && chunk->uses.empty();
            chunk->uses.push_back(number);
            claim->uses_.push_back({std::move(chunk), {data, bytes, range.writes, range.is_dense}});
        });
    }
    if (claim->uses_.empty()) return nullptr;
    waiting_[number] = claim.get();
    return claim;
}

void Spill::expire(char* data, size_t bytes) {
    if (!is_in_use()) return;
    Lock lock(mutex_);
    for_each_chunk(data, bytes, [&](const ChunkRef& chunk, char*, size_t covered) {
        if (covered == kChunk && !chunk->uses.empty()) chunk->uses.push_back(last_claim_ + 1);
    });
}

// While the system's cache can hold all that is spilled, nothing need wait for the disk.
bool Spill::overflows_cache(size_t window) const {
    return totals_.used_bytes > window + settings_.cache_bytes;
}

void Spill::begin(Claim& claim) {
    const auto start = std::chrono::steady_clock::now();
    const size_t window = window_();
    Lock lock(mutex_);
    cleared_->wait(lock, [&] {
        return std::ranges::none_of(claim.uses_, [](auto& use) { return use.chunk->is_busy; });
    });
    waiting_.erase(claim.number_);
    std::vector<ChunkRef> dead;
    std::vector<const Claim::Use*> missing;
    for (const Claim::Use& use : claim.uses_) {
        Chunk& chunk = *use.chunk;
        if (!chunk.is_resident.exchange(true)) {
            resident_.push_back(use.chunk);
            missing.push_back(&use);
            if (chunk.is_dead() && chunk.has_data && !chunk.is_cached) dead.push_back(use.chunk);
            if (chunk.has_data && !chunk.is_dead()) totals_.read_bytes += kChunk;
        }
        std::erase_if(chunk.uses, [&](uint64_t at) { return at % 2 && at < claim.number_; });
        ++chunk.pins;
        chunk.last_use = claim.number_;
    }
    clear(lock, dead);
    make_room(lock, window);
    if (overflows_cache(window)) read_ahead(lock, window);
    lock.unlock();
    for (const Claim::Use* use : missing) {  // one call costs far less than a fault for each page
        const Range& range = use->range;
        const size_t before = (range.data - use->chunk->data) % pages::rounded_up(1);
        if (range.is_dense)
            use->chunk->file.map_pages(range.data - before, range.bytes + before, range.writes);
    }
    const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
    lock.lock();
    totals_.nanoseconds += taken.count();
}

void Spill::end(std::unique_ptr<Claim> claim) {
    const size_t window = window_();
    Lock lock(mutex_);
    std::vector<ChunkRef> dead;
    for (const auto& [chunk, range] : claim->uses_) {
        --chunk->pins;
        chunk->has_data = true;
        chunk->is_changed |= range.writes;
        chunk->uses.erase(std::ranges::lower_bound(chunk->uses, claim->number_));
        // With no task to come, the program may be the next to write it. So this is the last
        // chance.
        if (chunk->is_dead() && std::ranges::all_of(chunk->uses, [](auto at) { return at % 2; })) {
            chunk->uses.clear();
            chunk->is_changed = false;
            if (overflows_cache(window)) dead.push_back(chunk);
        }
    }
    clear(lock, dead);
}

void Spill::clear(Lock& lock, std::span<const ChunkRef> dead) {
    if (dead.empty()) return;
    for (const ChunkRef& chunk : dead) chunk->is_busy = true, chunk->has_data = false;
    lock.unlock();
    for (const ChunkRef& chunk : dead) chunk->file.clear(chunk->data, kChunk);
    lock.lock();
    for (const ChunkRef& chunk : dead) chunk->is_busy = false;
    cleared_->notify_all();
}

void Spill::make_room(Lock& lock, size_t window) {
    const size_t most = window / kChunk;
    if (resident_.size() <= most) return;
    // Dead ones go first, then the stalest of those that no task wants, and then the last wanted.
    auto worth = [](const ChunkRef& chunk) -> std::pair<int, uint64_t> {
        if (chunk->pins || chunk->is_busy) return {3, 0};
        if (chunk->uses.empty()) return {1, chunk->last_use};
        return {chunk->is_dead() ? 0 : 2, ~chunk->uses.front()};
    };
    // A few more than needed leave, so that the search is rare.
    auto last = resident_.begin() + (resident_.size() - most + most / 64);
    std::ranges::nth_element(resident_, last, {}, worth);
    last = std::partition(resident_.begin(), last, [&](auto& c) { return worth(c).first < 3; });
    const std::vector<ChunkRef> leaving(resident_.begin(), last);
    resident_.erase(resident_.begin(), last);

    const bool uses_disk = overflows_cache(window);
    std::vector<ChunkRef> dead, changed, stale;
    for (const ChunkRef& chunk : leaving) {
        chunk->is_resident = false;
        chunk->is_cached = true;
        const bool must_be_written = std::exchange(chunk->is_changed, false) && !chunk->is_dead();
        totals_.written_bytes += must_be_written * kChunk;
        if (!uses_disk) continue;
        chunk->is_dead() ? dead.push_back(chunk) : cached_.push_back(chunk);
        if (must_be_written) changed.push_back(chunk);
    }
    for (; cached_.size() * kChunk > std::max(settings_.cache_bytes, kLeastCached);
         cached_.pop_front()) {
        if (Chunk& chunk = *cached_.front();
            !chunk.is_resident && std::exchange(chunk.is_cached, false))
            stale.push_back(cached_.front());
    }
    // An alias is valid only under the lock.
    for (const ChunkRef& chunk : leaving) {
        if (chunk->alias) chunk->file.unmap_pages(chunk->alias, kChunk);
    }
    clear(lock, dead);
    lock.unlock();
    for (const ChunkRef& chunk : leaving) chunk->file.unmap_pages(chunk->data, kChunk);
    for (const ChunkRef& chunk : changed) chunk->file.start_writing(chunk->data, kChunk);
    for (const ChunkRef& chunk : stale) chunk->file.uncache(chunk->data, kChunk);
    lock.lock();
}

void Spill::read_ahead(Lock& lock, size_t window) {
    std::vector<ChunkRef> wanted;
    size_t ahead = 0;
    auto next = waiting_.begin();
    for (int i = 0; i < kClaimsReadAhead && next != waiting_.end(); ++i, ++next) {
        for (const auto& [chunk, range] : next->second->uses_) {
            if (chunk->is_resident || !chunk->has_data || chunk->is_dead() || !range.is_dense)
                continue;
            if ((ahead += kChunk) > std::min(window / 4, kMostReadAhead)) break;
            if (!std::exchange(chunk->is_cached, true)) wanted.push_back(chunk);
        }
    }
    lock.unlock();
    for (const ChunkRef& chunk : wanted) chunk->file.start_reading(chunk->data, kChunk);
    lock.lock();
}

void Spill::unmap_unannounced(char* data, size_t bytes) {
    if (!is_in_use()) return;
    Lock lock(mutex_);
    for_each_chunk(data, bytes, [&](const ChunkRef& chunk, char*, size_t) {
        if (!chunk->is_resident)
            chunk->file.unmap_pages(chunk->alias ? chunk->alias : chunk->data, kChunk);
    });
}

void Spill::unmap_unannounced_aliases() {
    for (const auto& [end, alias] : aliases_) {
        char* first = const_cast<char*>(end) - alias.size;
        size_t bytes = 0;
        for_each_chunk_in_file(alias.block, alias.size, [&](const ChunkRef& chunk, char*, size_t) {
            if (!chunk->is_resident) return void(bytes += kChunk);
            pages::discard(std::exchange(first, chunk->alias + kChunk), std::exchange(bytes, 0));
        });
        pages::discard(first, bytes);
    }
}

// Code that is no task, such as NumPy's own, brings in pages unannounced. This thread unmaps them.
void Spill::watch() {
    const size_t libraries = pages::shared_resident_bytes();
    for (size_t others = libraries;;) {
        std::this_thread::sleep_for(kWatchPeriod);
        const size_t window = window_(), mapped = pages::shared_resident_bytes();
        Lock lock(mutex_);
        make_room(lock, window);
        std::vector<std::shared_ptr<File>> files = files_;
        std::erase_if(files, [](const auto& file) { return file->is_inherited(); });
        if (!(is_watched_ = !files.empty())) return;

        const bool is_over = mapped > others + window + kUnwatchedBytes;
        std::vector<std::pair<Chunk*, size_t>> runs;
        for (const auto& file : files) {
            for (size_t i = 0, end = -1; is_over && i < file->chunks.size(); ++i) {
                if (file->chunks[i].is_resident) continue;
                if (std::exchange(end, i + 1) != i) runs.push_back({&file->chunks[i], 0});
                runs.back().second += kChunk;
            }
        }
        if (is_over) unmap_unannounced_aliases();
        const size_t announced = std::max(resident_.size() * kChunk, window);
        lock.unlock();
        for (const auto& [first, bytes] : runs) first->file.unmap_pages(first->data, bytes);
        for (const auto& file : files) file->check_writes();
        // What is left beyond the window is the program's own, such as a `numpy.memmap`.
        if (is_over)
            others = std::max(pages::shared_resident_bytes(), libraries + announced) - announced;
    }
}

}  // namespace starloom
