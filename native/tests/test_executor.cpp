#include <doctest/doctest.h>

#include <bit>
#include <deque>
#include <functional>

#include "exec/c_call.hpp"
#include "exec/stand_in.hpp"
#include "sched/policies.hpp"
#include "tests/views.hpp"

using namespace starloom;

namespace {

struct Job : Work {
    std::function<void()> body;
    float pretended_s[2] = {};  // on a CPU and on a device
};

// A host whose interpreter is only a lock.
struct Driver final : Host {
    struct Thread final : Interpreter {
        explicit Thread(std::mutex& shared) : mutex(shared) {}
        void lock() override { mutex.lock(); }
        void unlock() override { mutex.unlock(); }
        std::mutex& mutex;
    };

    Driver(int workers, const char* name, int devices = 0)
        : platform(Platform::of(workers, devices)) {
        if (workers > 2) {  // on cores that change at every look
            platform.topology = Topology({{{0}, {1}}, {{2, 3}}}, workers,
                                         [core = 0]() mutable { return core = (core + 1) % 4; });
        }
        policy = std::move(make_policies(name, platform)[0]);
        executor = std::make_unique<Executor>(platform, *policy, &recorder);
        executor->start(*this);
    }
    ~Driver() override {
        CHECK(wait(Wait::For::Drain) == Wait::Status::Done);
        executor->stop();
        CHECK(retired == executor->counts().submitted);
    }

    std::unique_ptr<Interpreter> attach(int) override { return std::make_unique<Thread>(gil); }
    Outcome run(Work& work, int worker, Interpreter& interpreter) override {
        const int place = platform.place_of(worker);
        if ((work.interpreted || place != kHost) != interpreter.locked()) std::abort();
        if (!(work.places & place_bit(place))) std::abort();
        if (!work.cancelled) static_cast<Job&>(work).body();
        work.seconds = static_cast<Job&>(work).pretended_s[place != kHost];
        if (place != kHost) in_flight.push_back(&work);
        return {.in_flight = place != kHost};
    }
    void complete_oldest() {
        std::lock_guard locked(gil);
        if (in_flight.empty()) return;
        std::vector completed{in_flight.front()};
        in_flight.pop_front();
        executor->complete_launches(completed);
        for (Work* work : completed) retire(*work);
    }
    void retire(Work& work) override {
        ++retired;
        delete static_cast<Job*>(&work);
    }
    void collect() override {
        std::vector<Work*> finished;
        executor->take_unretired(finished);
        for (Work* work : finished) retire(*work);
    }

    Job& submit(std::vector<Access> accesses, std::function<void()> body,
                bool interpreted = false) {
        auto* job = new Job;
        job->body = std::move(body);
        job->interpreted = interpreted;
        executor->submit(*job, accesses);
        return *job;
    }

    Wait::Status wait(Wait::For what, Task* target = nullptr, uint64_t weight = 0) {
        return Wait(*executor, what, target, weight).sleep(Seconds(60));
    }

    Hold& acquire(Access access) {
        Hold& hold = executor->request({&access, 1});
        REQUIRE(wait(Wait::For::Grant, &hold) == Wait::Status::Done);
        return hold;
    }

    std::mutex gil;
    uint64_t retired = 0;
    std::deque<Work*> in_flight;
    Recorder recorder{true};
    Platform platform;
    std::unique_ptr<Policy> policy;
    std::unique_ptr<Executor> executor;
};

}  // namespace

// The cells are plain integers, so ThreadSanitizer reports any order that the engine misses.
TEST_CASE("threads submitting random programs get their sequential results") {
    for (const char* policy : {"eager", "ws"}) {
        for (int workers : {1, 2, 8}) {
            constexpr int kThreads = 3, kCells = 40;
            std::vector<unsigned> cells(kThreads * kCells, 1), expected = cells;
            Driver driver(workers, policy);
            auto program = [&](int thread) {
                Random random(thread);
                for (int step = 0; step < 3000; ++step) {
                    const int count = random.between(1, 6);
                    const int from = thread * kCells + random.between(0, kCells - count);
                    const int to = thread * kCells + random.between(0, kCells - count);
                    auto update = [=](std::vector<unsigned>& v) {
                        for (int i = 0; i < count; ++i)
                            v[to + i] = v[to + i] * 31 + v[from + i] + step;
                    };
                    update(expected);
                    std::vector accesses{bytes_at(from, count, Mode::In),
                                         bytes_at(to, count, Mode::InOut)};
                    if (step % 100 == 0) {
                        Hold& hold = driver.executor->request(accesses);
                        driver.wait(Wait::For::Grant, &hold);
                        update(cells);
                        driver.executor->release(hold, true);
                    } else {
                        driver.submit(
                            accesses, [&, update] { update(cells); }, random.between(0, 1));
                    }
                    if (step % 37 == 0) driver.wait(Wait::For::Room, nullptr, 20);
                }
            };
            std::vector<std::thread> threads;
            for (int i = 0; i < kThreads; ++i) threads.emplace_back(program, i);
            for (std::thread& thread : threads) thread.join();
            REQUIRE(driver.wait(Wait::For::Drain) == Wait::Status::Done);
            CHECK(cells == expected);
        }
    }
}

