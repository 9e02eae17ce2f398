// A played interpreter lock: tasks take longer, by some factor, while another runs beside them.
#include <doctest/doctest.h>

#include <deque>

#include "engine/engine.hpp"
#include "sched/policies.hpp"

using namespace starloom;

namespace {

struct Body {
    double alone_s;
    double slowdown;  // beside another; 1 is perfect scaling, and 2 no gain
};

struct PlayedRun {
    PlayedRun() { profile.options = {&option}; }

    // Returns the time of these independent tasks, over that of one after another.
    double run(int count, Body body) {
        for (int i = 0; i < count; ++i) {
            Task& task = tasks.emplace_back();
            task.interpreted = true;
            task.profile = &profile;
            engine.submit(task, {});
        }
        const double start_s = now_s;
        while (step(body)) {
        }
        return (now_s - start_s) / (count * body.alone_s);
    }

    bool step(Body body) {
        for (int worker : {0, 1}) {
            if (running[worker] || !(running[worker] = engine.take(worker))) continue;
            engine.serial().note_start(*running[worker], now_s);
            left_s[worker] = body.alone_s;
            started_s[worker] = now_s;
        }
        if (!running[0] && !running[1]) return false;
        const int first = !running[0] || (running[1] && left_s[1] < left_s[0]);
        now_s += left_s[first] * (running[!first] ? body.slowdown : 1);
        left_s[!first] -= left_s[first];
        Task& task = *std::exchange(running[first], nullptr);
        task.seconds = now_s - started_s[first];
        SerialQueue::Usage usage;
        // The lock always has a holder, so two tasks that fight for it use a core between them.
        const double cpu_s = std::max(body.alone_s, task.seconds / 2.0);
        if (task.seconds > Contention::kLongS) usage = {cpu_s, body.slowdown > 1 ? 50 : 0};
        engine.serial().note_end(task, now_s, usage);
        serial_tasks += task.serial;
        engine.finish(task, first);
        return true;
    }

    Platform platform{.cpus = 2, .has_serial_queue = true};
    std::unique_ptr<Policy> policy = std::move(make_policies("auto", platform)[0]);
    Engine engine{platform, *policy};
    Option option;
    Profile profile;
    std::deque<Task> tasks;
    Task* running[2] = {};
    double left_s[2] = {}, started_s[2] = {}, now_s = 0;
    int serial_tasks = 0;
};

}  // namespace

TEST_CASE("tasks run whichever way is faster, and trials cost little") {
    for (double alone_s : {10e-6, 80e-6, 2e-3}) {
        CAPTURE(alone_s);
        const int count = alone_s > 1e-3 ? 2000 : 30'000;
        CHECK(PlayedRun().run(count, {alone_s, 7}) < 1.05);
        CHECK(PlayedRun().run(count, {alone_s, 1}) < (alone_s < 20e-6 ? 0.62 : 0.53));
    }
}

TEST_CASE("long tasks that never wait for the lock are never tried serially") {
    PlayedRun run;
    run.run(2000, {5e-3, 1});
    CHECK(run.serial_tasks == 0);
}

TEST_CASE("long tasks are known to take turns if they use one core between them") {
    auto takes_turns = [](double cpu_s, int sleeps, int running, bool blocks) {
        Contention contention;
        for (int i = 0; i < 10; ++i) contention.add_usage(0.02, cpu_s, sleeps, running, blocks);
        REQUIRE(contention.verdict() == Contention::Verdict::Exempt);
        return contention.takes_turns();
    };
    CHECK(takes_turns(0.01, 4, 2, false));
    CHECK(takes_turns(0.02, 0, 1, true));
    CHECK(!takes_turns(0.02, 0, 1, false));
    CHECK(!takes_turns(0.02, 0, 2, false));
    CHECK(!takes_turns(0.001, 1, 2, false));
}

TEST_CASE("a change in either direction is noticed") {
    PlayedRun run;
    run.run(20'000, {50e-6, 7});
    CHECK(run.run(40'000, {50e-6, 1}) < 0.6);
    CHECK(run.run(40'000, {50e-6, 7}) < 1.1);
}

TEST_CASE("tiny tasks that have become long are parallel again after a few calls") {
    PlayedRun played;
    played.run(1000, {1e-6, 4});
    REQUIRE(played.profile.contention.is_serial());
    played.serial_tasks = 0;
    CHECK(played.run(40, {1e-3, 1}) < 0.6);
    CHECK(played.serial_tasks <= 4);
}

TEST_CASE("a serial task that takes far too long lets the others start") {
    PlayedRun run;
    run.run(1000, {10e-6, 7});
    Task blocked, next;
    for (Task* task : {&blocked, &next}) {
        task->interpreted = true;
        task->profile = &run.profile;
        run.engine.submit(*task, {});
    }
    REQUIRE(run.engine.take(0) == &blocked);
    run.engine.serial().note_start(blocked, run.now_s);
    CHECK(!run.engine.serial().give_way_if_overdue(run.now_s + 1e-4));
    CHECK(run.engine.take(1) == nullptr);
    CHECK(run.engine.serial().give_way_if_overdue(run.now_s + 0.01));
    CHECK(run.engine.take(1) == &next);
}
