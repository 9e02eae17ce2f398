// The shortest path for a call: it runs where it stands, and never becomes a task of the engine.
#pragma once

#include <array>

#include "python/calls/contexts.hpp"
#include "python/session/runner.hpp"

namespace starloom {

class QuickArguments;

// Between short NumPy calls, the general path costs several times what it does in a loop of empty
// tasks, since the two push each other's code out of the processor's caches. So this one is kept
// small. It takes only the simplest arguments, and only while nothing is pending. If anything
// unusual comes of a call, the general path concludes it.
class QuickCalls {
  public:
    QuickCalls(Session& session, Contexts& contexts, Runner& runner)
        : session_(session), parts_(runner.parts()), contexts_(contexts), runner_(runner) {}

    // Zero if such calls can't come here. It may run Python.
    uint64_t key_of(const Call& call, const Job& job) const;
    // The general path is about to run a job at its call, with nothing else pending. Later calls
    // with the same key may then come here.
    void remember(uint64_t key, Profile& profile);
    bool is_worth_trying() const { return is_worth_trying_; }
    // Returns the future, or null if the call has to take the general path.
    nb::object run(const Call& call);

  private:
    struct Known {
        uint64_t key = 0;
        Profile* profile = nullptr;
    };

    Known& slot_of(uint64_t key) { return known_[key >> 58]; }
    bool run_shielded(const Call& call, Profile& profile, QuickArguments& arguments,
                      Future& future);
    void conclude(Job::Owner job, const QuickArguments& arguments, Future& future,
                  const Job::Returned& returned);

    Session& session_;  // only handed out, never used
    const Runner::Parts parts_;
    Contexts& contexts_;
    Runner& runner_;

    // Guarded by the GIL.
    bool is_worth_trying_ = false;
    std::array<Known, 64> known_;
    Job::Owner spare_;  // stands for each call in turn, until one becomes a task
};

}  // namespace starloom
