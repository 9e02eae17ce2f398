// Programs of large results, run in virtual time.
#include <doctest/doctest.h>

#include <deque>
#include <optional>

#include "engine/engine.hpp"
#include "sched/policies.hpp"
#include "tests/views.hpp"

using namespace starloom;

namespace {

constexpr int64_t kLarge = 100 << 20;
constexpr const char* kPolicies[] = {"auto", "eager", "ws", "dmda", "dmdas", "heteroprio"};

struct Call : Task {
    double duration = 0;
    int64_t bytes = 0;
    int uses = 0;
    std::vector<Call*> inputs;
};
using Calls = std::vector<Call*>;

struct Run {
    Run(const char* name, int workers, int64_t large = kLarge)
        : platform(Platform::of(workers, 0)), large(large), running(workers) {
        platform.now = [this] { return now; };
        policy = std::move(make_policies(name, platform)[0]);
        engine.emplace(platform, *policy);
    }

    // Kinds of call with the same duration share a TaskKind.
    Call* call(double duration, int64_t bytes, const Calls& inputs, std::vector<Access> accesses) {
        Call& call = calls.emplace_back();
        call.kind = &kinds[duration];
        call.duration = duration;
        call.bytes = bytes;
        call.inputs = inputs;
        for (Call* input : inputs) {
            ++input->uses;
            accesses.push_back({Layout::identity(input), Mode::In, nullptr});
        }
        const std::vector<Task*> after(inputs.begin(), inputs.end());
        engine->submit(call, accesses, after);
        return &call;
    }
    Call* make(double duration, const Calls& inputs = {}) {
        return call(duration, large, inputs, {});
    }
    Call* use(double duration, const Calls& inputs) { return call(duration, 0, inputs, {}); }
    Call* accumulate(double duration, const Calls& inputs) {
        return call(duration, 0, inputs, {bytes_at(64, 8, Mode::InOut)});
    }

    // Nothing stretches the bound here, so a call that is held for no reason is left unfinished.
    void go() {
        for (;;) {
            for (int pass = 0; pass < 2; ++pass) {
                for (size_t worker = 0; worker < running.size(); ++worker) start_one(worker);
            }
            if (ends.empty()) return;
            const auto [time, worker] = *ends.begin();
            ends.erase(ends.begin());
            now = time;
            Call& call = *std::exchange(running[worker], nullptr);
            for (Call* input : call.inputs) alive -= --input->uses == 0 && input->bytes;
            alive -= call.bytes && !call.uses;
            engine->finish(call, worker, {.result = &call, .result_bytes = call.bytes});
            ++finished;
        }
    }
    void start_one(int worker) {
        if (running[worker] || !(running[worker] = static_cast<Call*>(engine->take(worker))))
            return;
        ends.emplace(now + running[worker]->duration, worker);
        peak = std::max(peak, alive += running[worker]->bytes > 0);
    }

    Platform platform;
    int64_t large;
    std::unique_ptr<Policy> policy;
    std::optional<Engine> engine;
    std::deque<Call> calls;
    std::map<double, TaskKind> kinds;
    Calls running;
    std::set<std::pair<double, int>> ends;
    double now = 0;
    int alive = 0, peak = 0;
    size_t finished = 0;
};

template <class Make>
Calls each(int count, Make make) {
    Calls calls;
    for (int i = 0; i < count; ++i) calls.push_back(make(i));
    return calls;
}
Calls sources(Run& run, int n, double duration = 1) {
    return each(n, [&](int) { return run.make(duration); });
}
Calls stage(Run& run, const Calls& inputs, double duration) {
    return each(inputs.size(), [&](int i) { return run.make(duration, {inputs[i]}); });
}
Calls sinks(Run& run, const Calls& inputs, double duration = 5) {
    return each(inputs.size(), [&](int i) { return run.use(duration, {inputs[i]}); });
}
void tree(Run& run, Calls level, size_t fan_in) {
    while (level.size() > 1) {
        level = each((level.size() + fan_in - 1) / fan_in, [&](size_t i) {
            const size_t end = std::min((i + 1) * fan_in, level.size());
            return run.make(2, {level.begin() + i * fan_in, level.begin() + end});
        });
    }
}

struct Program {
    const char* name;
    int needs;  // results at once, if it is run one call at a time in the best order
    void (*submit)(Run&, int n);
};

const Program kPrograms[] = {
    {"pairs", 1, [](Run& run, int n) { sinks(run, sources(run, n)); }},
    {"slow producers", 1, [](Run& run, int n) { sinks(run, sources(run, n, 20)); }},
    {"stages", 2,
     [](Run& run, int n) { sinks(run, stage(run, stage(run, sources(run, n), 3), 2)); }},
    {"stages of one kind", 2,
     [](Run& run, int n) { sinks(run, stage(run, stage(run, sources(run, n), 1), 1), 1); }},
    {"two producers", 2,
     [](Run& run, int n) {
         const Calls a = sources(run, n), b = sources(run, n, 7);
         each(n, [&](int i) { return run.use(2, {a[i], b[i]}); });
     }},
    {"two producers, one in stages and reversed", 3,
     [](Run& run, int n) {
         const Calls a = sources(run, n), b = stage(run, sources(run, n, 7), 3);
         each(n, [&](int i) { return run.use(2, {a[i], b[n - 1 - i]}); });
     }},
    {"two consumers, each with a total", 2,
     [](Run& run, int n) {
         const Calls a = sources(run, n), b = sources(run, n);
         run.use(4, sinks(run, a));
         run.use(4, each(n, [&](int i) { return run.use(2, {a[i], b[i]}); }));
     }},
    {"one result for all", 3,
     [](Run& run, int n) {
         const Calls a = stage(run, Calls(n, run.make(1)), 3), b = sources(run, n);
         each(n, [&](int i) { return run.use(2, {a[i], b[i]}); });
     }},
    {"a chain of consumers", 1,
     [](Run& run, int n) {
         for (Call* made : sources(run, n)) run.accumulate(3, {made});
     }},
    {"a chain, last first", 1,
     [](Run& run, int n) {
         const Calls made = sources(run, n);
         each(n, [&](int i) { return run.accumulate(3, {made[n - 1 - i]}); });
     }},
    {"a chain in program order", 1,
     [](Run& run, int n) { each(n, [&](int) { return run.accumulate(3, {run.make(1)}); }); }},
    {"a fold", 3,
     [](Run& run, int n) {
         Call* sum = run.make(1);
         for (Call* made : sources(run, n)) sum = run.make(3, {sum, made});
     }},
    {"a tree", 12, [](Run& run, int n) { tree(run, sources(run, n), 2); }},
    {"a tree of slow leaves", 12, [](Run& run, int n) { tree(run, sources(run, n, 9), 2); }},
    {"a wide tree", 17, [](Run& run, int n) { tree(run, sources(run, n), 4); }},
    {"two trees", 24,
     [](Run& run, int n) {
         const Calls made = sources(run, n);
         tree(run, made, 2);
         tree(run, made, 2);
     }},
    {"a stencil", 20,
     [](Run& run, int n) {
         Calls row = sources(run, n);
         for (int step = 0; step < 8; ++step) {
             row = each(n, [&](int i) {
                 return run.make(2, {row[std::max(i - 1, 0)], row[i], row[std::min(i + 1, n - 1)]});
             });
         }
     }},
    {"chains side by side", 16,
     [](Run& run, int n) {
         Calls row = sources(run, 16);
         for (int step = 0; step < n / 16; ++step) row = stage(run, row, 2);
     }},
    {"one consumer of all", 512, [](Run& run, int n) { run.use(2, sources(run, n)); }},
};

}  // namespace

