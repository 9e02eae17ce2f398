#include "sched/forecast.hpp"

#include <bit>

namespace starloom {
namespace {

constexpr double kStalledS = 1e9;
constexpr double kRecentTasks = 64;

}  // namespace

Forecast::Forecast(const Platform& platform, int node)
    : Outlook(platform, node),
      workers_(platform.node_workers()),
      queues_(platform.places.size()),
      claimed_s_(platform.places.size()) {}

double Forecast::free_at(int index, double now) const {
    const Worker& worker = workers_[index];
    if (worker.stalled) return now + kStalledS;
    const int place = platform_->place_of(index);
    const Flights& flights = flights_[place];
    double free = !in_flight(place) ? now : overrun(flights.first_end, now) + flights.rest_s;
    if (worker.task) free = std::max(free, overrun(worker.end, now));
    return free;
}

double Forecast::queued_s(int place) const { return flights_[place].rest_s; }

void Forecast::claim(const Task& task, int place) {
    if (platform_->devices() == 0) return;
    for (const Group* group : task.groups) {
        Region& region = *group->region;
        if (!region.bytes) continue;
        if (!is_placed(region)) region.copies = {.era = platform_->era, .node = node_};
        Places places = region.copies.places;
        if (!(places & place_bit(place)) && needs_contents(group->mode)) {
            claimed_s_[place] += routes_from(places)[place].seconds(region.bytes);
            if (!platform_->direct_link(std::countr_zero(places), place))
                places |= place_bit(kHost);
        }
        if (group->mode == Mode::Reduce) {
            places = place_bit(kHost);
        } else if (writes(group->mode)) {
            places = place_bit(place);
            for (const Region::Link& link : region.links) link.other->copies.era = 0;
        } else {
            places |= place_bit(place);
        }
        region.copies.places = places;
    }
}

void Forecast::started(Task& task, int index, double now) {
    const int place = platform_->place_of(index);
    Fetch inputs = platform_->devices() ? fetch(task, place, now) : Fetch{};
    inputs.seconds += std::exchange(claimed_s_[place], 0);
    claim(task, place);
    claimed_s_[place] = 0;
    const double data = data_at(inputs, place, now);
    if (platform_->devices()) {
        const double rate = platform_->places[std::max(place, 1)].upload.bytes_per_s;
        const double shared_link_s = inputs.seconds * rate / platform_->host_bytes_per_s;
        shared_link_s_per_task_ += (shared_link_s - shared_link_s_per_task_) / kRecentTasks;
        if (inputs.seconds > 0 && !inputs.blocked) {
            if (place != kHost) flights_[place].link_free_at = data;
            double& shared_free_at = flights_[kHost].link_free_at;
            shared_free_at = std::max(shared_free_at, now) + shared_link_s;
        }
    }
    occupy(task, index, data, now);
}

void Forecast::occupy(Task& task, int index, double data_at, double now) {
    const int place = platform_->place_of(index);
    Worker& worker = workers_[index];
    worker.seconds = platform_->seconds(task, place);
    worker.end = std::max(data_at, free_at(index, now)) + worker.seconds;
    worker.task = &task;
    running_cpus_ += place == kHost;
    Flights& flights = flights_[place];
    if (in_flight(place)) {  // with the time that it will wait for data
        worker.seconds = worker.end - overrun(flights.first_end, now) - flights.rest_s;
    }
}

void Forecast::finished(Task& task, int index, bool in_flight) {
    const int place = platform_->place_of(index);
    Worker& worker = workers_[index];
    if (worker.task != &task) return;
    worker.task = nullptr;
    worker.stalled = false;
    running_cpus_ -= place == kHost;
    if (!in_flight) return;
    Flights& flights = flights_[place];
    if (queues_[place].empty()) {
        flights.first_end = worker.end;
    } else {
        flights.rest_s += worker.seconds;
    }
    queues_[place].push_back(worker.seconds);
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
    Flights& flights = flights_[platform_->place_of(index)];
    std::deque<double>& queue = queues_[platform_->place_of(index)];
    ++flights.completed;
    queue.pop_front();
    if (queue.empty()) return;
    flights.first_end = now + queue.front();
    flights.rest_s = queue.size() == 1 ? 0 : flights.rest_s - queue.front();
}

}  // namespace starloom
