#include "sched/outlook.hpp"

namespace starloom {
namespace {

// A copy is not spread over more users than this: the data may not stay for them all.
constexpr uint32_t kMostSharers = 64;

}  // namespace

double Outlook::copy_seconds(const Region& region, Places from, int to) const {
    const double upload = to == kHost ? 0 : platform_->places[to].upload.seconds(region.bytes);
    if (from & place_bit(kHost)) return upload;
    const int source = std::countr_zero(from);
    if (const Link* link = platform_->direct_link(source, to)) return link->seconds(region.bytes);
    return platform_->places[source].download.seconds(region.bytes) + upload;
}

Outlook::Fetch Outlook::fetch(const Task& task, int place, double now) const {
    Fetch fetch;
    for (const Group* group : task.groups) {
        const Region& region = *group->region;
        if (!region.bytes) continue;
        Places places = place_bit(kHost);
        if (is_placed(region)) {
            const Region::Copies& copies = region.copies;
            places = copies.places;
            const int writer = copies.writer;
            if (copies.launch > flights_[writer].completed) {
                fetch.in_flight = true;
                if (writer != place) {
                    fetch.blocked = true;
                    fetch.ready_at =
                        std::max(fetch.ready_at, flights_[writer].end_of(copies.launched_s, now));
                }
            }
        }
        if ((places & place_bit(place)) || !needs_contents(group->mode)) continue;
        const double seconds = copy_seconds(region, places, place);
        fetch.seconds += seconds;
        fetch.shared_s += seconds / std::min<uint32_t>(region.users, kMostSharers);
    }
    return fetch;
}

int Outlook::home_of(const Task& task) const {
    for (const Group* group : task.groups) {
        const Region& region = *group->region;
        if (writes(group->mode) && region.bytes && is_placed(region))
            return std::bit_width<Places>(region.copies.places) - 1;
    }
    return kHost;
}

double Outlook::data_at(const Fetch& fetch, int place, double now) const {
    double start = std::max(now, fetch.ready_at);
    if (fetch.seconds > 0)
        start = std::max({start, flights_[place].link_free_at, flights_[kHost].link_free_at});
    return start + fetch.seconds;
}

}  // namespace starloom
