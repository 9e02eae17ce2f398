#include "sim/memories.hpp"

namespace starloom {
namespace {

constexpr int kEvictionCandidates = 64;

// The neighbours that `find` has a datum for, by last use. The links' own order depends on where
// the array happens to lie, and would change the order of the copies from one run to the next.
template <class Find>
auto neighbours_of(const Region& region, Find&& find) {
    std::vector<decltype(find(*region.links.begin()->other))> found;
    for (const Region::Link& link : region.links) {
        if (auto* datum = find(*link.other)) found.push_back(datum);
    }
    std::ranges::sort(found, {}, [](const auto* datum) {
        return std::tuple(datum->wanted_by, datum->region->layout->start, datum->region->bytes);
    });
    return found;
}

}  // namespace

Memories::Memories(const Platform& platform, Timeline& timeline)
    : platform_(platform),
      timeline_(timeline),
      places_(static_cast<int>(platform.places.size())),
      memories_(platform.nodes * places_) {}

// What only one node's CPUs have used needs no state, and the engine may then retire its region.
bool Memories::needs_tracking(const Region& region, int place) const {
    return region.bytes && (region.pinned || place != kHost || platform_.nodes > 1);
}

Memories::Data& Memories::data_of(Region& region) {
    if (std::exchange(region.pinned, true)) return data_[&region];
    Data& data = data_[&region];
    // A slice starts on the node that holds the data around it, and so does a whole around slices.
    for (const auto& link : region.links) {
        if (link.other->pinned) data.home = std::max(data.home, data_.at(link.other).home);
    }
    if (data.home >= 0) datum(region, data.home, 0);
    return data;
}

Memories::Datum* Memories::find(Region& region, int node) {
    if (!region.pinned) return nullptr;
    for (const auto& datum : data_.at(&region).nodes) {
        if (datum->node == node) return datum.get();
    }
    return nullptr;
}

// `task` is zero if the contents are not needed.
Memories::Datum& Memories::datum(Region& region, int node, uint64_t task) {
    if (task && !reduced_.empty()) combine(region, task);
    Data& data = data_of(region);
    if (Datum* known = find(region, node)) return *known;
    auto fresh = std::make_unique<Datum>(Datum{&region, node, std::vector<Replica>(places_)});
    fresh->at[kHost].valid = true;
    if (data.home >= 0 && task) {
        const StepPtr& source = on_host(*find(region, data.home), task);
        fresh->at[kHost].source = timeline_.message(data.home, node, region.bytes, task, source);
    }
    return *data.nodes.emplace_back(std::move(fresh));
}

void Memories::copy(Datum& datum, int from, int to, uint64_t task, Steps after) {
    Replica &source = datum.at[from], &target = datum.at[to];
    after.push_back(source.source);
    after.push_back(target.copied_out);
    target.source =
        timeline_.copy(datum.node, from, to, datum.region->bytes, task, std::move(after));
    target.valid = true;
    source.copied_out = timeline_.join(source.copied_out, target.source);
}

const StepPtr& Memories::on_host(Datum& datum, uint64_t task) {
    for (int place = 1; !datum.at[kHost].valid; ++place) {
        if (datum.at[place].valid) copy(datum, place, kHost, task, {});
    }
    return datum.at[kHost].source;
}

void Memories::fill(Datum& datum, int place, uint64_t task, Steps after) {
    int from = kHost;
    for (int other = 1; other < places_; ++other) {
        if (datum.at[other].valid && platform_.direct_link(other, place)) from = other;
    }
    if (from == kHost) on_host(datum, task);
    copy(datum, from, place, task, std::move(after));
}

void Memories::resize(int node, int place, int64_t change) {
    const int memory = timeline_.memory_of(node, place);
    memories_[memory].used += change;
    if (timeline_.recorder) {
        timeline_.recorder->memory_used(memory, memories_[memory].used, timeline_.now_ns());
    }
}

void Memories::allocate(Datum& datum, int place, Steps& after) {
    Memory& memory = memories_[timeline_.memory_of(datum.node, place)];
    Replica& replica = datum.at[place];
    if (replica.allocated)
        return memory.by_age.splice(memory.by_age.end(), memory.by_age, replica.age);
    while (datum.region->bytes > platform_.places[place].capacity - memory.used &&
           evict(datum.node, place, datum.wanted_by, after)) {
    }
    replica.allocated = true;
    replica.age = memory.by_age.insert(memory.by_age.end(), &datum);
    resize(datum.node, place, datum.region->bytes);
}

// The oldest that is clean and unneeded, else unneeded, else the oldest of all.
bool Memories::evict(int node, int place, uint64_t task, Steps& after) {
    auto is_only_copy = [&](const Datum& datum) {
        return datum.at[place].valid && std::ranges::count_if(datum.at, &Replica::valid) == 1;
    };
    Datum* victim = nullptr;
    int least = 3, seen = 0;
    for (Datum* datum : memories_[timeline_.memory_of(node, place)].by_age) {
        if (datum->wanted_by == task) continue;
        const int cost = datum->region->users ? 2 : is_only_copy(*datum);
        if (cost < least) victim = datum, least = cost;
        if (least == 0 || ++seen == kEvictionCandidates) break;
    }
    if (!victim) return false;
    const bool written_back = is_only_copy(*victim);
    if (written_back) on_host(*victim, task);
    after.push_back(victim->at[place].copied_out);
    after.push_back(victim->at[place].last_use);
    drop(*victim, place);
    victim->region->copies.evict_from(place);
    if (timeline_.recorder) {
        timeline_.recorder->evicted(timeline_.memory_of(node, place), victim->region->bytes,
                                    timeline_.now_ns(), written_back);
    }
    return true;
}

void Memories::drop(Datum& datum, int place) {
    Replica& replica = datum.at[place];
    if (replica.allocated) {
        memories_[timeline_.memory_of(datum.node, place)].by_age.erase(replica.age);
        resize(datum.node, place, -datum.region->bytes);
    }
    replica = {};
}

void Memories::drop_from_devices(Datum& datum, int except) {
    for (int place = 1; place < places_; ++place) {
        if (place != except && datum.at[place].allocated) drop(datum, place);
    }
}

void Memories::send_inputs(const Task& task, bool to_every_node, Steps& after) {
    const int end = to_every_node ? platform_.nodes : task.node + 1;
    for (const Group* group : task.groups) {
        Region& region = *group->region;
        if (platform_.nodes > 1 && !region.links.empty()) data_of(region);
        if (!region.pinned || !needs_contents(group->mode) || data_.at(&region).home < 0) continue;
        for (int node = task.node; node < end; ++node) {
            const StepPtr& source = datum(region, node, task.sequence).at[kHost].source;
            if (is_over(source)) continue;
            if (source->kind == Step::Kind::Receive || source->kind == Step::Kind::Join)
                after.push_back(source);
        }
    }
}

void Memories::send_outputs(const Task& task) {
    for (const Group* written : task.groups) {
        if (!writes(written->mode) || written->unfinished > 1 || !written->region->bytes) continue;
        for (const Task* next : written->waiting) {
            if (next->on_host) continue;
            for (const Group* group : next->groups) {
                Region& region = *group->region;
                // Its other inputs go too, if nothing is left to write them.
                const bool is_final =
                    &region == written->region || (!region.writes && region.links.empty());
                if (region.pinned && is_final && needs_contents(group->mode))
                    datum(region, next->node, next->sequence);
            }
        }
    }
}

void Memories::prepare(const Task& task, int place, Steps& after) {
    const auto on_node = [&](Region& region) { return find(region, task.node); };
    SmallVector<Datum*, 8> wanted;
    for (const Group* group : task.groups) {
        Region& region = *group->region;
        const uint64_t reader = needs_contents(group->mode) ? task.sequence : 0;
        const bool is_used = needs_tracking(region, place) && group->mode != Mode::Reduce;
        wanted.push_back(is_used ? &datum(region, task.node, reader) : nullptr);
        if (is_used) wanted.back()->wanted_by = task.sequence;
    }
    for (uint32_t i = 0; i < wanted.size(); ++i) {
        const Group& group = *task.groups[i];
        if (group.mode == Mode::Reduce) continue;
        Datum* datum = wanted[i];
        Steps before;
        if (place == kHost || (datum && !datum->at[place].valid)) {
            for (Datum* neighbour : neighbours_of(*group.region, on_node)) {
                before.push_back(on_host(*neighbour, task.sequence));
                if (place == kHost && writes(group.mode))
                    before.push_back(neighbour->at[kHost].copied_out);
            }
        }
        if (datum) {
            Replica& replica = datum->at[place];
            if (place != kHost) allocate(*datum, place, before);
            if (reads(group.mode) && !replica.valid) {
                if (place == kHost)
                    on_host(*datum, task.sequence);
                else
                    fill(*datum, place, task.sequence, std::exchange(before, {}));
            }
            after.push_back(replica.source);
            if (writes(group.mode)) after.push_back(replica.copied_out);
        }
        after.insert(after.end(), before.begin(), before.end());
    }
}

void Memories::commit(const Task& task, int place, const StepPtr& step, bool on_every_node) {
    const auto on_node = [&](Region& region) { return find(region, task.node); };
    for (const Group* group : task.groups) {
        Region& region = *group->region;
        if (writes(group->mode)) {
            for (Datum* neighbour : neighbours_of(region, on_node)) {
                on_host(*neighbour, task.sequence);
                drop_from_devices(*neighbour);
            }
            if (platform_.nodes > 1) drop_overlapping_copies(region);
        }
        if (!needs_tracking(region, place)) continue;
        if (group->mode == Mode::Reduce) {
            reduce(task, region, place, step, on_every_node);
            continue;
        }
        Datum& own = datum(region, task.node, 0);
        own.at[place].last_use = step;
        if (!writes(group->mode)) continue;

        if (!reduced_.empty()) combine(region, task.sequence);
        data_.at(&region).home = on_every_node || platform_.nodes == 1 ? -1 : task.node;
        make_sole(own, place);
        own.at[place].source = step;
    }
}

// A write outdates what other nodes have received of the slices that overlap it.
void Memories::drop_overlapping_copies(const Region& written) {
    for (const auto& link : written.links) {
        if (!link.other->pinned) continue;
        Data& data = data_.at(link.other);
        std::erase_if(data.nodes, [&](const std::unique_ptr<Datum>& copy) {
            const bool is_outdated = data.home >= 0 && copy->node != data.home;
            if (is_outdated) drop_from_devices(*copy);
            return is_outdated;
        });
    }
}

void Memories::make_sole(Datum& own, int place) {
    std::erase_if(data_.at(own.region).nodes, [&](const std::unique_ptr<Datum>& other) {
        if (other.get() != &own) drop_from_devices(*other);
        return other.get() != &own;
    });
    drop_from_devices(own, place);
    own.at[kHost].valid = false;
    own.at[place].valid = true;
}

// A private copy goes to its node's host at once, and from there to the data's home when needed.
void Memories::reduce(const Task& task, Region& region, int place, StepPtr step,
                      bool on_every_node) {
    Data& data = data_of(region);
    if (place != kHost)
        step = timeline_.copy(task.node, place, kHost, region.bytes, task.sequence, {step});
    if (data.home < 0 && !on_every_node && platform_.nodes > 1) data.home = task.node;
    Datum& target = datum(region, std::max(data.home, 0), 0);
    on_host(target, task.sequence);
    make_sole(target, kHost);
    const bool is_remote = target.node != task.node;
    if (is_remote && data.partials.empty()) reduced_.push_back(&region);
    StepPtr& sum = is_remote ? data.partials[task.node] : target.at[kHost].source;
    sum = timeline_.join(sum, step);
}

void Memories::combine(Region& region, uint64_t task) {
    if (!region.pinned || data_.at(&region).partials.empty()) return;
    Data& data = data_.at(&region);
    StepPtr& sum = find(region, data.home)->at[kHost].source;
    for (const auto& [node, partial] : std::exchange(data.partials, {})) {
        sum = timeline_.join(sum, timeline_.message(node, data.home, region.bytes, task, partial));
    }
    std::erase(reduced_, &region);
}

void Memories::lend(const Task& hold, Steps& after) {
    const auto on_any_node = [&](Region& region) -> Datum* {
        if (!region.pinned || data_.at(&region).nodes.empty()) return nullptr;
        return data_.at(&region).nodes.front().get();
    };
    for (const Group* group : hold.groups) {
        Region& region = *group->region;
        for (Datum* neighbour : neighbours_of(region, on_any_node)) {
            hand_over(*neighbour->region, group->mode, after);
        }
        hand_over(region, group->mode, after);
        // `wait` asks for an Out, and leaves the data with its owner.
        if (!region.pinned || group->mode == Mode::Out) continue;
        Datum& own = datum(region, 0, hold.sequence);
        after.push_back(own.at[kHost].source);
        if (!writes(group->mode)) continue;
        make_sole(own, kHost);
        data_.at(&region).home = -1;
    }
}

void Memories::hand_over(Region& region, Mode mode, Steps& after) {
    if (!region.pinned) return;
    combine(region, 0);
    for (const auto& datum : data_.at(&region).nodes) {
        after.push_back(on_host(*datum, 0));
        if (!writes(mode)) continue;
        for (const Replica& replica : datum->at)
            after.push_back(timeline_.join(replica.last_use, replica.copied_out));
        drop_from_devices(*datum);
    }
}

// In the order of the devices' own lists, which unlike a hash table's is the same in every run.
void Memories::hand_back(Steps& after) {
    while (!reduced_.empty()) combine(*reduced_.front(), 0);
    for (Memory& memory : memories_) {
        while (!memory.by_age.empty()) {
            Datum& datum = *memory.by_age.front();
            on_host(datum, 0);
            drop_from_devices(datum);
        }
    }
    // Some may be of arrays that have been freed.
    after.insert(after.end(), timeline_.last_copies().begin(), timeline_.last_copies().end());
    std::erase_if(data_, [&](const auto& entry) {
        const auto& [region, data] = entry;
        for (const auto& datum : data.nodes) after.push_back(datum->at[kHost].source);
        region->pinned = data.kept || data.home >= 0;
        return !region->pinned;
    });
}

void Memories::forget(Region& region) {
    if (!region.pinned) return;
    combine(region, 0);
    for (const auto& datum : data_.at(&region).nodes) drop_from_devices(*datum);
    data_.erase(&region);
    region.pinned = false;
}

}  // namespace starloom
