// Turns a job's arguments into what its body gets, and the body's result into new data.
#pragma once

#include "bind/job.hpp"

namespace starloom {

class Delivery {
  public:
    // Without `reductions`, a Reduce argument is updated directly.
    Delivery(const Job& job, Reductions* reductions);
    ~Delivery();

    // The result lives as long as the delivery.
    PyObject* deliver(nb::handle argument, const Parameter& parameter);
    // Raises if the body changed a list or dict that it got as a copy: the change would be lost.
    void check_containers_unchanged() const;
    // Copies any array in the result that may share memory with an argument.
    nb::object detach(nb::handle result, int64_t& array_bytes) const;

  private:
    struct Copy {
        nb::object container;
        nb::object items;
        const Parameter* parameter;
    };

    nb::object resolve(nb::handle object, const Parameter& parameter, int depth, Future* via);
    nb::object resolve_array(PyArrayObject* array, const Parameter& parameter, int depth,
                             Future* via);
    nb::object detach_within(nb::handle object, int depth, int64_t& array_bytes,
                             bool& too_deep) const;
    void watch(nb::handle copy, const Parameter& parameter);
    PyObject* keep(nb::object object);

    const Job& job_;
    Reductions* reductions_;
    SmallVector<PyObject*, 8> owned_;
    SmallVector<PyArrayObject*, 8> arrays_;
    std::vector<Copy> copies_;
};

}  // namespace starloom
