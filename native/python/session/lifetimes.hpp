// Tells when an array's memory is freed. The engine needs no such thing, but a trace and a
// simulation must not take a new array for the old one that had its address.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "python/calls/job.hpp"

namespace starloom {

class Lifetimes {
  public:
    // An array may be dying on another thread just as the last reference to this goes.
    static std::shared_ptr<Lifetimes> make(std::function<void(const Layout&)> freed) {
        auto made = std::make_shared<Lifetimes>();
        made->on_death_ = nb::cpp_function(
            [weak = std::weak_ptr(made), freed](nb::handle reference) {
                const std::shared_ptr<Lifetimes> self = weak.lock();
                if (!self) return;
                const auto entry = self->by_reference_.extract(reference.ptr());
                const Watched& watched = entry.mapped();
                self->owners_.erase(watched.owner);
                if (self->last_ == watched.owner) self->last_ = nullptr;
                freed(watched.memory);
            },
            locked);
        return made;
    }

    void watch(const Job& job) {
        for (const Node& node : job.description.nodes) {
            if (node.kind != Kind::Array) continue;
            PyObject* object = owner_of_memory(node.array()).ptr();
            if (last_ == object) continue;
            PyArrayObject* owner = as_array(object);
            // Any other array may die before its memory does.
            if (!PyArray_CHKFLAGS(owner, NPY_ARRAY_OWNDATA) || !PyArray_SIZE(owner)) continue;
            last_ = object;
            if (owners_.contains(object)) continue;
            nb::object reference = checked(PyWeakref_NewRef(object, on_death_.ptr()));
            by_reference_.emplace(reference.ptr(),
                                  Watched{object, Layout::of(view_of(owner)), reference});
            owners_.insert(object);
        }
    }

  private:
    struct Watched {
        PyObject* owner;
        Layout memory;
        nb::object reference;
    };

    // Guarded by the GIL.
    nb::object on_death_;
    std::unordered_map<PyObject*, Watched> by_reference_;
    std::unordered_set<PyObject*> owners_;
    PyObject* last_ = nullptr;  // the owner that was seen last
};

}  // namespace starloom
