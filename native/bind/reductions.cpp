#include "bind/reductions.hpp"

#include <algorithm>

#include "bind/devices.hpp"
#include "bind/references.hpp"

namespace starloom {
namespace {

const Group* find_group(const Job& job, const Layout& layout, nb::handle reduction) {
    for (const Group* group : job.groups) {
        if (group->reduction == reduction.ptr() && *group->region->layout == layout) return group;
    }
    return nullptr;
}

}  // namespace

nb::object Reductions::private_copy(const Job& job, const Leaf& leaf, int place) {
    PyArrayObject* target = leaf.array;
    nb::handle reduction = leaf.parameter->reduction;
    const Group* group =
        leaf.via ? find_group(job, Layout::identity(leaf.via), reduction) : nullptr;
    if (!group) group = find_group(job, Layout::of(view_of(target)), reduction);
    if (!group) throw std::runtime_error("a Reduce argument changed after its task was submitted");
    for (Copy& copy : copies_[group]) {
        if (copy.user || copy.place != place || !same_view(as_array(copy.target), target)) continue;
        copy.user = &job;
        return copy.array;
    }
    nb::object original = nb::borrow(leaf.object());
    nb::object array = reduction.attr("_start")(original);
    disown_array(array);
    copies_[group].push_back({original, array, nb::borrow(reduction), &job, place});
    return array;
}

void Reductions::leave(const Job& job, Executor& executor, const Devices& devices) {
    std::vector<Copy> complete;
    for (Group* group : job.groups) {
        if (group->mode != Mode::Reduce) continue;
        std::vector<Copy>& copies = copies_[group];
        for (Copy& copy : copies) {
            if (copy.user == &job) copy.user = nullptr;
        }
        if (executor.with_engine([&](Engine&) { return Engine::leave_reduction(*group); })) {
            std::ranges::move(copies, std::back_inserter(complete));
            copies_.erase(group);
        }
    }
    for (Copy& copy : complete) {
        devices.fetch(as_array(copy.array), Mode::InOut);
        devices.fetch(as_array(copy.target), Mode::InOut);
        Unlocked parallel;
        copy.reduction.attr("_combine")(copy.target, copy.array);
    }
}

}  // namespace starloom
