// Turns a job's arguments into what its body gets, and the body's result into new data.
#pragma once

#include <span>

#include "bind/job.hpp"

namespace starloom {

class Devices;

class Delivery {
  public:
    // Without `reductions`, a Reduce argument is updated directly.
    Delivery(const Job& job, Reductions* reductions, const Devices* devices);
    ~Delivery();

    struct Placed {
        PyArrayObject* host;
        Mode mode;
        PyObject* on_device;
    };

    // For a body on an accelerator: `collect` the arrays, then ask which the device must hold, and
    // fill in the device's array for each.
    std::span<const Leaf> collect();
    std::span<Placed> place_on(nb::handle worker, int place);
    // Holds a reference for as long as the delivery lives.
    PyObject* keep(nb::object object);

    // For a body on the host. It must come first: delivering an Out discards what a device has
    // of that view, which another argument may read.
    void fetch_inputs();

    // The result lives as long as the delivery.
    PyObject* deliver(nb::handle argument, const Parameter& parameter);
    // After the body: sends home what was lent from another memory, and raises if the body changed
    // a list or dict that it got as a copy.
    void finish() const;
    // Copies any array in the result that may share memory with an argument, or is on a device.
    nb::object detach(nb::handle result, int64_t& array_bytes) const;

  private:
    enum class Stage { Host, Collecting, Device };
    struct Copy {
        nb::object container;
        nb::object items;
        const Parameter* parameter;
    };
    struct Loan {
        nb::object resident;
        PyArrayObject* footprint;
        nb::object lent;
        bool written;
    };

    nb::object resolve(nb::handle object, const Parameter& parameter, int depth, Future* via);
    nb::object resolve_leaf(const Leaf& leaf, nb::handle original, int depth);
    nb::object resolve_on_host(const Leaf& leaf, int depth);
    nb::object borrow_resident(const Leaf& leaf);
    nb::object private_copy_or_self(const Leaf& leaf, int place);
    nb::object detach_within(nb::handle object, int depth, int64_t& array_bytes,
                             bool& too_deep) const;
    void watch(nb::handle copy, const Parameter& parameter);

    const Job& job_;
    Reductions* reductions_;
    const Devices* devices_;
    Stage stage_ = Stage::Host;
    SmallVector<PyObject*, 8> owned_;
    SmallVector<PyArrayObject*, 8> arrays_;
    std::vector<Copy> copies_;
    std::vector<Loan> loans_;

    SmallVector<Leaf, 8> leaves_;
    nb::handle worker_;
    SmallVector<Placed, 8> placed_;  // one for each leaf that is not resident
    uint32_t next_leaf_ = 0;
    uint32_t next_placed_ = 0;
};

}  // namespace starloom
