#pragma once

#include <cstdint>
#include <vector>

#include "engine/task.hpp"

namespace starloom {

// An order in which tasks could run one by one, and which keeps few large results alive: it turns
// to a result's consumers, and to whatever else they need, before it starts on anything new.
struct FrugalOrder {
    // The most that is alive at once, of the results that are still to be made.
    struct Peak {
        int64_t bytes = 0;
        int64_t results = 0;
    };

    // Takes all unfinished tasks, in program order, and overwrites their `turn`. Apart from a
    // heap's logarithm, its time is linear in the tasks and their edges.
    static FrugalOrder of(const std::vector<Task*>& tasks);

    std::vector<Task*> tasks;
    Peak peak;
    Peak peak_in_program_order;
};

}  // namespace starloom
