// Turns a description into what the body gets: read-only views, private copies, a device's arrays,
// and copies of the holders that it only reads.
#pragma once

#include <span>

#include "python/arguments/description.hpp"

namespace starloom {

class Devices;
class Reductions;
struct Job;

// It belongs to the thread that runs the body, which has the GIL.
class Delivery {
  public:
    // A written holder whose parts are no longer those that it was given with.
    struct Change {
        int node;
        nb::object parts;
    };
    struct Placed {
        int node;
        PyArrayObject* host;
        Mode mode;
        bool is_fresh;
        PyObject* on_device;
    };

    // Without `reductions`, a Reduce argument is updated directly. Without a job it is the
    // program's own access.
    Delivery(const Description& description, const Job* job, Reductions* reductions,
             const Devices* devices);
    ~Delivery();

    // For a body on an accelerator: the arrays that the device must hold. Fill in `on_device`.
    std::span<Placed> place_on(nb::handle worker, int place);
    // Holds a reference for as long as the delivery lives.
    PyObject* keep(nb::object object);
    void prepare();
    // Afterwards, if the body has had these for its roots already.
    void adopt(PyObject* const* roots);
    // And then for each of those that is a holder of arrays.
    void adopt_parts(PyObject* holder, PyObject* parts);
    // Instead, for any other value: `replace` says what each array, future, sl.Data or opaque mark
    // gives way to.
    void prepare_with(nb::handle replace);

    // All that these return lives as long as the delivery.
    PyObject* root(size_t i) const {
        const Description::Root& root = description.roots[i];
        return root.node < 0 ? root.object : given(root.node);
    }
    PyObject* given(int node) const {
        return given_[node] ? given_[node] : description.nodes[node].object;
    }
    // The parts that the body found in a holder.
    nb::handle given_parts(int node) const {
        return given_parts_[node] ? given_parts_[node] : description.nodes[node].parts;
    }
    nb::handle worker() const { return worker_; }

    // Call it after the body. It copies back the arrays that were brought from another memory.
    std::vector<Change> finish() const;
    // Raises if something that the body may only read has changed.
    void verify() const;
    // The same for the shapes of its views.
    void verify_shapes() const;
    // The AccessError for a body that raised because it wrote a read-only array, or null.
    nb::object explain(nb::handle exception) const;

    const Description& description;

  private:
    struct Loan {
        int node;
        nb::object lent;
        bool written;
    };

    void set(int node, nb::object object);
    nb::object private_copy_or_self(int node, int place);
    void deliver_array(int node);
    void borrow_resident(int node);
    bool replaces_part_of_written() const;
    bool is_copied(const Node& node) const;
    PyObject* make(int node);
    nb::object make_parts(int node);
    void make_variable(int node);
    void fill(int node);
    void fill_function(int node);
    nb::handle private_names(PyObject* container);
    void verify_holder(int node) const;

    const Job* job_;
    Reductions* reductions_;
    const Devices* devices_;
    nb::handle worker_;
    SmallVector<PyObject*, 8> given_;        // by node; null if the body gets the object itself
    SmallVector<PyObject*, 8> given_parts_;  // by node; null if they are the node's own
    SmallVector<bool, 8> is_made_;
    SmallVector<PyObject*, 8> owned_;
    SmallVector<Placed, 8> placed_;
    std::vector<Loan> loans_;
    std::vector<std::pair<int, uint64_t>> checksums_;
    std::vector<std::pair<PyObject*, PyObject*>> private_names_;  // for a real dict or class
    bool copies_written_ = false;
};

// For a function that a body made, and that shares the body's copies of variables: one that has the
// program's own. Null for any other.
nb::object with_real_variables(PyObject* function);

}  // namespace starloom
