#include <doctest/doctest.h>

#include <deque>

#include "engine/engine.hpp"
#include "sched/policies.hpp"
#include "tests/views.hpp"

using namespace starloom;

namespace {

struct Graph {
    explicit Graph(const char* policy = "eager")
        : policy(std::move(make_policies(policy, platform)[0])) {}
    ~Graph() {
        for (Task& task : tasks) {
            if (task.state() == Task::State::Running) engine.finish(task, 0);
        }
        while (Task* task = engine.take(0)) engine.finish(*task, 0);
        for (Task& task : tasks) CHECK(task.state() == Task::State::Finished);
    }

    Task* submit(std::vector<Access> accesses, int priority = 0, TaskKind* kind = nullptr) {
        Task& task = tasks.emplace_back();
        task.priority = priority;
        task.kind = kind;
        engine.submit(task, accesses);
        return &task;
    }

    std::vector<Task*> take_all() {
        std::vector<Task*> taken;
        while (Task* task = engine.take(0)) taken.push_back(task);
        return taken;
    }

    Platform platform = Platform::of(2, 2);
    std::unique_ptr<Policy> policy;
    Engine engine{platform, *policy};
    std::deque<Task> tasks;
};

Access x(Mode mode) { return bytes_at(64, 8, mode); }
Access y(Mode mode) { return bytes_at(128, 8, mode); }

struct Use {
    std::set<intptr_t> bytes;
    Access access;
};

}  // namespace

TEST_CASE("readers run together, between writers") {
    Graph graph;
    Task* first = graph.submit({x(Mode::Out)});
    std::vector readers{graph.submit({x(Mode::In)}), graph.submit({x(Mode::In)})};
    Task* last = graph.submit({x(Mode::InOut)});
    REQUIRE(graph.take_all() == std::vector{first});
    graph.engine.finish(*first, 0);
    REQUIRE(graph.take_all() == readers);
    graph.engine.finish(*readers[1], 0);
    REQUIRE(graph.take_all().empty());
    graph.engine.finish(*readers[0], 0);
    REQUIRE(graph.take_all() == std::vector{last});
}

TEST_CASE("a commuting update overtakes one that is blocked, but they never overlap") {
    Graph graph;
    Task* blocker = graph.submit({y(Mode::Out)});
    Task* slow = graph.submit({y(Mode::In), x(Mode::Commute)});
    Task* quick = graph.submit({x(Mode::Commute)});
    REQUIRE(graph.take_all() == std::vector{blocker, quick});
    graph.engine.finish(*blocker, 0);
    REQUIRE(graph.take_all().empty());
    graph.engine.finish(*quick, 0);
    REQUIRE(graph.take_all() == std::vector{slow});
}

TEST_CASE("both policies honour priorities, then program order") {
    for (const char* policy : {"eager", "ws"}) {
        Graph graph(policy);
        Task* writer = graph.submit({x(Mode::Out)});
        Task* urgent = graph.submit({x(Mode::InOut)}, 5);
        REQUIRE(graph.engine.take(1) == writer);
        Task *low = graph.submit({}, -1), *a = graph.submit({}), *b = graph.submit({});
        graph.engine.finish(*writer, 1);
        CHECK(graph.take_all() == std::vector{urgent, a, b, low});
    }
}

TEST_CASE("ws keeps a task with the worker that wrote its data, and steals when idle") {
    Graph graph("ws");
    Task *on_x = graph.submit({x(Mode::Out)}), *on_y = graph.submit({y(Mode::Out)});
    graph.take_all();
    graph.engine.finish(*on_x, 1);
    graph.engine.finish(*on_y, 0);
    on_x = graph.submit({x(Mode::InOut)});
    on_y = graph.submit({y(Mode::InOut)});
    CHECK(graph.take_all() == std::vector{on_y, on_x});
}

