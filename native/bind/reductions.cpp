#include "bind/reductions.hpp"

#include <algorithm>

namespace starloom {
namespace {

const Group* find_group(const Job& job, const Layout& layout, nb::handle reduction) {
    for (const Group* group : job.groups) {
        if (group->reduction == reduction.ptr() && *group->region->layout == layout) return group;
    }
    return nullptr;
}

bool same_view(PyArrayObject* a, PyArrayObject* b) {
    return PyArray_DATA(a) == PyArray_DATA(b) && PyArray_SAMESHAPE(a, b) &&
           std::equal(PyArray_STRIDES(a), PyArray_STRIDES(a) + PyArray_NDIM(a),
                      PyArray_STRIDES(b)) &&
           PyArray_EquivArrTypes(a, b);
}

}  // namespace

nb::object Reductions::private_copy(const Job& job, PyArrayObject* target, Future* via,
                                    nb::handle reduction) {
    const Group* group = via ? find_group(job, Layout::identity(via), reduction) : nullptr;
    if (!group) group = find_group(job, Layout::of(view_of(target)), reduction);
    if (!group) throw std::runtime_error("a Reduce argument changed after its task was submitted");
    for (Copy& copy : copies_[group]) {
        if (copy.user || !same_view(as_array(copy.target), target)) continue;
        copy.user = &job;
        return copy.array;
    }
    nb::object original = nb::borrow(reinterpret_cast<PyObject*>(target));
    nb::object array = reduction.attr("_start")(original);
    copies_[group].push_back({original, array, nb::borrow(reduction), &job});
    return array;
}

void Reductions::leave(const Job& job, Executor& executor) {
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
    for (Copy& copy : complete) copy.reduction.attr("_combine")(copy.target, copy.array);
}

}  // namespace starloom
