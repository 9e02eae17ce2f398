// The program's own access to data, which is ordered among the tasks as if it were one.
#pragma once

#include <optional>

#include "python/calls/job.hpp"

namespace starloom {

// starloom._core.Hold. It waits for the executor's Hold, and has it until it is released or
// dropped.
class PythonHold {
  public:
    // A checked hold refuses misuse and has a value. An unchecked Out hands the data back as it is.
    PythonHold(Session& session, nb::handle data, const Parameter& parameter, bool checked,
               std::optional<double> timeout_s = {}, nb::handle substitutes = {});
    ~PythonHold() {
        Locked lock;
        release();
    }
    void release();

    // The GIL guards all fields.
    nb::object value;
    nb::list arrays;  // every array and resident in the data

  private:
    Session& session_;
    nb::object session_object_;
    Job::Owner references_;
    Hold* hold_ = nullptr;
    bool used_ = false;
};

// Waits for the tasks that write anything in the value, and brings it to the host.
void wait_for_writers(Session& session, nb::handle value, std::optional<double> timeout_s);
// Waits for the tasks that may change what the described holders hold, and returns whether there
// were any. Arrays of objects count only `with_arrays`, since it can't tell for those.
bool wait_for_holders(Session& session, const Description& description, bool with_arrays);

}  // namespace starloom
