// What an executor's unfinished tasks are doing, and what the others wait for.
#pragma once

#include <optional>

#include "exec/executor.hpp"

namespace starloom {

class Census {
  public:
    struct Who {
        const Work* work;  // null for the program's own access
        uint64_t sequence;
        pthread_t thread{};  // that runs it, or that asked for the access
    };
    struct Blocker {
        Who first;
        uint32_t others = 0;           // that use the data in the same way
        std::optional<Layout> data{};  // none if it waits for the task itself
        Mode mode = Mode::In;
    };
    struct Entry {
        Who who;
        Task::State state;
        int worker;
        double predicted_s;
        size_t alike = 0;  // later tasks that it stands for
        std::vector<Blocker> blockers{};
    };
    // Equal for tasks that one line of the program submitted.
    using Origin = std::tuple<const void*, const void*, int>;

    // Differs after any task has ended. None while no task is unfinished.
    static std::optional<uint64_t> progress(Executor& executor);

    // In program order. Of the tasks with one origin that have not started, a few stand for all.
    // The caller must keep the work from being retired while it looks at the result.
    static std::vector<Entry> take(Executor& executor, Origin (*origin_of)(const Work&));

  private:
    static Who who_is(Executor& executor, const Task& task);
};

}  // namespace starloom
