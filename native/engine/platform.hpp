// The machine as the engine and its policies see it, real or simulated.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "engine/profile.hpp"
#include "engine/task.hpp"
#include "engine/topology.hpp"

namespace starloom {

class Unfinished;

struct Link {
    double latency_s = 10e-6;
    double bytes_per_s = 8e9;

    double seconds(int64_t bytes) const { return latency_s + bytes / bytes_per_s; }
};

// The CPUs of a node, or one of its accelerators.
struct Place {
    int hardware = 0;  // places with the same number share their costs
    Link upload{};
    Link download{};
    std::vector<std::optional<Link>> direct{};  // to each other place, if not by way of the host
    int64_t capacity = std::numeric_limits<int64_t>::max();
    double launch_s = 0;  // what handing it a task costs, beyond the task's own time
};

enum class Objective { Time, Energy, EnergyDelay };

// Identical nodes. A node's workers are numbered from zero, the CPUs first, and the next node's
// follow. Only a simulation has several nodes.
struct Platform {
    int cpus = 0;
    std::vector<Place> places{Place{}};
    double host_bytes_per_s = kNever;  // of the link that all copies to and from the host share
    bool peers_share_host_link = false;
    int nodes = 1;
    Link network{};
    Objective objective = Objective::Time;
    double idle_watts = 0;  // of one node

    Topology topology{};

    size_t task_bytes = sizeof(Task);  // with what the driver attaches to it

    bool lends_cores = false;  // to tasks that do not say how many they want
    // Sets the thread count of the libraries that have only one for the whole process.
    void (*set_shared_threads)(int) = [](int) {};
    void (*announce_recall)() = [] {};  // of a loan; see CoreBudget

    // For a task that `is_spilled`: how much of its data is not in memory.
    size_t (*missing_bytes)(const Task&) = nullptr;

    bool is_simulated = false;
    bool has_serial_queue = false;
    std::function<double()> now = [] { return 0.0; };  // seconds, from the driver's clock

    // Kept by the engine, so that a policy can tell when what it worked out is stale.
    Unfinished* unfinished = nullptr;
    uint64_t submissions = 0;  // and so the newest task's sequence number
    uint64_t cost_jumps = 0;
    Relaxed<uint32_t> era = 1;  // a region last placed in an earlier one is in host memory alone

    static Platform of(int cpus, int devices) {
        Platform platform{.cpus = cpus};
        for (int i = 0; i < devices; ++i) platform.places.push_back({.hardware = 1});
        return platform;
    }

    // With fewer workers they seldom meet at the driver's lock, and further locks would only cost.
    bool is_crowded() const { return cpus > 4 && !is_simulated; }
    int devices() const { return static_cast<int>(places.size()) - 1; }
    Places all_places() const { return ~Places{0} >> (64 - places.size()); }
    int node_workers() const { return cpus + devices(); }
    int workers() const { return nodes * node_workers(); }
    int workers_at(int place) const { return place == kHost ? cpus : 1; }
    int worker_at(int place) const { return cpus + place - 1; }
    int within_node(int worker) const { return nodes > 1 ? worker % node_workers() : worker; }
    int place_of(int worker) const {
        worker = within_node(worker);
        return worker < cpus ? kHost : worker - cpus + 1;
    }
    const Link* direct_link(int from, int to) const {
        const auto& links = places[from].direct;
        return to < static_cast<int>(links.size()) && links[to] ? &*links[to] : nullptr;
    }
    double seconds(const Task& task, int place) const {
        if (!task.profile) return 0;
        return task.profile->resolved().planning_seconds(places[place].hardware);
    }

    // On a crowded platform ranks and plans are made without the driver's lock, from the quotes
    // that were last published under it.
    void publish(Profile& profile) const {
        if (!is_crowded()) return;
        if (profile.published.empty()) profile.published.resize(places.size());
        for_each_fresh_quote(profile, all_places(), [&](int place, Quote quote) {
            profile.published[place] = {quote.seconds, quote.joules, quote.trial_within_s};
        });
    }
    // Calls `visit(place, quote)` for each of the task's places.
    void for_each_quote(const Task& task, auto&& visit) const {
        if (!task.profile) return for_each_place(task.places, [&](int at) { visit(at, Quote{}); });
        const Profile& profile = task.profile->resolved();
        if (!is_crowded()) return for_each_fresh_quote(profile, task.places, visit);
        for_each_place(task.places, [&](int place) {
            const auto& [seconds, joules, trial_within_s] = profile.published[place];
            visit(place, Quote{seconds, joules, trial_within_s});
        });
    }
    // Like devices are asked once.
    void for_each_fresh_quote(const Profile& profile, Places wanted, auto&& visit) const {
        int hardware = -1;
        Quote quote;
        for_each_place(wanted, [&](int place) {
            if (std::exchange(hardware, places[place].hardware) != places[place].hardware)
                quote = profile.quote(hardware);
            visit(place, quote);
        });
    }
};

}  // namespace starloom
