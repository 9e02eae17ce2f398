#include "engine/frugal_order.hpp"

#include <algorithm>
#include <numeric>
#include <queue>
#include <span>
#include <unordered_map>
#include <utility>

#include "engine/region.hpp"

namespace starloom {
namespace {

// A list of numbers for each number, all in one array.
class Lists {
  public:
    void add(int key, int item) { pairs_.emplace_back(key, item); }

    // Call it once, after the last `add`. Each list keeps its order.
    void close(size_t keys) {
        starts_.assign(keys + 2, 0);
        for (auto [key, item] : pairs_) ++starts_[key + 2];
        std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
        items_.resize(pairs_.size());
        for (auto [key, item] : pairs_) items_[starts_[key + 1]++] = item;
    }

    std::span<int> operator[](int key) {
        return {items_.data() + starts_[key], items_.data() + starts_[key + 1]};
    }

  private:
    std::vector<std::pair<int, int>> pairs_;
    std::vector<size_t> starts_;
    std::vector<int> items_;
};

// A task is *wanted* once it is the next consumer of a live result, or a wanted task needs it. Its
// deadline is the present plus the work that it still lacks, so that results which are cheap to
// free go first and none waits for ever.
class Planner {
  public:
    explicit Planner(const std::vector<Task*>& tasks) : tasks_(tasks), nodes_(tasks.size()) {
        for (size_t i = 0; i < tasks.size(); ++i) tasks[i]->turn = i;
        read_graph();
        for (int task = 0; task < task_count(); ++task) {
            for (int group : before_[task]) {
                if (group >= task_count() && !nodes_[group].size) measure(group);
            }
            measure(task);
        }
    }

    FrugalOrder plan() {
        std::vector<int> seeds(tasks_.size());
        std::iota(seeds.begin(), seeds.end(), 0);
        const FrugalOrder::Peak in_program_order = peak_of(seeds);

        for (size_t result = tasks_.size(); result < results_.size(); ++result) advance(result);
        for (int task : seeds) {
            if (tasks_[task]->has_started()) place(task);
        }
        std::ranges::stable_sort(seeds, std::greater(), [&](int i) { return tasks_[i]->priority; });
        serve_wanted();
        for (int task : seeds) {
            want(task);
            serve_wanted();
        }

        FrugalOrder order{{}, peak_of(placed_), in_program_order};
        for (int task : placed_) order.tasks.push_back(tasks_[task]);
        return order;
    }

  private:
    // The tasks, and then the groups that something waits for.
    struct Node {
        int64_t size = 0;     // roughly, the tasks that it takes to get it done
        int64_t lacking = 0;  // the sizes of its predecessors that are not placed
        size_t met = 0;       // so many of its first predecessors are known to be placed
        bool wanted = false;
        bool pursued = false;  // it has made a predecessor wanted
        bool placed = false;
    };
    // One for each task, and then those that exist already.
    struct Result {
        int64_t bytes = 0;
        size_t served = 0;  // so many of its first consumers are known to be placed
        bool alive = false;
    };

    int task_count() const { return static_cast<int>(tasks_.size()); }

    void read_graph() {
        auto add_edge = [&](int from, int to) { after_.add(from, to), before_.add(to, from); };
        auto add_use = [&](int result, int task) {
            consumers_.add(result, task), inputs_.add(task, result);
        };
        results_.resize(tasks_.size());
        std::unordered_map<const Group*, int> groups;
        std::unordered_map<const Region*, int> existing;
        for (int i = 0; i < task_count(); ++i) {
            const Task& task = *tasks_[i];
            results_[i].bytes = task.expected_bytes();
            for (const Task* successor : task.successors) {
                add_edge(i, successor->turn);
                if (results_[i].bytes) add_use(i, successor->turn);
            }
            for (const Group* group : task.groups) {
                if (const int64_t bytes = group->region->result_bytes) {
                    auto [entry, is_new] = existing.try_emplace(group->region, results_.size());
                    if (is_new) results_.push_back({bytes});
                    add_use(entry->second, i);
                }
                if (group->waiting.empty()) continue;
                auto [entry, is_new] = groups.try_emplace(group, nodes_.size());
                add_edge(i, entry->second);
                if (!is_new) continue;
                nodes_.emplace_back();
                for (const Task* waiting : group->waiting) add_edge(entry->second, waiting->turn);
            }
        }
        before_.close(nodes_.size());
        after_.close(nodes_.size());
        inputs_.close(nodes_.size());
        consumers_.close(results_.size());
    }

