#include "sched/forecast.hpp"

#include <bit>

namespace starloom {
namespace {

constexpr double kStalledS = 1e9;
constexpr double kRecentTasks = 64;
// A copy is not spread over more users than this: the data may not stay for them all.
constexpr uint32_t kMostSharers = 64;

double overrun(double end, double now) { return end >= now ? end : now + (now - end); }

}  // namespace

double Forecast::Flights::end_of(double its_launched_s, double now) const {
    return overrun(first_end, now) + rest_s - (launched_s - its_launched_s);
}

Forecast::Forecast(const Platform& platform, int node)
    : platform_(platform),
      node_(node),
      workers_(platform.node_workers()),
      flights_(platform.places.size()),
      link_free_at_(platform.places.size()),
      claimed_s_(platform.places.size()) {}

double Forecast::copy_seconds(const Region& region, Places from, int to) const {
    const double upload = to == kHost ? 0 : platform_.places[to].upload.seconds(region.bytes);
    if (from & place_bit(kHost)) return upload;
    const int source = std::countr_zero(from);
    if (const Link* link = platform_.direct_link(source, to)) return link->seconds(region.bytes);
    return platform_.places[source].download.seconds(region.bytes) + upload;
}

Forecast::Fetch Forecast::fetch(const Task& task, int place, double now) const {
    Fetch fetch;
    for (const Group* group : task.groups) {
        const Region& region = *group->region;
        if (!region.bytes) continue;
        Places places = place_bit(kHost);
        if (is_placed(region)) {
            const Region::Copies& copies = region.copies;
            places = copies.places;
            if (copies.launch > flights_[copies.writer].completed) {
                fetch.in_flight = true;
                if (copies.writer != place) {
                    fetch.blocked = true;
                    fetch.ready_at = std::max(
                        fetch.ready_at, flights_[copies.writer].end_of(copies.launched_s, now));
                }
            }
        }
        if ((places & place_bit(place)) || !needs_contents(group->mode)) continue;
        const double seconds = copy_seconds(region, places, place);
        fetch.seconds += seconds;
        fetch.shared_s += seconds / std::min(region.users, kMostSharers);
    }
    return fetch;
}

int Forecast::home_of(const Task& task) const {
    for (const Group* group : task.groups) {
        const Region& region = *group->region;
        if (writes(group->mode) && region.bytes && is_placed(region))
            return std::bit_width(region.copies.places) - 1;
    }
    return kHost;
}

double Forecast::data_at(const Fetch& fetch, int place, double now) const {
    double start = std::max(now, fetch.ready_at);
    if (fetch.seconds > 0) start = std::max({start, link_free_at_[place], link_free_at_[kHost]});
    return start + fetch.seconds;
}

double Forecast::free_at(int index, double now) const {
    const Worker& worker = workers_[index];
    if (worker.stalled) return now + kStalledS;
    const Flights& flights = flights_[platform_.place_of(index)];
    double free = flights.queue.empty() ? now : overrun(flights.first_end, now) + flights.rest_s;
    if (worker.task) free = std::max(free, overrun(worker.end, now));
    return free;
}

double Forecast::queued_s(int place) const { return flights_[place].rest_s; }

void Forecast::claim(const Task& task, int place) {
    if (platform_.devices() == 0) return;
    for (const Group* group : task.groups) {
        Region& region = *group->region;
        if (!region.bytes) continue;
        if (!is_placed(region)) region.copies = {.era = platform_.era, .node = node_};
        Places& places = region.copies.places;
        if (!(places & place_bit(place)) && needs_contents(group->mode)) {
            claimed_s_[place] += copy_seconds(region, places, place);
            if (!platform_.direct_link(std::countr_zero(places), place)) places |= place_bit(kHost);
        }
        if (group->mode == Mode::Reduce) {
            places = place_bit(kHost);
        } else if (writes(group->mode)) {
            places = place_bit(place);
            for (const Region::Link& link : region.links) link.other->copies.era = 0;
        } else {
            places |= place_bit(place);
        }
    }
}

void Forecast::started(Task& task, int index, double now) {
    const int place = platform_.place_of(index);
    Fetch inputs = platform_.devices() ? fetch(task, place, now) : Fetch{};
    inputs.seconds += std::exchange(claimed_s_[place], 0);
    claim(task, place);
    claimed_s_[place] = 0;
    const double data = data_at(inputs, place, now);
    if (platform_.devices()) {
        const double rate = platform_.places[std::max(place, 1)].upload.bytes_per_s;
        const double shared_link_s = inputs.seconds * rate / platform_.host_bytes_per_s;
        shared_link_s_per_task_ += (shared_link_s - shared_link_s_per_task_) / kRecentTasks;
        if (inputs.seconds > 0 && !inputs.blocked) {
            if (place != kHost) link_free_at_[place] = data;
            link_free_at_[kHost] = std::max(link_free_at_[kHost], now) + shared_link_s;
        }
    }
    occupy(task, index, data, now);
}

void Forecast::occupy(Task& task, int index, double data_at, double now) {
    const int place = platform_.place_of(index);
    Worker& worker = workers_[index];
    worker.seconds = platform_.seconds(task, place);
    worker.end = std::max(data_at, free_at(index, now)) + worker.seconds;
    worker.task = &task;
    running_cpus_ += place == kHost;
    Flights& flights = flights_[place];
    if (place != kHost && !flights.queue.empty()) {  // with the time that it will wait for data
        worker.seconds = worker.end - overrun(flights.first_end, now) - flights.rest_s;
    }
}

void Forecast::finished(Task& task, int index, bool in_flight) {
    const int place = platform_.place_of(index);
    Worker& worker = workers_[index];
    if (worker.task != &task) return;
    worker.task = nullptr;
    worker.stalled = false;
    running_cpus_ -= place == kHost;
    if (!in_flight) return;
    Flights& flights = flights_[place];
    if (flights.queue.empty()) {
        flights.first_end = worker.end;
    } else {
        flights.rest_s += worker.seconds;
    }
    flights.queue.push_back(worker.seconds);
    ++flights.launched;
    flights.launched_s += worker.seconds;
    for (const Group* group : task.groups) {
        if (!writes(group->mode)) continue;
        Region::Copies& copies = group->region->copies;
        copies.writer = place;
        copies.launch = flights.launched;
        copies.launched_s = flights.launched_s;
    }
}

void Forecast::completed(int index, double now) {
    Flights& flights = flights_[platform_.place_of(index)];
    ++flights.completed;
    flights.queue.pop_front();
    if (flights.queue.empty()) return;
    flights.first_end = now + flights.queue.front();
    flights.rest_s = flights.queue.size() == 1 ? 0 : flights.rest_s - flights.queue.front();
}

}  // namespace starloom
