#include <doctest/doctest.h>

#include "engine/region_table.hpp"
#include "tests/views.hpp"

using namespace starloom;

TEST_CASE("overlap agrees with brute force") {
    Random random(1);
    for (int trial = 0; trial < 20000; ++trial) {
        TestView a = random.view(), b = random.view();
        REQUIRE(overlap(a.layout(), b.layout()) == share_a_byte(a.bytes(), b.bytes()));
        REQUIRE(overlaps_itself(a.view()) == (a.bytes().size() != a.all_bytes().size()));
    }
}

TEST_CASE("a layout covers its view, exactly unless it says otherwise") {
    Random random(2);
    for (int trial = 0; trial < 3000; ++trial) {
        TestView view = random.view(trial % 2 ? 3 : 20);
        if (view.all_bytes().size() > 4096) continue;
        view.offset += 1 << 20;
        std::set<intptr_t> covered;
        view.layout().any_run([&](int64_t begin, int64_t end) {
            while (begin < end) covered.insert(begin++);
            return false;
        });
        REQUIRE(std::ranges::includes(covered, view.bytes()));
        if (view.layout().kind == Layout::Kind::Exact) REQUIRE(covered == view.bytes());
    }
}

TEST_CASE("large interleaved views are told apart") {
    const intptr_t n = 100'000'000;
    CHECK_FALSE(overlap(TestView{0, 8, {n}, {16}}.layout(), TestView{8, 8, {n}, {32}}.layout()));
    CHECK(overlap(TestView{0, 8, {n}, {16}}.layout(), TestView{8, 8, {n}, {24}}.layout()));
}

TEST_CASE("a region is linked to exactly those that it can conflict with") {
    Random random(3);
    RegionTable table;
    std::map<Region*, std::set<intptr_t>> busy;
    for (int step = 0; step < 3000; ++step) {
        TestView view = random.view();
        Region& region = table.use(view.layout(), random.between(0, 1));
        busy[&region] = view.bytes();
        std::multiset<Region*> linked;
        for (const Region::Link& link : region.links) {
            REQUIRE(link.other->links[link.mirror].other == &region);
            linked.insert(link.other);
        }
        for (auto& [other, bytes] : busy) {
            bool conflict = other != &region && (region.written || other->written) &&
                            share_a_byte(bytes, busy[&region]);
            REQUIRE(linked.count(other) == conflict);
        }
        if (busy.size() > 40) {
            auto victim = std::next(busy.begin(), random.between(0, 40));
            victim->first->users = 0;
            busy.erase(victim);
        }
    }
}

TEST_CASE("idle regions are retired") {
    RegionTable table;
    for (intptr_t i = 0; i < 50000; ++i)
        table.use(bytes_at(i, 4, Mode::Out).layout, true).users = 0;
    CHECK(table.size() < 10000);
}
