// The facts behind starloom.runtime.stalls.
#include <nanobind/stl/optional.h>

#include "bind/containers.hpp"
#include "bind/foreign.hpp"
#include "bind/session.hpp"
#include "exec/census.hpp"

namespace starloom {
namespace {

// A copy, since a job may be retired as soon as any Python runs.
struct Party {
    explicit Party(const Census::Who& who) : who(who) {
        const auto* job = static_cast<const Job*>(who.work);
        if (!job || !job->body) return;
        name = nb::borrow(job->body->name);
        internal = job->body->internal;
        code = job->code;
        instruction = job->instruction;
        future = job->future_object;
        for (uint32_t i = 0; i < job->arguments.size(); ++i) {
            arguments.emplace_back(job->plan->parameters[i].label,
                                   nb::borrow(job->arguments[i].object));
        }
    }

    Census::Who who;
    nb::object name = nb::none();
    bool internal = true;
    nb::object code;
    int instruction = 0;
    nb::object future;
    std::vector<std::pair<nb::object, nb::object>> arguments;  // with their labels
};

bool touches(nb::handle object, const Layout& data, int depth, int& budget) {
    if (is_scalar(object) || depth > kMaxNesting || --budget < 0) return false;
    if (overlap(Layout::identity(object.ptr()), data)) return true;
    if (PyArrayObject* array = as_array(object)) return overlap(Layout::of(view_of(array)), data);
    if (Future* future = as_future(object)) {
        return future->state == Future::State::Succeeded &&
               touches(future->value, data, depth + 1, budget);
    }
    if (Py_IS_TYPE(object.ptr(), data_type)) {
        return touches(nb::object(object.attr("_array")), data, depth + 1, budget);
    }
    if (Py_IS_TYPE(object.ptr(), resident_type)) {
        return overlap(Layout::of(view_of(footprint_of(object))), data);
    }
    if (!is_container(object)) return false;
    for (nb::handle item : items_of(object)) {
        if (touches(item, data, depth + 1, budget)) return true;
    }
    return false;
}

nb::object label_of(const Party& party, const Layout& data) {
    int budget = 100'000;  // a container may have become cyclic
    for (const auto& [label, argument] : party.arguments) {
        if (touches(argument, data, 0, budget)) return label;
    }
    return nb::none();
}

nb::tuple describe(const Party& party) {
    return nb::make_tuple(party.who.sequence, !party.who.work, party.internal, party.name,
                          party.code ? party.code : nb::none(), party.instruction,
                          (unsigned long)party.who.thread);
}

nb::list census(Session& session) {
    const auto entries = Census::take(session.usable_executor(), [](const Work& work) {
        const Job& job = static_cast<const Job&>(work);
        return Census::Origin(job.body, job.code.ptr(), job.instruction);
    });
    std::deque<Party> parties;
    for (const Census::Entry& entry : entries) {
        parties.emplace_back(entry.who);
        for (const Census::Obstacle& obstacle : entry.obstacles)
            parties.emplace_back(obstacle.first);
    }

    nb::list all;
    auto next = parties.begin();
    for (const Census::Entry& entry : entries) {
        const Party& party = *next++;
        nb::list obstacles;
        for (const Census::Obstacle& obstacle : entry.obstacles) {
            const Party& first = *next++;
            const Layout data = obstacle.data.value_or(Layout::identity(first.future.ptr()));
            obstacles.append(nb::make_tuple(describe(first), obstacle.others,
                                            obstacle.data ? int(obstacle.mode) : -1,
                                            label_of(party, data)));
        }
        all.append(nb::make_tuple(describe(party), int(entry.doing), entry.worker,
                                  entry.predicted_s, entry.alike, obstacles));
    }
    return all;
}

}  // namespace

void bind_stalls(nb::module_& module) {
    module.def("census", census, locked);
    module.def("progress",
               [](Session& session) { return Census::progress(session.usable_executor()); });
}

}  // namespace starloom
