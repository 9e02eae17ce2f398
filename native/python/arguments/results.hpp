// What a body leaves behind, in its result and in the holders that it writes, may refer to what it
// was given. This puts the program's own objects in place of the body's copies.
#pragma once

#include <optional>
#include <unordered_set>

#include "python/arguments/delivery.hpp"
#include "python/arguments/opener.hpp"
#include "python/arguments/overlaps.hpp"

namespace starloom {

// It belongs to the thread that runs the body, which has the GIL.
class Results {
  public:
    explicit Results(const Delivery& delivery) : delivery_(delivery) {}

    // Makes a result new data: it copies any array that shares memory with the call's, or is on a
    // device. A holder or captured array of the call comes back as itself, unless `keeps_copies`.
    // A function keeps the body's copies of variables only if tasks are waiting for it.
    nb::object detach(nb::handle result, bool is_awaited, bool keeps_copies);
    // Puts a change into the program's holder. Returns its parts, and adds the new ones to `added`.
    nb::object write_back(const Delivery::Change& change, nb::list added);

    int64_t bytes = 0;         // that the result keeps alive
    bool has_aliases = false;  // the result holds something that the program has too

  private:
    void unlock_view(PyArrayObject* view);
    bool overlaps_call(PyArrayObject* array, bool arguments_only = false);
    bool is_on_device(const Node& node);
    nb::object detach_array(PyArrayObject* array);
    nb::object bring_home(nb::handle object);
    template <class Skip>
    void open(Description& into, nb::handle value, Originals& originals, Skip&& skip) const;

    const Delivery& delivery_;
    Overlaps arrays_;
    bool has_arrays_ = false;
    std::optional<Originals> for_changes_;
    std::optional<std::unordered_set<PyObject*>> stored_;  // `Node::owner`s, in written holders
};

// For a value that reaches other threads without being a task's result; see references.hpp.
void disown_value(nb::handle value);

}  // namespace starloom
