#include "pool/sparse_block.hpp"

#include <algorithm>
#include <new>

#include "pool/pages.hpp"

namespace starloom {
namespace {

constexpr size_t kMostHugeStretches = 256;  // each is a mapping, and a process has only so many

}  // namespace

SparseBlock::SparseBlock(Spill& spill, size_t size)
    : spill_(spill),
      size_((size + kChunk - 1) / kChunk * kChunk),
      data_(pages::reserve(size_, mapping_)) {
    if (!data_) throw std::bad_alloc();
}

SparseBlock::~SparseBlock() {
    for (const auto& [first, spilled] : spilled_) spill_.release(spilled.block);
    pages::unmap(mapping_, size_);
}

bool SparseBlock::is_spilled(size_t chunk) const {
    auto before = spilled_.upper_bound(chunk);
    return before != spilled_.begin() && (--before, chunk < before->first + before->second.chunks);
}

template <class Visit>
void SparseBlock::for_each_chunk(Ranges ranges, Visit&& visit) const {
    Pages touched;
    size_t chunk = 0, page = 0;
    auto finish = [&] {
        if (touched.any() && !is_spilled(chunk)) visit(chunk, touched);
        touched.reset();
    };
    const size_t each = touched.size();
    for (const Extent& range : ranges) {
        if (range.begin >= range.end) continue;
        page = std::max(page, range.begin / kPage);
        for (const size_t end = (range.end + kPage - 1) / kPage; page < end;) {
            if (page / each != chunk) finish(), chunk = page / each;
            const size_t count = std::min(end, (chunk + 1) * each) - page;
            touched |= ~Pages() >> (each - count) << (page % each);
            page += count;
        }
    }
    finish();
}

std::vector<Extent> SparseBlock::stretches_of(const std::vector<size_t>& chunks) const {
    std::vector<Extent> stretches;
    for (const size_t chunk : chunks) {
        if (stretches.empty() || stretches.back().end != chunk * kChunk)
            stretches.push_back({chunk * kChunk, chunk * kChunk});
        stretches.back().end += kChunk;
    }
    return stretches;
}

SparseBlock::Bytes SparseBlock::bytes_in(Ranges ranges) const {
    Bytes bytes;
    for_each_chunk(ranges, [&](size_t chunk, const Pages& touched) {
        const auto found = in_memory_.find(chunk);
        const size_t present = found == in_memory_.end() ? 0 : (found->second & touched).count();
        bytes.in_memory += present * kPage;
        bytes.missing += (touched.count() - present) * kPage;
    });
    return bytes;
}

void SparseBlock::keep(Ranges ranges, bool prefers_huge) {
    std::vector<size_t> huge;
    auto add = [&](size_t chunk, const Pages& touched) {
        Pages& present = in_memory_[chunk];
        pages_ += (touched & ~present).count();
        present |= touched;
    };
    for_each_chunk(ranges, [&](size_t chunk, const Pages& touched) {
        if (prefers_huge && !in_memory_.contains(chunk) && 2 * touched.count() >= touched.size())
            huge.push_back(chunk);
        add(chunk, touched);
    });
    const std::vector<Extent> stretches = stretches_of(huge);
    for (const auto& [begin, end] : stretches) {
        if (stretches.size() > kMostHugeStretches ||
            !pages::prefer_huge(data_ + begin, end - begin))
            continue;
        for (size_t at = begin; at < end; at += kChunk) add(at / kChunk, ~Pages());
    }
}

bool SparseBlock::spill(Ranges ranges, bool zeroed) {
    std::vector<size_t> empty;
    for_each_chunk(ranges, [&](size_t chunk, const Pages&) {
        if (!in_memory_.contains(chunk)) empty.push_back(chunk);
    });
    for (const auto& [begin, end] : stretches_of(empty)) {
        void* block = spill_.allocate(end - begin, zeroed, data_ + begin);
        if (!block) return false;
        spilled_[begin / kChunk] = {(end - begin) / kChunk, block};
    }
    return true;
}

void SparseBlock::give_back(Extent range) {
    const size_t first = (range.begin + kChunk - 1) / kChunk, end = range.end / kChunk;
    for (auto at = spilled_.lower_bound(first);
         at != spilled_.end() && at->first + at->second.chunks <= end; at = spilled_.erase(at)) {
        spill_.release(at->second.block);
        pages::reserve_again(data_ + at->first * kChunk, at->second.chunks * kChunk);
    }
    for (auto at = in_memory_.lower_bound(first); at != in_memory_.end() && at->first < end;
         at = in_memory_.erase(at))
        pages_ -= at->second.count();
    pages::discard(data_ + range.begin, range.end - range.begin);
}

}  // namespace starloom
