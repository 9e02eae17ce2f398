#include <doctest/doctest.h>

#include "engine/difference.hpp"
#include "engine/engine.hpp"
#include "sched/policies.hpp"
#include "tests/views.hpp"

using namespace starloom;

namespace {

constexpr intptr_t kSide = 1000;

// Part of a square matrix of doubles.
Layout block(intptr_t row, intptr_t rows, intptr_t column, intptr_t columns) {
    return TestView{4096 + (row * kSide + column) * 8, 8, {rows, columns}, {kSide * 8, 8}}.layout();
}

// A slice of a 9 x 10 x 11 array, or now and then any view.
TestView slice(Random& random) {
    if (random.between(0, 3) == 0) return random.view();
    TestView view{1500, 2, {}, {}};
    for (auto [size, stride] : {std::pair(9, 220), {10, 22}, {11, 2}}) {
        const bool whole = random.between(0, 2) == 0;
        const int first = whole ? 0 : random.between(0, size - 1);
        const int step = whole ? 1 : random.between(1, 3);
        view.offset += first * stride;
        view.shape.push_back(whole ? size : random.between(1, (size - 1 - first) / step + 1));
        view.strides.push_back(step * stride);
    }
    return view;
}

}  // namespace

TEST_CASE("subtraction agrees with brute force") {
    Random random(4);
    for (int trial = 0; trial < 6000; ++trial) {
        CAPTURE(trial);
        const bool intricate = trial % 3 == 0;
        const TestView a = intricate ? random.view(6) : slice(random);
        const TestView b = intricate ? random.view(6) : slice(random);
        std::vector<Layout> pieces;
        REQUIRE(subtract(a.layout(), b.layout(), 1 << 20, pieces));
        std::set<intptr_t> found, expected = a.bytes();
        for (intptr_t byte : b.all_bytes()) expected.erase(byte);
        for (const Layout& piece : pieces) {
            piece.any_run([&](int64_t begin, int64_t end) {
                while (begin < end) found.insert(begin++);
                return false;
            });
        }
        REQUIRE(found == expected);
    }
}

