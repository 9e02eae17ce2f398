#include "exec/recorder.hpp"

#include <bit>
#include <cstring>

namespace starloom {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kAfter = 5;
enum Fate : uint8_t { Ran, Failed, Skipped, Cancelled, Internal };
enum Flag : uint8_t { NeedsInterpreter = 1, Estimated = 2, Serial = 4 };

Fate outcome_of(const Work& work) {
    if (!work.counted) return Internal;
    if (work.cancelled) return Cancelled;
    return work.skipped ? Skipped : work.failed ? Failed : Ran;
}

}  // namespace

template <class... Fields>
void Recorder::add(Kind kind, Fields... fields) {
    char record[(sizeof fields + ...)];
    char* end = record;
    ((std::memcpy(end, &fields, sizeof fields), end += sizeof fields), ...);
    buffers_[kind].insert(buffers_[kind].end(), record, end);
}

void Recorder::declare(Region& region, bool writing) {
    if (remembered_ > kMostRegionsAndOverlaps) {
        regions_ = std::make_unique<RegionTable>();
        remembered_ = 0;
        named_.clear();
        first_remembered_ = next_region_;
    }
    const Region* before = regions_->find(*region.layout);
    const uint32_t known_links = before ? before->links.size() : 0;
    Region& own = regions_->use(*region.layout, writing);
    own.users = 1;  // never idle
    if (!before) {
        own.traced_as = next_region_++;
        add(Regions, own.traced_as, uint32_t{0}, own.bytes);
    }
    for (uint32_t i = known_links; i < own.links.size(); ++i) {
        add(Overlaps, own.traced_as, own.links[i].other->traced_as);
    }
    remembered_ += !before + own.links.size() - known_links;
    region.traced_as = own.traced_as;
    region.traced_as_written |= writing;
}

uint32_t Recorder::number_of(const Group& group) {
    Region& region = *group.region;
    if (region.traced_as < first_remembered_) region.traced_as_written = false;
    if (region.traced_as < first_remembered_ || (writes(group.mode) && !region.traced_as_written)) {
        declare(region, writes(group.mode));
    }
    return region.traced_as;
}

void Recorder::submitted(const Work& work, std::span<const uint64_t> after) {
    if (!everything_) return;
    for (const Group* group : work.groups) {
        add(Accesses, work.sequence << 3 | static_cast<uint64_t>(group->mode), number_of(*group));
    }
    for (uint64_t earlier : after) {
        const uint64_t distance = work.sequence - earlier;
        if (distance >> 32 == 0) add(Accesses, work.sequence << 3 | kAfter, uint32_t(distance));
    }
}

uint32_t Recorder::undeclared(uint64_t task, const Layout& written, bool awaited) {
    const Region* region = everything_ ? regions_->find(written) : nullptr;
    if (!region) return 0;
    add(Undeclared, task, region->traced_as, uint32_t{awaited});
    named_.insert(region->traced_as);
    return region->traced_as;
}

bool Recorder::is_named(const Layout& written) {
    const Region* region = regions_->find(written);
    return !everything_ || (region && named_.contains(region->traced_as));
}

void Recorder::finished(const Work& work, bool launched) {
    const uint8_t flags = (work.interpreted && !launched ? NeedsInterpreter : 0) |
                          (work.estimated ? Estimated : 0) | (work.serial ? Serial : 0);
    add(Tasks, work.sequence, work.submitted_ns, work.ready_ns, work.taken_ns, work.start_ns,
        work.end_ns, work.priority, work.predicted_s, work.cpu_s,
        work.option ? work.option->id : uint32_t{0}, work.site_number, work.sleeps,
        static_cast<uint16_t>(std::max(work.worker, 0)), outcome_of(work), flags);
}

void Recorder::paused(uint32_t thread, Pause why, int64_t start, int64_t end) {
    if (everything_ && end > start) add(Waits, start, end, thread, why);
}

void Recorder::transferred(uint32_t from, uint32_t to, int64_t bytes, int64_t start, int64_t end,
                           uint64_t task) {
    if (everything_) add(Transfers, start, end, bytes, task, from, to);
}

void Recorder::evicted(uint32_t memory, int64_t bytes, int64_t time, bool written_back) {
    if (everything_) add(Evictions, time, bytes, memory, uint32_t{written_back});
}

void Recorder::memory_used(uint32_t memory, int64_t bytes, int64_t time) {
    if (everything_) add(Uses, int64_t{memory}, time, bytes);
}

void Recorder::requested(Request what, uint32_t value) {
    if (!position) return;
    const auto [time, next] = position();
    add(Requests, time, next << 4 | static_cast<uint64_t>(what), value);
}

void Recorder::held(const Task& hold) {
    if (!position) return;
    for (const Group* group : hold.groups) {
        requested(static_cast<Request>(group->mode), number_of(*group));
    }
}

void Recorder::forget(const Layout& memory) {
    regions_->forget(memory, [&](Region& region) {
        requested(Request::Free, region.traced_as);
        remembered_ -= 1 + region.links.size();
        named_.erase(region.traced_as);
        region.users = 0;
    });
}

void Recorder::exchange(Buffers& buffers) {
    for (std::vector<char>& buffer : buffers) buffer.clear();
    buffers_.swap(buffers);
}

}  // namespace starloom
