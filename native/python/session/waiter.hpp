// Makes the calling thread wait for the executor, while it still handles signals.
#pragma once

#include <optional>

#include "exec/wait.hpp"
#include "python/session/activation.hpp"
#include "python/session/simulation.hpp"

namespace starloom {

class Waiter {
  public:
    static constexpr Seconds kSignalInterval{0.02};

    // `simulation` is null in a real run.
    Waiter(const Core& core, Retirement& retirement, Simulation* simulation)
        : executor_(core.executor()), retirement_(retirement), simulation_(simulation) {}

    // Both raise on a deadlock or a signal, and Ctrl-C also cancels all unstarted tasks. The first
    // raises on a timeout too, and the second returns whether the wait is over.
    void block(Wait& wait, std::optional<double> timeout_s = {});
    bool wait_at_most(Wait& wait, Seconds longest, bool has_timeout = false);
    void check_signals();
    void wait_for_callbacks();

    // False if tasks may be waiting for this thread, so that it must not wait for them unasked.
    bool may_block() const {
        return !Activation::on_runtime_thread() && !executor_.this_thread_holds();
    }
    bool interrupted_twice() const { return interrupted_twice_; }

  private:
    Wait::Status sleep(Wait& wait, Seconds longest);
    void cancel_and_wait_for_running();

    Executor& executor_;
    Retirement& retirement_;
    Simulation* const simulation_;

    bool interrupted_twice_ = false;  // guarded by the GIL
};

}  // namespace starloom
