// Tells starloom.runtime.stalls what each unfinished task is doing, and what it waits for.
#include <nanobind/stl/optional.h>

#include "exec/census.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

// What the report says of one task. It is copied, since a job may be retired as soon as any Python
// runs.
struct TaskFacts {
    explicit TaskFacts(const Census::Who& who) : who(who) {
        const auto* job = static_cast<const Job*>(who.work);
        if (!job || !job->body) return;
        name = nb::borrow(job->body->name);
        internal = job->body->internal;
        code = job->code;
        instruction = job->instruction;
        future = job->future_object;
    }

    Census::Who who;
    nb::object name = nb::none();
    bool internal = true;
    nb::object code;
    int instruction = 0;
    nb::object future;
    nb::object label = nb::none();  // for a blocker: the argument that it holds up
};

// It calls no Python, so the job stays.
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

nb::tuple describe(const TaskFacts& task) {
    return nb::make_tuple(task.who.sequence, !task.who.work, task.internal, task.name,
                          task.code ? task.code : nb::none(), task.instruction,
                          (unsigned long)task.who.thread);
}

nb::list census(Session& session) {
    const auto entries = Census::take(session.core().usable_executor(), [](const Work& work) {
        const Job& job = static_cast<const Job&>(work);
        return Census::Origin(job.body, job.code.ptr(), job.instruction);
    });
    std::deque<TaskFacts> facts;
    for (const Census::Entry& entry : entries) {
        facts.emplace_back(entry.who);
        for (const Census::Blocker& blocker : entry.blockers) {
            TaskFacts& first = facts.emplace_back(blocker.first);
            first.label =
                label_of(entry.who, blocker.data.value_or(Layout::identity(first.future.ptr())));
        }
    }

    nb::list all;
    auto next = facts.begin();
    for (const Census::Entry& entry : entries) {
        const TaskFacts& task = *next++;
        nb::list blockers;
        for (const Census::Blocker& blocker : entry.blockers) {
            const TaskFacts& first = *next++;
            blockers.append(nb::make_tuple(describe(first), blocker.others,
                                           blocker.data ? int(blocker.mode) : -1, first.label));
        }
        all.append(nb::make_tuple(describe(task), int(entry.doing), entry.worker, entry.predicted_s,
                                  entry.alike, blockers));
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
