#include <doctest/doctest.h>

#include <deque>
#include <random>

#include "engine/engine.hpp"
#include "sched/policies.hpp"
#include "sched/rank_sweep.hpp"
#include "tests/views.hpp"

using namespace starloom;

namespace {

// Plays what other threads do while a plan is outside the lock.
struct Meanwhile final : Unlocker {
    void unlock() override { before(); }
    void lock() override { after(); }
    std::function<void()> before = [] {}, after = [] {};
};

// An engine on a played machine, where worker n is on core n unless a test moves it.
struct Node {
    Node(const char* name, int workers, const Topology::Cores& cores = {}, int devices = 0)
        : platform(Platform::of(workers, devices)) {
        platform.topology = Topology(cores, workers, [this] { return core; });
        policy = std::move(make_policies(name, platform)[0]);
        engine = std::make_unique<Engine>(platform, *policy);
        option.fixed = true;
        option.prior_s = 100e-6;
        profile.options = {&option};
        for (int worker = 0; worker < workers; ++worker) take(worker);
    }
    ~Node() {
        meanwhile = {};
        for (Task& task : tasks) {
            if (task.state() == Task::State::Running) engine->finish(task, task.worker);
        }
        for (bool has_run = true; std::exchange(has_run, false);) {
            for (int worker : {0, platform.workers() - 1}) {
                if (Task* task = take(worker)) engine->finish(*task, worker), has_run = true;
            }
        }
    }

    Task* submit(std::vector<Access> accesses, int priority = 0, Places places = place_bit(kHost)) {
        Task& task = tasks.emplace_back();
        task.places = places;
        task.priority = priority;
        task.profile = &profile;
        engine->submit(task, accesses);
        return &task;
    }
    Task* take(int worker, int on_core = -1) {
        core = on_core < 0 ? worker : on_core;
        while (policy->awaits_plan() & place_bit(platform.place_of(worker)))
            policy->plan(meanwhile);
        return engine->take(worker);
    }
    // Tasks get these costs. Those of over 20 µs for each CPU are planned.
    void set_costs(double on_cpus_s, double on_device_s) {
        option.prior_s = on_cpus_s;
        on_device = {.hardware = 1, .fixed = true, .prior_s = on_device_s, .time = {}};
        profile.options.push_back(&on_device);
    }
    // Each worker writes the tile with its own number.
    void write_tiles() {
        for (int worker = 0; worker < platform.cpus; ++worker) {
            submit({tile(worker)});
            engine->finish(*take(worker), worker);
        }
    }
    static Access tile(int index, Mode mode = Mode::InOut) {
        return bytes_at(64 * (index + 1), 8, mode);
    }

    int core = 0;
    Meanwhile meanwhile;
    Option option, on_device;
    Profile profile;
    Platform platform;
    std::unique_ptr<Policy> policy;
    std::unique_ptr<Engine> engine;
    std::deque<Task> tasks;
};

constexpr Places kAnywhere = place_bit(kHost) | place_bit(1);

// Linux often numbers a socket's cores like this, and not in a row.
const Topology::Cores kTwoSockets{{{0, 4}, {2, 6}}, {{1, 5}, {3, 7}}};

}  // namespace

TEST_CASE("a worker takes its own task, then its cache's, its node's, and any other") {
    for (const char* policy : {"ws", "auto"}) {
        Node node(policy, 8, kTwoSockets);
        node.write_tiles();
        std::vector<Task*> tasks;
        for (int writer : {1, 2, 4, 0}) tasks.push_back(node.submit({Node::tile(writer)}));
        for (int distance : {0, 0, 1, 2}) {
            CHECK(node.policy->distance_to_work(0) == distance);
            CHECK(node.take(0) == tasks.back());
            tasks.pop_back();
        }
    }
}

TEST_CASE("a worker that the system has moved takes the tasks of its new cache") {
    Node node("auto", 8, kTwoSockets);
    node.write_tiles();
    node.submit({Node::tile(4)});
    Task* there = node.submit({Node::tile(7)});
    CHECK(node.take(0, 3) == there);
    CHECK(node.take(0, 1000));  // a core that the topology lacks
}

