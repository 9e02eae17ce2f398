// A session on a virtual clock. The thread that waits is the one that makes time pass.
#include "python/arguments/placement.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

constexpr int kStepsBetweenPauses = 256;

int owner_of(const Node& node) {
    if (node.kind == Kind::Future) return home_of(as_future(node.object)->origin);
    const nb::object owner = nb::getattr(node.object, "owner");
    return owner.is_none() ? kEverywhere : nb::cast<int>(owner);
}

}  // namespace

void Session::simulate_until(const std::function<bool()>& done) {
    for (int steps = 1; !done(); ++steps) {
        if (!simulator_->step()) break;
        if (steps % kStepsBetweenPauses == 0 || has_callbacks_) collect();
        if (steps % kStepsBetweenPauses == 0 && PyErr_CheckSignals() < 0) {
            nb::python_error error;
            if (error.matches(PyExc_KeyboardInterrupt)) executor_->cancel_unstarted();
            throw error;
        }
    }
    collect();
}

void Session::simulate_fetch(const Task* hold) {
    if (!simulator_) return;
    const Clock::time_point start = executor_->now();
    simulator_->fetch(hold);
    while (!simulator_->has_fetched()) {
        simulate_until([&] { return simulator_->has_fetched(); });
        if (simulator_->has_fetched()) break;
        WithoutGil unlocked;  // for the thread that is in the middle of a step
        std::this_thread::yield();
    }
    executor_->record_pause(Recorder::kProgram, Recorder::Pause::Program, start, executor_->now());
}

Outcome Session::pretend(Work& work) {
    Job& job = static_cast<Job&>(work);
    if (job.body && !job.cancelled && !job.obstacle() && !job.refusal) return {};
    return run_locked(job, kNoWorker);
}

void Session::prepare_simulated(Job& job) {
    job.result = nb::none();
    job.needs_futures = !job.needs.empty() || decide_;
    job.replayed_on = replayed_on_;
    job.replayed_s = std::exchange(replayed_s_, kUnknown);
    if (platform_.nodes == 1) return;
    const int owner = place_call(job.description, owner_of).rank;
    if (owner >= platform_.nodes)
        raise(hook("no_such_node")(job.body->name, owner, platform_.nodes));
    job.on_every_node = owner < 0;
    job.node = std::max(owner, 0);
}

void Session::replay(double pause_s, Places places, double seconds) {
    if (pause_s > 0) simulator_->advance_to(simulator_->timeline().now() + pause_s);
    replayed_on_ = places;
    replayed_s_ = static_cast<float>(seconds);
}

// A trace says which regions overlapped and not where they were, and no addresses can be made up to
// fit every such graph.
void Session::overlap(nb::list arrays, nb::list pairs) {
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
    Hold& hold = usable_executor().request(accesses);
    executor_->with_engine([&](Engine&) {
        for (const Group* group : hold.groups) simulator_->keep(*group->region);
        for (const auto& [a, b] : ends) {
            Region &first = *hold.groups[a]->region, &second = *hold.groups[b]->region;
            first.links.push_back({&second, second.links.size()});
            second.links.push_back({&first, first.links.size() - 1});
        }
    });
    executor_->release(hold, false);
}

void bind_replay(nb::module_& module) {
    module.def(
        "overlap_in_simulation",
        [](Session& session, nb::list arrays, nb::list pairs) {
            if (!session.simulator()) throw std::runtime_error("this run is not simulated");
            session.overlap(arrays, pairs);
        },
        locked);
}

}  // namespace starloom
