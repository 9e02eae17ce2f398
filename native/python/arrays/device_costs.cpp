#include "python/arrays/device_costs.hpp"

#include <cmath>

namespace starloom::arrays::device {
namespace {

constexpr size_t kMostPrograms = 4096;  // further kinds of kernel stay on the CPUs

// In four steps for each doubling, as for the CPUs' tiles.
int64_t rounded_size(double count) { return std::exp2(std::lround(4 * std::log2(count)) / 4.0); }

}  // namespace

nb::object Program::kernel() const {
    if (!compiled || has_failed || is_compiling()) return {};
    nb::object kernel = compiled[0];
    return kernel.is_none() ? nb::object() : kernel;
}

Costs& Program::costs_of(const Subject& subject, nb::handle driver) {
    const int64_t size = rounded_size(subject.count);
    Costs& found = costs[subject.id + size];
    if (found.entry) return found;
    const nb::object stored =
        driver.attr("recall")(subject.id, size, rounded_size(double(subject.count) / subject.tiles),
                              or_none(subject.line->code), subject.line->instruction);
    const nb::object tile_s = stored[1], launch_s = stored[2];
    if (!tile_s.is_none())
        found.on_cpus.add(1e9 * nb::cast<double>(tile_s) * subject.tiles / subject.cores);
    if (!launch_s.is_none()) found.on_device.add(1e9 * nb::cast<double>(launch_s));
    found.paid_before = 1e9 * nb::cast<double>(stored[3]);
    found.has_run_before = nb::cast<bool>(stored[4]);
    found.entry = stored[0];
    return found;
}

Program* Programs::find(std::string structure) {
    if (programs_.size() >= kMostPrograms && !programs_.contains(structure)) return nullptr;
    return &programs_[std::move(structure)];
}

nb::list Programs::take_samples() {
    std::vector<Costs> taken;  // first, since making Python's objects may run a finaliser
    for (auto& [structure, program] : programs_) {
        for (auto& [size, costs] : program.costs) {
            if (!program.compiled || !costs.entry) continue;
            taken.push_back(costs);
            costs.of_tiles = costs.of_launches = {};
        }
    }
    auto in_seconds = [](const Unsaved& each) {
        return nb::make_tuple(int64_t(each.count), each.mean * 1e-9, each.m2 * 1e-18);
    };
    nb::list samples;
    for (const Costs& costs : taken) {
        samples.append(nb::make_tuple(costs.entry, in_seconds(costs.of_tiles),
                                      in_seconds(costs.of_launches), costs.launches > 0));
    }
    return samples;
}

// A tile that has not been retired may still point at its costs.
void Programs::forget() {
    for (auto& [structure, program] : programs_) {
        drop(program.compiled);
        program.has_failed = false, program.sightings = 0;
        for (auto& [size, costs] : program.costs) costs = {};
    }
}

}  // namespace starloom::arrays::device
