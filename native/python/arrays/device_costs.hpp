// What kernels cost on the two sides, in nanoseconds. starloom.arrays.device_costs has the models
// that they start from, and stores what they learn. The GIL guards all of it.
#pragma once

#include <unordered_map>

#include "array/placement.hpp"
#include "python/arrays/sites.hpp"

namespace starloom::arrays::device {

// A running mean that follows the latest few samples.
struct Learned {
    double value = 0;
    int samples = 0;

    void add(double sample) {
        samples = std::min(samples + 1, 4);
        value += (sample - value) / samples;
    }
    double value_or(double guess) const { return samples ? value : guess; }
};

// Samples for the store, as Welford's method keeps them.
struct Unsaved {
    double count = 0, mean = 0, m2 = 0;

    void add(double sample) {
        const double step = sample - mean;
        mean += step / ++count;
        m2 += step * (sample - mean);
    }
};

// What the models know a launch by.
struct Subject {
    uint64_t id;  // of its structure
    Line* line;
    int64_t count;
    int tiles = 1, cores = 1;  // on the CPUs
};

// Of one kernel at about one size.
struct Costs {
    Learned on_cpus, on_device;
    Unsaved of_tiles, of_launches;
    double paid_before = 0;
    bool has_run_before = false;  // on the device, in an earlier process
    uint64_t launches = 0;        // on the device
    array::Placement::Regret regret;
    nb::object entry;  // in the models
};

// All kernels of one structure.
struct Program {
    nb::object compiled;  // a list, which gets the kernel or None when the compiler is done
    bool has_failed = false;
    int sightings = 0;

    bool is_compiling() const { return compiled && !nb::len(compiled); }
    // Null unless it is ready.
    nb::object kernel() const;
    // It may run Python. The result is never freed.
    Costs& costs_of(const Subject& subject, nb::handle driver);

    std::unordered_map<uint64_t, Costs> costs;
};

class Programs {
  public:
    // Null if there are too many. The result is never freed.
    Program* find(std::string structure);
    // For each kernel that has been compiled: its entry, its new samples in seconds of a tile and
    // of a launch, and whether it has run on the device.
    nb::list take_samples();
    void forget();

  private:
    std::unordered_map<std::string, Program> programs_;
};

}  // namespace starloom::arrays::device
