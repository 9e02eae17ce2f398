#include <nanobind/stl/vector.h>
#include <sched.h>

#include "python/session/core.hpp"

#include "python/calls/job.hpp"
#include "python/thread_limits.hpp"
#include "sched/policies.hpp"

namespace starloom {
namespace {

double number(nb::handle object, const char* name) { return nb::cast<double>(object.attr(name)); }
int integer(nb::handle object, const char* name) { return nb::cast<int>(object.attr(name)); }

Link read_link(nb::handle link) {
    return link.is_none() ? Link{} : Link{number(link, "latency_s"), number(link, "bytes_per_s")};
}

inline Topology read_topology([[maybe_unused]] nb::handle nodes, [[maybe_unused]] int workers) {
#ifdef __linux__
    const auto cores = nb::cast<Topology::Cores>(nodes);
    if (cores.size() > 1 || (cores.size() == 1 && cores[0].size() > 1))
        return Topology(cores, workers, sched_getcpu);
#endif
    return {};
}

Platform read_platform(nb::handle setup) {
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
    platform.has_serial_queue = nb::cast<bool>(setup.attr("serial_queue")) && holds_gil();
    platform.lends_cores = nb::cast<bool>(setup.attr("lends_cores"));
    platform.set_shared_threads = ThreadLimits::set_shared;
    platform.announce_recall = ThreadLimits::announce_recall;
    platform.topology = read_topology(setup.attr("cores"), platform.cpus);
    platform.task_bytes = sizeof(Job);
    return platform;
}

// Null for a real run.
std::unique_ptr<Simulator> make_simulator(Platform& platform, nb::handle setup) {
    nb::object machine = setup.attr("simulated");
    if (machine.is_none()) return nullptr;
    return std::make_unique<Simulator>(
        platform, Simulator::Settings{number(machine, "task_overhead_s"), number(machine, "noise"),
                                      nb::cast<uint64_t>(machine.attr("seed"))});
}

}  // namespace

Core::Core(nb::handle setup)
    : platform_(read_platform(setup)), simulator_(make_simulator(platform_, setup)) {
    const std::string name = nb::cast<nb::str>(setup.attr("policy")).c_str();
    auto policies = make_policies(name, platform_);
    if (simulator_ && (name == "eager" || name == "ws")) simulator_->take_when_full();
    policy_ = simulator_ ? simulator_->combine(std::move(policies)) : std::move(policies[0]);

    const bool traces = nb::cast<bool>(setup.attr("traces"));
    if (traces || nb::cast<bool>(setup.attr("records")))
        recorder_ = std::make_unique<Recorder>(traces);
    executor_ = std::make_unique<Executor>(platform_, *policy_, recorder_.get());
    if (!traces) return;
    executor_->with_engine([&](Engine& engine) {
        recorder_->position = [this, &engine] {
            return std::pair(nanoseconds(executor_->now()), engine.next_sequence());
        };
    });
}

Core::~Core() {
    if (inherited()) std::ignore = executor_.release();  // its threads can't be joined here
}

void Core::close() {
    closed_ = true;
    if (inherited()) return;
    WithoutGil unlocked;
    executor_->stop();
}

bool Core::is_unsettled(nb::handle object) const {
    return executor_->with_engine(
        [&](Engine& engine) { return engine.is_unsettled(object.ptr()); });
}

bool Core::is_in_use(nb::handle object) const {
    return executor_->with_engine([&](Engine& engine) { return engine.is_in_use(object.ptr()); });
}

void Core::forget(const Layout& memory) const {
    if (inherited()) return;
    executor_->with_engine([&](Engine& engine) {
        engine.forget(memory, [&](Region& region) {
            if (simulator_) simulator_->forget(region);
        });
        if (recorder_) recorder_->forget(memory);
    });
}

}  // namespace starloom
