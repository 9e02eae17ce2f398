// Tells starloom.runtime.stalls what each unfinished task is doing, and what it waits for.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "exec/census.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

// As in starloom.runtime.stall_report. They are C++ values, since making a Python object can let a
// job be retired.
using Subject = std::tuple<uint64_t, bool, bool, nb::object, nb::object, int, unsigned long>;
using Obstacle = std::tuple<Subject, uint32_t, int, nb::object>;
using Entry = std::tuple<Subject, int, int, double, size_t, std::vector<Obstacle>>;

nb::object label_of(const Census::Who& who, const Layout& data) {
    const auto* job = static_cast<const Job*>(who.work);
    if (!job) return nb::none();
    for (const Node& node : job->description.nodes) {
        if (node.parameter && overlap(claimed_by(node), data)) return node.parameter->label;
    }
    for (const Description::Root& root : job->description.roots) {
        if (overlap(Layout::identity(root.object), data)) return root.parameter->label;
    }
    return nb::none();
}

Subject describe(const Census::Who& who) {
    const auto* job = static_cast<const Job*>(who.work);
    const auto thread = (unsigned long)who.thread;
    if (!job || !job->body) return {who.sequence, !job, true, nb::none(), nb::none(), 0, thread};
    const nb::object code = job->code ? job->code : nb::none();
    const auto& body = *job->body;
    return {who.sequence, false, body.internal, body.name, code, job->instruction, thread};
}

Obstacle describe(const Census::Blocker& blocker, const Census::Who& waiting) {
    const auto* job = static_cast<const Job*>(blocker.first.work);
    const Layout future = Layout::identity(job && job->body ? job->future_object.ptr() : nullptr);
    return {describe(blocker.first), blocker.others, blocker.data ? int(blocker.mode) : -1,
            label_of(waiting, blocker.data.value_or(future))};
}

std::vector<Entry> census(Session& session) {
    const auto entries = Census::take(session.core().usable_executor(), [](const Work& work) {
        const Job& job = static_cast<const Job&>(work);
        return Census::Origin(job.body, job.code.ptr(), job.instruction);
    });
    std::vector<Entry> all;
    for (const auto& [who, state, worker, predicted_s, alike, blockers] : entries) {
        std::vector<Obstacle> obstacles;
        for (const Census::Blocker& blocker : blockers) obstacles.push_back(describe(blocker, who));
        all.emplace_back(describe(who), int(state), worker, predicted_s, alike, obstacles);
    }
    return all;
}

}  // namespace

void bind_stalls(nb::module_& module) {
    module.def("census", census, locked);
    module.def("progress",
               [](Session& session) { return Census::progress(session.core().usable_executor()); });
}

}  // namespace starloom
