// The objects of a session that know nothing of Python: the executor, and what it works with.
#pragma once

#include "python/python.hpp"
#include "sim/simulator.hpp"

namespace starloom {

class Core {
  public:
    // `setup` is a starloom._core.setup.Setup.
    explicit Core(nb::handle setup);
    ~Core();
    // Marks it as closed, and then stops the threads.
    void close();

    static void note_fork() { ++forks_; }
    // True in a forked child, where the workers are gone and the mutex may be locked for good.
    bool inherited() const { return made_after_forks_ != forks_; }
    bool closed() const { return closed_; }
    bool is_usable() const { return !closed_ && !inherited(); }

    Executor& executor() const { return *executor_; }
    // For calls that come from the program. Raises if it is inherited.
    Executor& usable_executor() const {
        if (inherited()) raise(hook("inherited_runtime")());
        return *executor_;
    }
    const Platform& platform() const { return platform_; }
    Policy& policy() const { return *policy_; }
    Simulator* simulator() const { return simulator_.get(); }  // null in a real run
    Recorder* recorder() const { return recorder_.get(); }     // null if nothing is recorded

    // See Engine for these three.
    bool is_unsettled(nb::handle object) const;
    bool is_in_use(nb::handle object) const;
    void forget(const Layout& memory) const;

  private:
    // Guarded by the GIL.
    static inline int forks_ = 0;
    bool closed_ = false;

    const int made_after_forks_ = forks_;
    // The pointers are constant. The executor's mutex guards what changes in these objects.
    Platform platform_;
    std::unique_ptr<Simulator> simulator_;
    std::unique_ptr<Policy> policy_;
    std::unique_ptr<Recorder> recorder_;
    std::unique_ptr<Executor> executor_;
};

}  // namespace starloom
