#include "sched/outlook.hpp"

namespace starloom {
namespace {

// A copy is not spread over more users than this: the data may not stay for them all.
constexpr uint32_t kMostSharers = 64;

}  // namespace

Outlook::Outlook(const Platform& platform, int node)
    : platform_(&platform), node_(node), flights_(platform.places.size()) {
    auto routes = std::make_shared<std::vector<Route>>();
    for (int from = 0; from <= platform.devices(); ++from) {
        for (int to = 0; to <= platform.devices(); ++to) {
            Route& route = routes->emplace_back();
            auto add = [&](const Link& link) {
                route.latency_s += link.latency_s, route.s_per_byte += 1 / link.bytes_per_s;
            };
            if (const Link* direct = from == kHost ? nullptr : platform.direct_link(from, to)) {
                add(*direct);
                continue;
            }
            if (from != kHost) add(platform.places[from].download);
            if (to != kHost) add(platform.places[to].upload);
        }
    }
    routes_ = std::move(routes);
}

void Outlook::look_up(const Task& task, double now, Needs& needs) const {
    needs.inputs.clear();
    needs.launches.clear();
    for (const Group* group : task.groups) {
        const Region& region = *group->region;
        if (!region.bytes) continue;
        Places places = place_bit(kHost);
        if (is_placed(region)) {
            const Region::Copies& copies = region.copies;
            places = copies.places;
            if (const int writer = copies.writer; copies.launch > flights_[writer].completed)
                needs.launches.push_back({writer, flights_[writer].end_of(copies.launched_s, now)});
        }
        if (needs_contents(group->mode)) {
            needs.inputs.push_back({places, routes_from(places), static_cast<double>(region.bytes),
                                    1.0 / std::min<uint32_t>(region.users, kMostSharers)});
        }
    }
}

int Outlook::home_of(const Task& task) const {
    for (const Group* group : task.groups) {
        const Region& region = *group->region;
        if (writes(group->mode) && region.bytes && is_placed(region))
            return std::bit_width<Places>(region.copies.places) - 1;
    }
    return kHost;
}

}  // namespace starloom
