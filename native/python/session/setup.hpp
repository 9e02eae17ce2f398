// Reads starloom._core.setup.Setup, which describes the machine to a session.
#pragma once

#include "python/calls/job.hpp"
#include "sim/simulator.hpp"

namespace starloom {

inline double number(nb::handle object, const char* name) {
    return nb::cast<double>(object.attr(name));
}
inline int integer(nb::handle object, const char* name) { return nb::cast<int>(object.attr(name)); }

inline Link read_link(nb::handle link) {
    return link.is_none() ? Link{} : Link{number(link, "latency_s"), number(link, "bytes_per_s")};
}

inline Platform read_platform(nb::handle setup) {
    Platform platform{.cpus = integer(setup, "cpus")};
    for (nb::handle device : setup.attr("devices")) {
        Place place{.hardware = integer(device, "hardware"),
                    .upload = read_link(device.attr("upload")),
                    .download = read_link(device.attr("download")),
                    .capacity = nb::cast<int64_t>(device.attr("capacity")),
                    .launch_s = number(device, "launch_s")};
        for (nb::handle link : device.attr("direct")) {
            place.direct.push_back(link.is_none() ? std::nullopt : std::optional(read_link(link)));
        }
        platform.places.push_back(std::move(place));
    }
    platform.host_bytes_per_s = number(setup, "host_bytes_per_s");
    platform.peers_share_host_link = nb::cast<bool>(setup.attr("peers_share_host_link"));
    platform.nodes = integer(setup, "nodes");
    platform.network = read_link(setup.attr("network"));
    platform.objective = static_cast<Objective>(integer(setup, "objective"));
    platform.idle_watts = number(setup, "idle_watts");
    platform.task_bytes = sizeof(Job);
    return platform;
}

// Null for a real run.
inline std::unique_ptr<Simulator> make_simulator(Platform& platform, nb::handle setup) {
    nb::object machine = setup.attr("simulated");
    if (machine.is_none()) return nullptr;
    return std::make_unique<Simulator>(
        platform, Simulator::Settings{number(machine, "task_overhead_s"), number(machine, "noise"),
                                      nb::cast<uint64_t>(machine.attr("seed"))});
}

}  // namespace starloom
