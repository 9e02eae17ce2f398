#include "python/session/simulation.hpp"

#include "python/arguments/placement.hpp"

namespace starloom {
namespace {

constexpr int kStepsBetweenPauses = 256;

}  // namespace

void Simulation::run_until(const std::function<bool()>& done) {
    for (int steps = 1; !done(); ++steps) {
        if (!simulator_.step()) break;
        if (steps % kStepsBetweenPauses == 0 || retirement_.has_seen_callbacks())
            retirement_.collect();
        if (steps % kStepsBetweenPauses == 0 && PyErr_CheckSignals() < 0) {
            nb::python_error error;
            if (error.matches(PyExc_KeyboardInterrupt)) core_.executor().cancel_unstarted();
            throw error;
        }
    }
    retirement_.collect();
}

void Simulation::fetch(const Task* hold) {
    const Clock::time_point start = core_.executor().now();
    simulator_.fetch(hold);
    while (!simulator_.has_fetched()) {
        run_until([&] { return simulator_.has_fetched(); });
        if (simulator_.has_fetched()) break;
        WithoutGil unlocked;  // for the thread that is in the middle of a step
        std::this_thread::yield();
    }
    core_.executor().record_pause(Recorder::kProgram, Recorder::Pause::Program, start,
                                  core_.executor().now());
}

void Simulation::prepare(Job& job) {
    job.result = nb::none();
    job.joins_batch = false;  // `replay` makes the program take turns with serial tasks
    job.needs_futures = !job.needs.empty() || has_python_policy_;
    job.replayed_on = replayed_on_;
    job.replayed_s = std::exchange(replayed_s_, kUnknown);
    const int nodes = core_.platform().nodes;
    if (nodes == 1) return;
    auto is_delivered = [](const Node& node) { return node.kind == Kind::Future || node.parts; };
    const int owner = place_call(job.description, is_delivered).rank;
    if (owner >= nodes) raise(hook("no_such_node")(job.body->name, owner, nodes));
    job.on_every_node = owner < 0;
    job.node = std::max(owner, 0);
}

void Simulation::replay(double pause_s, Places places, double seconds) {
    if (pause_s > 0) simulator_.run_program(pause_s);
    replayed_on_ = places;
    replayed_s_ = static_cast<float>(seconds);
}

// A trace says which regions overlapped and not where they were, and no addresses can be made up to
// fit every such graph.
void Simulation::overlap(nb::list arrays, nb::list pairs) {
    std::vector<Access> accesses;
    for (nb::handle array : arrays) {
        if (!as_array(array)) throw nb::type_error("expected arrays");
        accesses.push_back({Layout::of(view_of(as_array(array))), Mode::In, nullptr});
    }
    std::vector<std::pair<size_t, size_t>> ends;
    for (nb::handle pair : pairs) {
        const auto [a, b] = ends.emplace_back(nb::cast<size_t>(pair[0]), nb::cast<size_t>(pair[1]));
        if (a == b || std::max(a, b) >= accesses.size()) throw nb::index_error();
    }
    Hold& hold = core_.usable_executor().request(accesses);
    core_.executor().with_engine([&](Engine&) {
        for (const Group* group : hold.groups) simulator_.keep(*group->region);
        for (const auto& [a, b] : ends) {
            Region &first = *hold.groups[a]->region, &second = *hold.groups[b]->region;
            first.links.push_back({&second, second.links.size()});
            second.links.push_back({&first, first.links.size() - 1});
        }
    });
    core_.executor().release(hold, false);
}

}  // namespace starloom