TEST_CASE("many busy workers rank and place tasks outside the lock, and keep the order") {
    for (auto [policy, devices] : {std::pair("auto", 0), {"ws", 0}, {"auto", 1}}) {
        Option options[2];
        Profile profiles[2];
        for (int i : {0, 1}) {
            options[i].fixed = true;
            options[i].prior_s = i ? 200e-6 : 1e-6;
            profiles[i].options = {&options[i]};
        }
        std::vector<unsigned> cells(400, 1), expected = cells;
        Driver driver(6, policy, devices);
        std::jthread lander([&](std::stop_token stop) {
            for (; !stop.stop_requested();
                 std::this_thread::sleep_for(std::chrono::microseconds(50)))
                driver.complete_oldest();
        });
        Random random(1);
        for (int step = 0; step < 12'000; ++step) {
            const int from = random.between(0, 397), to = random.between(0, 399);
            auto update = [=](std::vector<unsigned>& v) {
                v[to] = v[to] * 31 + v[from + 2] + step;
            };
            update(expected);
            auto* job = new Job;
            // Sleeping bodies keep all workers busy, however few cores there are.
            job->body = [&, update] {
                update(cells);
                std::this_thread::sleep_for(std::chrono::microseconds(20));
            };
            job->profile = &profiles[step % 8 != 0];
            job->priority = step % 50 == 0;
            if (devices && step > 6000 && step % 3) job->places |= place_bit(1);
            const std::vector accesses{bytes_at(from, 3, Mode::In), bytes_at(to, 1, Mode::InOut)};
            driver.executor->submit(*job, accesses);
            if (step % 100 == 0) driver.wait(Wait::For::Room, nullptr, 1500);
        }
        REQUIRE(driver.wait(Wait::For::Drain) == Wait::Status::Done);
        CHECK(cells == expected);
    }
}

TEST_CASE("every policy runs everything, whatever the tasks cost and wherever they can run") {
    for (const char* policy : {"auto", "eager", "ws", "dmda", "dmdas", "heteroprio"}) {
        for (auto [cpus, devices] : {std::pair(3, 0), {0, 2}, {1, 1}, {3, 2}, {6, 1}, {6, 2}}) {
            std::array<Profile, 6> profiles;
            std::deque<Option> options;
            std::array<TaskKind, 6> kinds;
            for (Profile& profile : profiles) {
                for (int hardware : {0, 0, 1}) {
                    profile.options.push_back(&options.emplace_back());
                    options.back().hardware = hardware;
                }
            }
            std::vector<unsigned> cells(30, 1), expected = cells;
            Driver driver(cpus, policy, devices);
            std::jthread lander([&](std::stop_token stop) {
                for (; !stop.stop_requested(); std::this_thread::yield()) driver.complete_oldest();
            });
            Random random(cpus + 10 * devices);
            for (int step = 0; step < 1500; ++step) {
                const int from = random.between(0, 29), to = random.between(0, 29);
                const int kind = random.between(0, 5);
                auto update = [=](std::vector<unsigned>& v) {
                    v[to] = v[to] * 31 + v[from] + step;
                };
                update(expected);
                auto* job = new Job;
                job->body = [&, update] { update(cells); };
                job->kind = &kinds[kind];
                job->profile = &profiles[kind];
                job->priority = random.between(0, 9) == 0;
                job->pretended_s[0] = std::pow(10.0f, -kind);
                job->pretended_s[1] = std::pow(10.0f, -(kind * 2 % 6));
                do {
                    job->places = random.between(1, (2 << devices) - 1) & ~Places(cpus == 0);
                } while (!job->places);
                const std::vector accesses{bytes_at(from, 1, Mode::In),
                                           bytes_at(to, 1, Mode::InOut)};
                driver.executor->submit(*job, accesses);
                if (step % 200 == 0) driver.wait(Wait::For::Room, nullptr, 20);
            }
            INFO(policy, " on ", cpus, " + ", devices);
            REQUIRE(driver.wait(Wait::For::Drain) == Wait::Status::Done);
            CHECK(cells == expected);
        }
    }
}

