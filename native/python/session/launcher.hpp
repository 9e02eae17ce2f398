// Runs jobs on accelerators. Launching one releases the tasks that follow its data, which the
// device's events keep in order. Its future, and the tasks that need that, wait until it completes.
#pragma once

#include "python/calls/profiles.hpp"
#include "python/devices.hpp"
#include "python/session/core.hpp"
#include "python/session/failures.hpp"
#include "python/session/retirement.hpp"

namespace starloom {

class Launcher {
  public:
    Launcher(const Core& core, const Devices& devices, Profiles& profiles, Reductions& reductions,
             Failures& failures, Retirement& retirement)
        : core_(core),
          devices_(devices),
          profiles_(profiles),
          reductions_(reductions),
          failures_(failures),
          retirement_(retirement),
          busy_until_ns_(core.platform().places.size()) {}

    void launch(Job& job, int place, Outcome& outcome);
    // A device's worker reports here the launches that it has seen complete. A token is what its
    // `end` was given, and `error` is an exception or None. `seconds` is the first job's time if
    // that was measured, and `typical` says whether to learn from it.
    void complete(nb::list tokens, nb::handle error, double seconds, bool typical);
    // Brings to the host what the future's task wrote on a device.
    void show_writes(Future& future) const;

  private:
    void note_device_times(std::span<Work* const> jobs, double first_s);

    const Core& core_;
    const Devices& devices_;
    Profiles& profiles_;
    Reductions& reductions_;
    Failures& failures_;
    Retirement& retirement_;

    std::vector<int64_t> busy_until_ns_;  // by place; guarded by the GIL
};

}  // namespace starloom
