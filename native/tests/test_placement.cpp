#include <doctest/doctest.h>

#include <bitset>
#include <ostream>
#include <random>
#include <utility>

#include "array/placement.hpp"
#include "array/ranges.hpp"

using starloom::array::Placement;

namespace {

// A loop of one kernel on one array, in milliseconds.
struct TimeLoop {
    double on_cpus, on_device, transfer;
    int reads_every = 0;  // so often the host takes the array, and changes it

    // As a share of the time that the CPUs alone would take.
    double time(int steps) const {
        Placement placement;
        bool is_there = false;
        double total = 0;
        auto move = [&](bool there) {
            if (std::exchange(is_there, there) != there)
                total += transfer, placement.charge(transfer * 1e6);
        };
        for (int step = 1; step <= steps; ++step) {
            const double needed = transfer * 1e6;
            move(placement.chooses_device(
                {on_cpus * 1e6, on_device * 1e6, is_there ? 0 : needed, is_there ? needed : 0}));
            total += is_there ? on_device : on_cpus;
            if (reads_every && step % reads_every == 0) move(false);
        }
        return total / (steps * on_cpus);
    }
};

}  // namespace

TEST_CASE("a loop moves to the device, though no single step pays for the transfer") {
    CHECK(TimeLoop{1, 0.05, 5}.time(2000) < 0.08);
    CHECK(TimeLoop{20, 1, 100}.time(2000) < 0.08);
    CHECK(TimeLoop{1, 0.05, 5, 100}.time(2000) < 0.2);
}

TEST_CASE("a loop stays on the CPUs if they are faster, or if it is short") {
    CHECK(TimeLoop{1, 1.5, 5}.time(2000) == 1);
    CHECK(TimeLoop{1, 0.05, 5}.time(10) == 1);
}

TEST_CASE("trials that the transfers spoil become rare") {
    CHECK(TimeLoop{1, 0.05, 5, 1}.time(2000) < 1.25);
    CHECK(TimeLoop{1, 0.05, 5, 1}.time(100000) < 1.04);
}

TEST_CASE("ranges agree with a set of bits") {
    std::mt19937 random(1);
    starloom::array::Ranges ranges;
    std::bitset<48> bits;
    auto any_range = [&] {
        const int64_t begin = random() % 40;
        return starloom::array::Range{begin, begin + 1 + int64_t(random() % 8)};
    };
    for (int round = 0; round < 2000; ++round) {
        const auto changed = any_range(), asked = any_range();
        const bool adds = random() % 2;
        adds ? ranges.add(changed) : ranges.remove(changed);
        for (int64_t i = changed.begin; i < changed.end; ++i) bits[i] = adds;
        std::bitset<48> got, expected;
        for (int64_t i = asked.begin; i < asked.end; ++i) expected[i] = bits[i];
        for (const auto part : ranges.within(asked)) {
            REQUIRE(part.size() > 0);
            for (int64_t i = part.begin; i < part.end; ++i) got[i] = true;
        }
        REQUIRE(got == expected);
        REQUIRE(ranges.empty() == bits.none());
    }
}
