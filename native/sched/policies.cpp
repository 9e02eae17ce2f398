#include "sched/policies.hpp"

#include <stdexcept>
#include <string>

#include "sched/auto_cpus.hpp"
#include "sched/auto_mixed.hpp"
#include "sched/heteroprio.hpp"
#include "sched/modelless.hpp"
#include "sched/worker_queues.hpp"

namespace starloom {

std::vector<std::unique_ptr<Policy>> make_policies(std::string_view name,
                                                   const Platform& platform) {
    // The nodes share one graph, and so its ranks.
    auto ranking = std::make_shared<Ranking>(platform);
    auto sweep = std::make_shared<RankSweep>(platform);
    auto make = [&](int node) -> std::unique_ptr<Policy> {
        if (name == "auto" && platform.devices()) {
            return std::make_unique<AutoMixed>(platform, node, ranking, sweep);
        }
        if (name == "auto") return std::make_unique<AutoOnCpus>(platform, sweep);
        if (name == "eager") return std::make_unique<Modelless<SharedQueue>>(platform);
        if (name == "ws") return std::make_unique<Modelless<ConcurrentQueues>>(platform);
        if (name == "dmda") return std::make_unique<Dmda>(platform, node, false);
        if (name == "dmdas") return std::make_unique<Dmda>(platform, node, true);
        if (name == "heteroprio") return std::make_unique<HeteroPrio>(platform, node);
        if (name == "outside") return std::make_unique<DecidedOutside>(platform, node);
        throw std::invalid_argument("unknown scheduler: " + std::string(name));
    };
    std::vector<std::unique_ptr<Policy>> policies;
    for (int node = 0; node < platform.nodes; ++node) policies.push_back(make(node));
    return policies;
}

}  // namespace starloom
