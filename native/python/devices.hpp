// A session's accelerators: which tasks they can take, and what they hold.
#pragma once

#include <string>
#include <vector>

#include "python/calls/job.hpp"
#include "python/directory.hpp"
#include "python/launch_batch.hpp"

namespace starloom {

class Devices {
  public:
    // `setup` is a starloom._core.setup.Setup.
    explicit Devices(nb::handle setup);

    int count() const { return static_cast<int>(devices_.size()); }
    nb::handle worker(int place) const { return devices_[place - 1].worker; }
    LaunchBatch& batch(int place) const { return *devices_[place - 1].batch; }
    int kind_of(int place) const { return devices_[place - 1].kind; }
    Places everywhere() const { return places_for(kAllKinds); }
    Places places_for(Kinds kinds) const;
    // Removes the places that can't take these arguments. Raises if none is left.
    Places narrow(Places places, const Description& description, nb::handle task_name) const;

    // Whether a device has a copy of any array, or of one of this job's. Neither needs the GIL.
    bool hold_anything() const { return directory_ && !directory_->empty(); }
    bool hold_data_of(const Job& job) const;
    // Makes the host's copy current and, for a write, the only one.
    void fetch(PyArrayObject* array, Mode mode, bool is_fresh) const;
    // The starloom.memory.coherence.Coherence. It is null with no device, and in a simulation.
    nb::handle coherence() const { return coherence_; }

  private:
    struct Device {
        nb::object setup;
        nb::object worker;   // None in a simulation
        LaunchBatch* batch;  // the worker owns it
        int kind;
        int64_t capacity;
        int64_t largest_buffer;
        std::string refused_dtypes;
    };

    nb::object coherence_;
    Directory* directory_ = nullptr;  // `coherence_` owns it
    std::vector<Device> devices_;
    Places places_of_kind_[kKindCount] = {};
};

// Equal for two views that put the same bytes in the same order.
nb::object view_key(PyArrayObject* array);

}  // namespace starloom