TEST_CASE("results don't pile up, and the workers stay as busy as without a bound") {
    constexpr int kCount = 512;
    for (const Program& program : kPrograms) {
        for (const char* policy : kPolicies) {
            for (int workers : {1, 2, 16}) {
                INFO(std::string(program.name), ", ", std::string(policy), ", workers: ", workers);
                Run run(policy, workers), unbounded(policy, workers, 1);
                for (Run* one : {&run, &unbounded}) {
                    program.submit(*one, kCount);
                    one->go();
                }
                REQUIRE(run.finished == run.calls.size());
                CHECK(run.peak <= program.needs + 6 * workers);
                CHECK(run.now <= 1.12 * unbounded.now);
            }
        }
    }
}

TEST_CASE("producers that are released count at once, so they come in no burst") {
    Run run("eager", 8);
    run.kinds[1].result_bytes = kLarge;
    each(100, [&](int) { return run.accumulate(3, {run.make(1)}); });
    run.go();
    CHECK(run.peak <= 8 + 3);
}

TEST_CASE("small results may fill the allowance") {
    Run run("eager", 2, 1 << 20);
    each(200, [&](int) { return run.accumulate(30, {run.make(1)}); });
    run.go();
    CHECK(run.peak >= 64);
    CHECK(run.peak <= 68);
}

TEST_CASE("producers go on in program order while their consumers wait for the program") {
    Run run("eager", 2);
    Task hold;
    hold.on_host = true;
    const Access access = bytes_at(64, 8, Mode::InOut);
    run.engine->submit(hold, {&access, 1});
    for (Call* made : sources(run, 50)) run.accumulate(3, {made});
    run.go();
    CHECK(run.finished == 50);
    run.engine->finish(hold, kNoWorker);
    run.go();
    CHECK(run.finished == 100);
}

TEST_CASE("a producer that is waited for is not held back") {
    Run run("eager", 2);
    Call* slow = run.accumulate(1, {});
    REQUIRE(run.engine->take(0) == slow);
    run.running[0] = slow;
    const Calls made = sources(run, 50);
    for (Call* one : made) run.accumulate(3, {one});
    run.go();
    const size_t before = run.finished;
    CHECK(before < 10);
    CHECK(run.engine->demand(*made.back()));
    run.go();
    CHECK(made.back()->state() == Task::State::Finished);
    CHECK(run.finished == before + 1);
    run.ends.emplace(run.now, 0);
    run.go();
    CHECK(run.finished == run.calls.size());
}

TEST_CASE("random programs of large results run to their end") {
    for (unsigned seed = 0; seed < 300; ++seed) {
        CAPTURE(seed);
        Random random(seed);
        Run run(kPolicies[seed % 6], random.between(1, 4));
        Calls all = sources(run, random.between(1, 60));
        for (int i = 0; i < 120; ++i) {
            const Calls inputs = each(random.between(0, 3),
                                      [&](int) { return all[random.between(0, all.size() - 1)]; });
            std::vector<Access> accesses;
            if (random.between(0, 3) == 0) {
                const Mode mode = random.between(0, 1) ? Mode::In : Mode::InOut;
                accesses.push_back(bytes_at(random.between(64, 100), 8, mode));
            }
            const int64_t bytes = random.between(0, 2) ? 0 : kLarge;
            all.push_back(run.call(random.between(1, 4), bytes, inputs, accesses));
        }
        run.go();
        REQUIRE(run.finished == run.calls.size());
    }
}