TEST_CASE("with many workers, none idles beside a ready task, and priorities go before locality") {
    Topology::Cores cores(3, {{}, {}, {}, {}, {}});
    for (int core = 0; core < 130; ++core) cores[core % 3][core % 5].push_back(core);
    for (const char* policy : {"ws", "auto"}) {
        Node node(policy, 128, policy[0] == 'a' ? cores : Topology::Cores{});
        std::mt19937 random(1);
        std::vector<Task*> running(128);
        for (int step = 0; step < 3000; ++step) {
            node.submit({Node::tile(random() % 500)}, random() % 4);
            if (step < 600) continue;
            const int worker = random() % 128;
            if (running[worker]) node.engine->finish(*running[worker], worker);
            int64_t highest = -1;
            node.engine->unfinished().for_each([&](Task& task) {
                if (task.state() == Task::State::Ready) highest = std::max(highest, task.priority);
            });
            running[worker] = node.take(worker);
            REQUIRE((running[worker] ? running[worker]->priority : -1) == highest);
        }
    }
}

TEST_CASE("a worker keeps to the tasks whose home it is, until it is too far ahead") {
    Node node("auto", 2);
    auto submit = [&](int index, int home, int priority) {
        Task& task = node.tasks.emplace_back();
        task.priority = priority, task.home = home, task.slack = 5, task.profile = &node.profile;
        const Access access = Node::tile(index);
        node.engine->submit(task, {&access, 1});
        return &task;
    };
    Task *others = submit(0, 1, 0), *own = submit(1, 0, -5), *far_ahead = submit(2, 0, -6);
    for (Task* expected : {own, others, far_ahead}) {
        REQUIRE(node.take(0) == expected);
        node.engine->finish(*expected, 0);
    }
}

TEST_CASE("a sweep in small steps finds every longest path, while the graph changes") {
    Node node("eager", 2);
    RankSweep sweep(node.platform);
    std::mt19937 random(2);
    auto submit = [&] {
        const int read = random() % 50;
        node.submit({Node::tile(read, Mode::In), Node::tile((read + 1 + random() % 49) % 50)});
    };
    const size_t count = 34'000;  // more than the ring of unfinished tasks holds
    for (size_t i = 0; i < count; ++i) submit();
    int steps = 0;
    do {
        sweep.advance(100);
        node.engine->finish(*node.take(0), 0);
        submit();
        ++steps;
    } while (sweep.is_under_way());
    CHECK(steps > 300);

    std::vector<int> depths(count);
    size_t wrong = 0;
    for (size_t i = count; i-- > 0;) {
        Task& task = node.tasks[i];
        if (task.has_started()) continue;
        Engine::for_each_blocked(task, [&](Task& next) {
            if (next.sequence <= count) depths[i] = std::max(depths[i], depths[next.sequence - 1]);
        });
        wrong += sweep.rank(task) != doctest::Approx(++depths[i] * 100e-6).scale(0).epsilon(1e-3);
    }
    CHECK(wrong == 0);
}

TEST_CASE("no one start ranks much of a large graph, yet the longest path comes to go first") {
    Node node("auto", 128);
    for (int i = 0; i < 4000; ++i) node.submit({Node::tile(i + 1)});
    Task* chain = node.submit({Node::tile(0)});
    for (int i = 0; i < 1000; ++i) node.submit({Node::tile(0)});
    int started = 0;
    for (Task* task = node.take(0); task != chain; task = node.take(0), ++started) {
        if (!started) CHECK(std::ranges::count(node.tasks, 1u, &Task::ranked_in) < 128);
        node.engine->finish(*task, 0);
    }
    CHECK(started < 200);
}

TEST_CASE("the longest path also comes to go first when it is ranked outside the lock") {
    int devices = 0;
    SUBCASE("on CPUs alone") {}
    SUBCASE("beside a device that no task can use") { devices = 1; }
    Node node("auto", 128, {}, devices);
    for (int i = 0; i < 4000; ++i) node.submit({Node::tile(i + 1)});
    Task* chain = node.submit({Node::tile(0)});
    for (int i = 0; i < 1000; ++i) node.submit({Node::tile(0)});
    int started = 0;
    for (Task* task = nullptr; task != chain; ++started) {
        node.policy->before_lock(0);
        if (task) node.engine->finish(*task, 0);
        task = node.take(0);
        node.policy->before_unlock(0);
        if (!started) CHECK(std::ranges::count(node.tasks, 0.0f, &Task::rank) == 1000);
        node.policy->after_unlock(0);
    }
    CHECK(started < 200);
}

