#pragma once

#include <memory>

#include "engine/ready_queue.hpp"
#include "engine/relaxed.hpp"
#include "engine/task.hpp"

namespace starloom {

constexpr int kNoWorker = -1;

// The state of one distinct layout. Every view with that layout shares it.
struct Region {
    struct Link {
        Region* other;
        uint32_t mirror;  // where the link back is, in other->links
    };

    // Where a policy believes the data to be. The driver knows; this only steers placement.
    struct Copies {
        Relaxed<uint32_t> era = 0;  // see Platform
        Relaxed<int> node = 0;
        Relaxed<Places> places = place_bit(kHost);
        Relaxed<int> writer = kHost;     // the place of the last launch that wrote it,
        Relaxed<uint64_t> launch = 0;    // its number there,
        Relaxed<double> launched_s = 0;  // and the seconds of work launched there by then

        void evict_from(int place) {
            const Places others = places & ~place_bit(place);
            places = others ? others : place_bit(kHost);
        }
    };

    const Layout* layout = nullptr;
    int64_t bytes = 0;
    Relaxed<uint32_t> users = 0;  // unfinished accesses
    bool written = false;         // at any time since it was interned
    bool recently_used = false;
    int last_worker = kNoWorker;  // the last to write it, whose cache may still hold it
    Copies copies;

    // The latest unfinished groups. Earlier ones are ordered before these, and are forgotten.
    Group* reads = nullptr;
    Group* writes = nullptr;
    Group* earlier_writes = nullptr;  // what a newcomer to `writes` still has to wait for

    // The regions that overlap it. Two that were only ever read are not linked.
    SmallVector<Link, 2> links;

    // The regions that were used just before and after it, the last time; see RegionTable::use.
    Region* previous = nullptr;
    Region* next = nullptr;

    Task* commuter = nullptr;  // the one Commute task that may run now
    std::unique_ptr<ReadyQueue> waiting_commuters;

    uint64_t last_task = 0;    // sequence number
    uint64_t last_user = 0;    // its turn; see Backlog
    int64_t result_bytes = 0;  // not zero while it is in the Backlog

    uint32_t traced_as = 0;  // its number in a trace
    bool traced_as_written = false;
    bool pinned = false;  // the driver keeps state under its address

    bool idle() const { return users == 0 && !pinned; }
};

}  // namespace starloom