// The oracle tracks single bytes: which earlier tasks conflict, and which bytes are bad.
TEST_CASE("random programs keep every order and spread failures byte by byte") {
    for (unsigned seed = 0; seed < 150; ++seed) {
        CAPTURE(seed);
        Random random(seed);
        const bool with_failures = seed % 2;
        std::vector<TestView> views;
        for (int i = 0; i < 12; ++i) views.push_back(random.view());
        Graph graph(seed % 4 < 2 ? "eager" : "ws");
        std::vector<std::vector<Use>> uses;
        std::vector<bool> should_skip, fails;
        std::set<intptr_t> bad;
        std::vector<Task*> running;

        auto submit = [&] {
            std::vector<Access> accesses;
            auto& mine = uses.emplace_back();
            bool skip = false;
            for (int n = random.between(0, 3); n > 0; --n) {
                const TestView& view = views[random.between(0, 11)];
                Mode mode = static_cast<Mode>(random.between(0, with_failures ? 2 : 4));
                accesses.push_back({view.layout(), mode, nullptr});
                mine.push_back({view.bytes(), accesses.back()});
                skip |= reads(mode) && share_a_byte(bad, view.bytes());
            }
            should_skip.push_back(skip);
            fails.push_back(skip || (with_failures && random.between(0, 15) == 0));
            for (const Use& use : mine) {
                if (!writes(use.access.mode)) continue;
                for (intptr_t byte : use.bytes)
                    fails.back() ? void(bad.insert(byte)) : void(bad.erase(byte));
            }
            graph.submit(accesses, random.between(0, 2));
        };

        auto check_start = [&](Task& task) {
            const size_t index = task.sequence - 1;
            REQUIRE(bool(task.fault) == should_skip[index]);
            for (size_t other = 0; other < uses.size(); ++other) {
                const Task::State state = graph.tasks[other].state();
                if (other == index || state == Task::State::Finished) continue;
                if (other > index && state != Task::State::Running) continue;
                for (const Use& a : uses[index]) {
                    for (const Use& b : uses[other]) {
                        if (!share_a_byte(a.bytes, b.bytes)) continue;
                        const Mode mode = a.access.mode;
                        REQUIRE(mode == b.access.mode);
                        REQUIRE((mode == Mode::In || mode == Mode::Reduce ||
                                 (mode == Mode::Commute && state != Task::State::Running)));
                    }
                }
            }
        };

        while (uses.size() < 80 || !running.empty() || graph.engine.available()) {
            const int action = random.between(0, 3);
            if (action < 2 && uses.size() < 80) submit();
            if (Task* task = action == 2 ? graph.engine.take(random.between(0, 1)) : nullptr) {
                check_start(*task);
                running.push_back(task);
            }
            if (action == 3 && !running.empty()) {
                std::swap(running.back(), running[random.between(0, running.size() - 1)]);
                Task& task = *running.back();
                running.pop_back();
                Fault fault = fails[task.sequence - 1] ? std::make_shared<int>() : nullptr;
                graph.engine.finish(task, 0, {.fault = fault});
            }
        }
    }
}

TEST_CASE("a task stays with the device that has its data, unless that device is busy") {
    constexpr int kCpu = 0, kFirstDevice = 2, kSecondDevice = 3;
    Graph graph;
    auto submit = [&](Access access, Places places = 0b111) {
        Task& task = graph.tasks.emplace_back();
        task.places = places;
        graph.engine.submit(task, {&access, 1});
        return &task;
    };
    Task* first = submit(x(Mode::Out), 0b100);
    CHECK_FALSE(graph.engine.take(kFirstDevice));
    REQUIRE(graph.engine.take(kSecondDevice) == first);
    Task *reader = submit(x(Mode::In)), *other_reader = submit(x(Mode::In));
    Task& follower = graph.tasks.emplace_back();
    graph.engine.submit(follower, {}, {&first, 1});

    graph.engine.finish(*first, kSecondDevice, {.in_flight = true});
    CHECK_FALSE(graph.engine.take(kCpu));
    CHECK_FALSE(graph.engine.take(kFirstDevice));
    CHECK(graph.engine.take(kSecondDevice) == reader);
    CHECK(graph.take_all() == std::vector{other_reader});
    graph.engine.complete(*first);
    CHECK(graph.take_all() == std::vector{&follower});
}

TEST_CASE("a launch that completes before its worker is back ends when the worker is") {
    Graph graph;
    Task& task = *graph.submit({});
    REQUIRE(graph.engine.take(0) == &task);
    task.move_to(Task::State::CompletedEarly);
    graph.engine.finish(task, 0, {.in_flight = true});
    CHECK(task.state() == Task::State::Finished);
}

TEST_CASE("a transition that is not in the table is an internal error") {
    Task task;
    CHECK_THROWS_WITH(task.move_to(Task::State::InFlight),
                      "internal error: a task went from Waiting to InFlight");
    CHECK(task.state() == Task::State::Waiting);
}