TEST_CASE("beside a device, a crowd gets its short tasks with no plan, and the device steals") {
    Node node("auto", 128, {}, 1);
    node.set_costs(100e-6, 5e-6);
    for (int i = 0; i < 1000; ++i) node.submit({Node::tile(i)}, 0, kAnywhere);
    for (int worker = 0; worker < 128; ++worker) REQUIRE(node.take(worker));
    int on_cpus = 0, planned = 0, stolen = 0;
    node.platform.now = [&] { return on_cpus * 1e-6; };
    auto run = [&](int worker) {
        Task* task = node.take(worker);
        if (task) node.engine->finish(*task, worker);
        return task;
    };
    node.engine->finish(*std::ranges::find(node.tasks, 0, &Task::worker), 0);
    for (bool has_run = true; has_run;) {
        node.meanwhile.before = [&] { planned += on_cpus < 700; };
        has_run = run(0);
        node.meanwhile = {};
        if (has_run && ++on_cpus % 20 == 0) stolen += run(128) != nullptr;
    }
    while (run(128)) ++stolen;
    CHECK(on_cpus + stolen == 1000 - 128);
    CHECK(stolen >= on_cpus / 20);
    CHECK(planned == 0);
}

TEST_CASE("a plan ranks the graph outside the lock, in slices, while the graph changes") {
    Node node("auto", 8, {}, 1);
    node.set_costs(1, 0.1);
    for (int i = 0; i < 1000; ++i) node.submit({Node::tile(i + 1)}, 0, kAnywhere);
    Task* chain = node.submit({Node::tile(0)}, 0, kAnywhere);
    for (int i = 0; i < 1000; ++i) node.submit({Node::tile(0)}, 0, kAnywhere);
    CHECK(node.engine->take(8) == nullptr);

    auto ranked = [&] { return std::ranges::count_if(node.tasks, &Task::rank); };
    int64_t seen = 0, most_at_once = 0;
    node.meanwhile.before = [&] { REQUIRE(ranked() == seen); };
    node.meanwhile.after = [&] {
        most_at_once = std::max(most_at_once, ranked() - seen);
        seen = ranked();
        node.submit({Node::tile(0)}, 0, kAnywhere);
    };
    CHECK(node.take(8) == chain);
    CHECK(chain->rank == doctest::Approx(1001 * 0.1).epsilon(0.01));
    CHECK(most_at_once > 0);
    CHECK(most_at_once < 128);
}

TEST_CASE("a task that becomes ready during a plan gets the next one") {
    Node node("auto", 8, {}, 1);
    node.set_costs(1, 0.1);
    Task* first = node.submit({Node::tile(0)}, 0, kAnywhere);
    Task* late = nullptr;
    node.meanwhile.after = [&] { late = late ? late : node.submit({Node::tile(1)}); };
    CHECK(node.take(8) == first);
    CHECK(node.take(0) == late);
}

TEST_CASE("a task is not kept for a device that has begun another during the plan") {
    Node node("auto", 8, {}, 1);
    node.set_costs(1, 0.9);
    Task* planned = node.submit({Node::tile(0)}, 0, kAnywhere);
    Task short_launch;
    short_launch.places = place_bit(1);
    node.meanwhile.after = [&] {
        if (!short_launch.sequence) node.engine->submit(short_launch, {});
    };
    int steps = 0;
    node.meanwhile.before = [&] {
        if (++steps == 3) REQUIRE(node.engine->take(8) == &short_launch);  // as the choice is made
    };
    node.policy->plan(node.meanwhile);
    CHECK(steps == 3);
    CHECK(node.engine->available(1) == 0);
    node.platform.now = [] { return 1.0; };
    node.policy->stalled(8);
    CHECK(node.take(0) == planned);
    node.engine->finish(short_launch, 8);
}

TEST_CASE("a long task goes before a crowd of short ones only if its priority is higher") {
    for (int priority : {0, 1}) {
        Node node("auto", 8, {}, 1);
        node.set_costs(1, 0.1);
        node.submit({}, 0, kAnywhere);  // plans begin with the first that can use a device
        node.engine->finish(*node.take(8), 8);
        Task* long_task = node.submit({Node::tile(0)}, priority);
        for (int i = 0; i < 20; ++i) node.engine->submit(node.tasks.emplace_back(), {});
        CHECK((node.take(0) == long_task) == priority);
    }
}

TEST_CASE("a task in one worker's hand is within reach of the others") {
    for (const char* policy : {"ws", "auto"}) {
        Node node(policy, 8);
        Task* task = node.submit({Node::tile(0)});
        node.policy->before_lock(0);
        CHECK(node.take(1) == task);
        CHECK(node.take(0) == nullptr);
        node.policy->before_unlock(0);
        node.policy->after_unlock(0);
    }
}
