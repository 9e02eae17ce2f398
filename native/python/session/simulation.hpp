// Drives a session on a virtual clock. The thread that waits is the one that makes time pass.
#pragma once

#include "python/session/core.hpp"
#include "python/session/retirement.hpp"

namespace starloom {

class Simulation {
  public:
    // The core must have a simulator.
    Simulation(const Core& core, Retirement& retirement, bool has_python_policy)
        : core_(core),
          simulator_(*core.simulator()),
          retirement_(retirement),
          has_python_policy_(has_python_policy) {}
    const Simulator& simulator() const { return simulator_; }

    // Gives a job that is about to be submitted its node, and its time if that is replayed.
    void prepare(Job& job);
    // Returns early if nothing more can happen.
    void run_until(const std::function<bool()>& done);
    // Brings a hold's data, or with null all data, to the host.
    void fetch(const Task* hold);

    // These two are for starloom.replay. The first lets the program's own time pass, and sets how
    // long the next task takes at these places.
    void replay(double pause_s, Places places, double seconds);
    // Makes these pairs of arrays overlap, wherever they are, until they are freed.
    void overlap(nb::list arrays, nb::list pairs);

  private:
    const Core& core_;
    Simulator& simulator_;
    Retirement& retirement_;
    const bool has_python_policy_;  // which may raise for any job

    // Guarded by the GIL.
    Places replayed_on_ = 0;
    float replayed_s_ = kUnknown;
};

}  // namespace starloom