TEST_CASE("threads that stand in for workers keep the order, and run only what suits them") {
    for (int workers : {1, 2, 6}) {
        Driver driver(workers, "auto");
        std::atomic<int> by_callers = 0, misplaced = 0, wrong = 0;
        auto program = [&](int thread) {
            const std::thread::id own = std::this_thread::get_id();
            unsigned cells[4] = {}, expected[4] = {};
            for (int step = 0; step < 400; ++step) {
                std::optional<StandIn> stand_in(*driver.executor);
                for (int i = 0; i < 8; ++i) {
                    auto update = [=](unsigned* v) { v[i % 4] = v[i % 4] * 31 + step + i; };
                    update(expected);
                    auto* job = new Job;
                    const bool suits = job->suits_stand_in = step % 10 || i != 5;
                    job->body = [&, update, suits] {
                        update(cells);
                        (suits ? by_callers : misplaced) += std::this_thread::get_id() == own;
                    };
                    const Access access = bytes_at(4 * thread + i % 4, 1, Mode::InOut);
                    driver.executor->submit(*job, {&access, 1});
                }
                Wait drain(*driver.executor, Wait::For::Drain);
                if (*stand_in)
                    stand_in->work_during(drain,
                                          [](Work& work) { static_cast<Job&>(work).body(); });
                stand_in.reset();
                wrong += drain.sleep(Seconds(60)) != Wait::Status::Done ||
                         !std::ranges::equal(cells, expected);
            }
        };
        std::jthread(program, 0).join();
        std::jthread other(program, 1);
        program(2);
        other.join();
        CHECK(by_callers > 0);
        CHECK(misplaced == 0);
        CHECK(wrong == 0);
    }
}

TEST_CASE("no wake-up is lost around the time that workers fall asleep") {
    Driver driver(3, "ws");
    int count = 0;
    for (int i = 0; i < 2000; ++i) {
        driver.submit({}, [&] { ++count; }, i % 2);
        REQUIRE(driver.wait(Wait::For::Drain) == Wait::Status::Done);
        std::this_thread::sleep_for(std::chrono::microseconds(i % 7 * 10));
    }
    CHECK(count == 2000);
}

TEST_CASE("waiting behind one's own hold is a deadlock, and what it blocks can be cancelled") {
    Driver driver(2, "eager");
    std::atomic<int> ran = 0;
    Hold& hold = driver.acquire(bytes_at(0, 8, Mode::In));
    driver.submit({bytes_at(0, 8, Mode::In)}, [&] { ++ran; });
    CHECK(driver.wait(Wait::For::Drain) == Wait::Status::Done);
    Job& blocked = driver.submit({bytes_at(4, 8, Mode::Out)}, [&] { ran += 10; });
    driver.submit({bytes_at(8, 8, Mode::In)}, [&] { ran += 100; });
    CHECK(driver.wait(Wait::For::Finish, &blocked) == Wait::Status::Deadlock);
    CHECK(driver.wait(Wait::For::Drain) == Wait::Status::Deadlock);
    CHECK(driver.executor->cancel(blocked));
    driver.executor->release(hold, true);
    CHECK(driver.wait(Wait::For::Drain) == Wait::Status::Done);
    CHECK(ran == 101);
}

TEST_CASE("a C call places integers, floats and a packed array") {
    auto* body = +[](int a, float b, double* c, long d, double e, int f, int g, int h, short i) {
        c[1] = a + b + c[0] + d + e + f + g + h + i;
        return c[1] * 2;
    };
    double data[] = {1000, -1, -2};
    CCall call(9);
    call.pass_word(1);
    call.pass_float(std::bit_cast<uint32_t>(0.5f));
    call.pass_packed({data, 8, 1, {2}, {16}}, true);
    call.pass_word(2);
    call.pass_float(std::bit_cast<uint64_t>(0.25));
    for (int value : {4, 8, 16, -32}) call.pass_word(value);
    CHECK(std::bit_cast<double>(call.invoke(reinterpret_cast<void*>(body), true)) == 1999.5);
    CHECK(std::vector(data, data + 3) == std::vector<double>{1000, -1, 999.75});
}
