#pragma once

#include <memory>
#include <string_view>

#include "engine/task.hpp"

namespace starloom {

// Decides which ready task a worker runs next.
class Policy {
  public:
    virtual ~Policy() = default;
    // `worker` ran the task's last predecessor, or is kNoWorker.
    virtual void push(Task& task, int worker) = 0;
    // Called only while the policy holds a task.
    virtual Task& pop(int worker) = 0;
};

// "eager" or "ws"; throws std::invalid_argument for any other name.
std::unique_ptr<Policy> make_policy(std::string_view name, int workers);

}  // namespace starloom
