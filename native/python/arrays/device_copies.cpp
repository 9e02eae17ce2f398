#include "python/arrays/device_copies.hpp"

#include <bit>

namespace starloom::arrays::device {
namespace {

using array::DeviceCopy;
using array::Memory;
using array::Range;

constexpr size_t kSmallestBlock = 512, kSizesPerDoubling = 16;

size_t block_size(const Memory& memory) {
    const size_t step = std::max(std::bit_floor(memory.bytes) / kSizesPerDoubling, kSmallestBlock);
    return (memory.bytes + step - 1) / step * step;
}

Range all_of(const Memory& memory) { return {0, int64_t(memory.bytes)}; }

double transfers_ns(const std::vector<Range>& parts) {
    double total = 0;
    for (Range part : parts) total += queue.transfer_ns(part.size());
    return total;
}

}  // namespace

// The shifted views of a stencil count once, as the one range that spans them.
Copies::Needs Copies::needs_of(Touches touches) const {
    Needs needs;
    for (size_t i = 0; i < touches.size(); ++i) {
        Memory& memory = *touches[i].memory;
        auto is_same = [&](const auto& touch) { return touch.memory == &memory; };
        if (std::ranges::any_of(touches.first(i), is_same)) continue;
        array::Ranges needed, written;
        for (const auto& touch : touches.subspan(i)) {
            if (is_same(touch) && touch.needs_values) needed.add(touch.range);
            if (is_same(touch) && touch.writes) written.add(touch.range);
        }
        const DeviceCopy* copy = memory.copy;
        needs.all_bytes += block_size(memory);
        needs.largest_bytes = std::max(needs.largest_bytes, block_size(memory));
        if (!copy) needs.missing_bytes += block_size(memory);
        for (Range range : needed.within(all_of(memory))) {
            needs.touched_bytes += range.size();
            needs.upload_ns += copy ? transfers_ns(copy->newer_on_host.within(range))
                                    : queue.transfer_ns(range.size());
            if (copy) needs.download_ns += transfers_ns(copy->newer_on_device.within(range));
        }
        for (Range range : written.within(all_of(memory))) {
            needs.touched_bytes += range.size();
            if (!copy) continue;
            int64_t current = range.size();
            for (Range part : copy->newer_on_host.within(range)) current -= part.size();
            if (current) needs.later_ns += queue.transfer_ns(current);
        }
    }
    return needs;
}

bool Copies::has_newer() const {
    return std::ranges::any_of(copies_, [](auto& copy) { return copy.memory.is_behind; });
}

DeviceCopy& Copies::copy_of(Memory& memory) {
    if (memory.copy) return *memory.copy;
    memory.copy = &copies_.emplace_back(memory);
    memory.copy->entry = std::prev(copies_.end());
    memory.copy->newer_on_host.add(all_of(memory));
    return *memory.copy;
}

void Copies::drop(Memory& memory) {
    DeviceCopy* copy = std::exchange(memory.copy, nullptr);
    memory.is_behind = false;
    if (!copy) return;
    give_back(std::move(copy->block));
    copies_.erase(copy->entry);
}

void Copies::give_back(Block block) {
    const size_t bytes = block.bytes;
    used_ -= bytes, idle_bytes_ += bytes;
    if (bytes) idle_.emplace(bytes, std::move(block));
}

void Copies::forget_blank(std::span<Memory* const> blank) {
    for (Memory* memory : blank) drop(*memory);
}

void Copies::free_idle_blocks() {
    if (!queue.fault.empty()) return;  // a forked child must leave the driver alone
    idle_bytes_ = 0;
    std::exchange(idle_, {});
}

// The queue is in order, so a block can serve again while earlier launches still use it.
Block Copies::take_block(size_t bytes, uint64_t launch) {
    for (;;) {
        Block block;
        if (const auto idle = idle_.find(bytes); idle != idle_.end()) {
            block = std::move(idle_.extract(idle).mapped());
            idle_bytes_ -= bytes;
        } else if (used_ + bytes <= capacity) {
            if (used_ + idle_bytes_ + bytes > capacity || idle_bytes_ > 2 * most_used_)
                free_idle_blocks();
            block = queue.allocate(bytes);
            if (!block.buffer && !idle_.empty()) free_idle_blocks(), block = queue.allocate(bytes);
            // Something else has taken the memory.
            if (!block.buffer) return capacity = used_, Block();
        }
        if (block.buffer) return most_used_ = std::max(most_used_, used_ += bytes), block;
        if (copies_.empty() || copies_.front().used_in == launch) return {};
        DeviceCopy& oldest = copies_.front();
        if (!fetch_unheld(oldest)) continue;
        if (oldest.memory.is_behind) return {};
        drop(oldest.memory);
    }
}

bool Copies::bring_to_device(Touches touches, uint64_t launch, std::span<Memory* const> blank) {
    auto use = [&](DeviceCopy& copy) {
        copy.used_in = launch;
        copies_.splice(copies_.end(), copies_, copy.entry);
    };
    for (const auto& touch : touches) {
        if (touch.memory->copy) use(*touch.memory->copy);
    }
    for (const auto& touch : touches) {
        Memory& memory = *touch.memory;
        if (!memory.copy) {
            Block block = take_block(block_size(memory), launch);
            if (!block.buffer) return false;
            copy_of(memory).block = std::move(block);
            use(*memory.copy);
            if (std::ranges::count(blank, &memory)) memory.copy->newer_on_host.clear();
        }
        if (!touch.needs_values) continue;
        for (Range part : memory.copy->newer_on_host.within(touch.range)) {
            if (!queue.upload({&memory.copy->block, part.begin}, memory, part)) return false;
            memory.copy->newer_on_host.remove(part);
        }
    }
    return true;
}

bool Copies::bring_to_host(Memory& memory, Range range) {
    if (!memory.is_behind) return true;
    DeviceCopy& copy = *memory.copy;
    for (Range part : copy.newer_on_device.within(range)) {
        if (!queue.fault.empty() || !queue.download({&copy.block, part.begin}, memory, part))
            return false;
        copy.newer_on_device.remove(part);
    }
    memory.is_behind = !copy.newer_on_device.empty();
    return true;
}

bool Copies::fetch_unheld(DeviceCopy& copy) {
    Memory& memory = copy.memory;
    copy.is_busy = true;
    bring_to_host(memory, all_of(memory));
    copy.is_busy = false;
    if (!copy.is_orphan) return true;
    if (void* owner = memory.destroy()) log.unused_owners.push_back(owner);
    return false;
}

// Other threads may drop copies during each download.
void Copies::fetch_all() {
    for (auto at = copies_.begin(); at != copies_.end();)
        at = fetch_unheld(*at) ? std::next(at) : copies_.begin();
}

void Copies::drop_all_current() {
    for (auto at = copies_.begin(); at != copies_.end();) {
        Memory& memory = at++->memory;
        if (!memory.is_behind) drop(memory);
    }
    free_idle_blocks();
    most_used_ = used_;
}

void Copies::note_device_writes(Touches touches) {
    for (const auto& touch : touches) {
        if (!touch.writes) continue;
        DeviceCopy& copy = copy_of(*touch.memory);
        copy.newer_on_host.remove(touch.range);
        copy.newer_on_device.add(touch.range);
        copy.parts_fetched = 0;
        touch.memory->is_behind = true;
    }
}

void Copies::note_host_writes(Touches touches) {
    for (const auto& touch : touches) {
        DeviceCopy* copy = touch.memory->copy;
        if (!touch.writes || !copy) continue;
        copy->newer_on_device.remove(touch.range);
        copy->newer_on_host.add(touch.range);
        touch.memory->is_behind = !copy->newer_on_device.empty();
    }
}

}  // namespace starloom::arrays::device