TEST_CASE("subtracting slices takes a few steps, whatever their size") {
    auto every = [](intptr_t offset, intptr_t step) {
        return TestView{4096 + 8 * offset, 8, {3'000'000'000 / step}, {8 * step}}.layout();
    };
    const std::pair<Layout, Layout> cases[] = {{block(0, kSide, 0, kSide), block(0, kSide, 7, 1)},
                                               {block(10, 900, 10, 900), block(100, 500, 300, 200)},
                                               {block(0, kSide, 5, 1), block(500, 1, 0, kSide)},
                                               {every(0, 1), every(1, 2)},
                                               {every(0, 2), every(0, 3)}};
    for (const auto& [a, b] : cases) {
        std::vector<Layout> pieces;
        CHECK(subtract(a, b, 40, pieces));
        CHECK(pieces.size() <= 6);
    }
    std::vector<Layout> pieces;
    CHECK_FALSE(subtract(every(0, 1009), every(0, 1013), 10, pieces));
}

TEST_CASE("marks are exact to the byte, and name a failure that is still there") {
    for (unsigned seed = 0; seed < 40; ++seed) {
        CAPTURE(seed);
        Random random(seed);
        Damage damage;
        std::map<intptr_t, std::set<Fault>> bad;
        for (int step = 0; step < 200; ++step) {
            const TestView view = slice(random);
            const std::set<intptr_t> bytes = view.bytes();
            const Fault found = damage.find(view.layout());
            auto explains = [&](intptr_t byte) {
                return bad.contains(byte) && (!found || bad[byte].contains(found));
            };
            REQUIRE(bool(found) == std::ranges::any_of(bytes, explains));
            if (random.between(0, seed % 5 + 1) == 0) {
                const Fault fault = std::make_shared<int>();
                damage.mark(view.layout(), fault);
                for (intptr_t byte : bytes) bad[byte].insert(fault);
            } else {
                damage.repair(view.layout());
                for (intptr_t byte : bytes) bad.erase(byte);
            }
        }
        damage.repair(bytes_at(0, 8192, Mode::Out).layout);
        CHECK(damage.empty());
    }
}

TEST_CASE("a view with too many axes is repaired by itself, but repairs nothing else") {
    TestView view{4096, 1, {}, {}};
    for (intptr_t stride = 2; view.shape.size() < 8; stride *= 3) {
        view.shape.push_back(2);
        view.strides.push_back(stride);
    }
    REQUIRE(view.layout().kind == Layout::Kind::Superset);
    const Layout first = bytes_at(4096, 1, Mode::Out).layout,
                 gap = bytes_at(4097, 1, Mode::Out).layout;
    Damage damage;
    damage.mark(gap, std::make_shared<int>());
    damage.mark(view.layout(), std::make_shared<int>());
    damage.repair(first);
    CHECK_FALSE(damage.find(first));
    damage.repair(view.layout());
    CHECK(damage.size() == 1);
    CHECK(damage.find(gap));
}

TEST_CASE("windows leave a few marks each, and few on any one element") {
    using Window = Layout (*)(intptr_t);
    const Window windows[] = {[](intptr_t i) { return block(0, 1, 0, i + 1); },
                              [](intptr_t i) { return block(0, 1, i, kSide - i); },
                              [](intptr_t i) { return block(0, 1, i / 2, 500); },
                              [](intptr_t i) { return block(0, kSide, i / 2, 500); },
                              [](intptr_t i) { return block(0, i + 1, 0, i + 1); },
                              [](intptr_t i) { return block(i, kSide - i, i, kSide - i); },
                              [](intptr_t i) { return block(i / 2, 500, i / 2, 500); }};
    for (const Window& window : windows) {
        CAPTURE(&window - windows);
        Damage damage;
        std::vector<std::weak_ptr<void>> faults;
        for (intptr_t i = 0; i < kSide; ++i) {
            const Fault fault = std::make_shared<int>();
            damage.mark(window(i), fault);
            faults.push_back(fault);
        }
        const size_t marks = damage.size();
        CHECK(marks <= 3 * kSide);
        damage.repair(block(0, 1, 499, 1));
        damage.repair(block(499, 1, 499, 1));
        CHECK(damage.size() <= marks + 8);
        damage.repair(block(0, kSide, 0, kSide));
        CHECK(std::ranges::all_of(faults, [](const auto& fault) { return fault.expired(); }));
    }
}

TEST_CASE("sweeps along rows and columns leave one mark for each") {
    Damage damage;
    for (int sweep = 0; sweep < 3; ++sweep) {
        for (intptr_t i = 0; i < kSide; ++i) {
            const intptr_t at = i * 7 % kSide;
            damage.mark(sweep % 2 ? block(0, kSide, at, 1) : block(at, 1, 0, kSide),
                        std::make_shared<int>());
        }
    }
    CHECK(damage.size() == 2 * kSide);
}

TEST_CASE("regions with bad data are retired like any others") {
    Platform platform = Platform::of(1, 0);
    const auto policy = std::move(make_policies("eager", platform)[0]);
    Engine engine(platform, *policy);
    const Fault fault = std::make_shared<int>();
    constexpr intptr_t kTasks = 20000;
    for (intptr_t i = 0; i < kTasks; ++i) {
        Task task;
        const Access accesses[] = {bytes_at(64, i + 1, Mode::In), bytes_at(65 + i, 1, Mode::Out)};
        engine.submit(task, accesses);
        REQUIRE(engine.take(0) == &task);
        REQUIRE(bool(task.fault) == (i > 0));
        engine.finish(task, 0, {.fault = fault});
        REQUIRE(engine.region_count() < 10000);
    }
    CHECK(engine.mark_count() == kTasks);
}