    // Shared ancestors count more than once, which the cap keeps from growing without bound.
    void measure(int index) {
        Node& node = nodes_[index];
        for (int earlier : before_[index]) node.lacking += nodes_[earlier].size;
        node.size = std::min<int64_t>(node.lacking + (index < task_count()), task_count());
        // The largest goes first, or the results of the others would wait all through it.
        std::ranges::sort(before_[index], {}, [&](int i) { return std::pair(-nodes_[i].size, i); });
    }

    void want(int index, int64_t delay = 0) {
        Node& node = nodes_[index];
        if (node.placed) return;
        node.wanted = true;
        deadlines_.emplace(std::ssize(placed_) + node.lacking + delay, index);
    }

    // One consumer at a time, or a result with many would have all of theirs made at once.
    void advance(int index) {
        Result& result = results_[index];
        const std::span<const int> consumers = consumers_[index];
        const size_t before = result.served;
        while (result.served < consumers.size() && nodes_[consumers[result.served]].placed) {
            ++result.served;
        }
        const bool moved = !std::exchange(result.alive, true) || result.served > before;
        if (moved && result.served < consumers.size()) {
            want(consumers[result.served], consumers.size() - result.served - 1);
        }
    }

    void serve_wanted() {
        while (!deadlines_.empty()) {
            const int index = deadlines_.top().second;
            deadlines_.pop();
            if (!nodes_[index].placed) pursue(index);
        }
    }

    // Places one ancestor, unless one is wanted already. The nodes on the way get new deadlines as
    // their predecessors are placed, so no path is walked twice.
    void pursue(int index) {
        while (nodes_[index].lacking) {
            Node& node = nodes_[index];
            node.wanted = node.pursued = true;
            const std::span<const int> earlier = before_[index];
            while (nodes_[earlier[node.met]].placed) ++node.met;
            index = earlier[node.met];
            if (nodes_[index].pursued && nodes_[index].lacking) return;
        }
        place(index);
    }

    void place(int index) {
        nodes_[index].placed = true;
        if (index < task_count()) placed_.push_back(index);
        for (int later : after_[index]) {
            Node& node = nodes_[later];
            node.lacking -= nodes_[index].size;
            if (later >= task_count() && !node.lacking) {
                place(later);
            } else if (node.wanted) {
                want(later);
            }
        }
        for (int input : inputs_[index]) advance(input);
        if (index < task_count()) advance(index);
    }

    FrugalOrder::Peak peak_of(const std::vector<int>& order) {
        FrugalOrder::Peak alive, peak;
        std::vector<size_t> uses(tasks_.size());
        for (int task : order) {
            if ((uses[task] = consumers_[task].size())) {
                alive.bytes += results_[task].bytes, ++alive.results;
            }
            peak = {std::max(peak.bytes, alive.bytes), std::max(peak.results, alive.results)};
            for (int input : inputs_[task]) {
                if (input >= task_count() || --uses[input]) continue;
                alive.bytes -= results_[input].bytes, --alive.results;
            }
        }
        return peak;
    }

    using Deadline = std::pair<int64_t, int>;

    const std::vector<Task*>& tasks_;
    std::vector<Node> nodes_;
    std::vector<Result> results_;
    Lists before_, after_;      // nodes, by node
    Lists inputs_, consumers_;  // results by task, and tasks by result
    std::priority_queue<Deadline, std::vector<Deadline>, std::greater<>> deadlines_;
    std::vector<int> placed_;
};

}  // namespace

FrugalOrder FrugalOrder::of(const std::vector<Task*>& tasks) { return Planner(tasks).plan(); }

}  // namespace starloom
