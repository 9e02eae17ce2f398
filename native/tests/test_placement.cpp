#include <doctest/doctest.h>

#include <bitset>
#include <ostream>
#include <random>
#include <utility>
#include <vector>

#include "array/placement.hpp"
#include "array/ranges.hpp"

using starloom::array::Placement;

namespace {

// In milliseconds.
struct Step {
    double on_cpus, on_device;
    int array = 0;  // which it updates
};

struct TimeLoop {
    std::vector<Step> body;
    double transfer;
    int reads_every = 0;  // so often the host takes the first array, and changes it
    double paid_before = 0;
    bool looks_ahead = false;

    // As a share of the time that the CPUs alone would take.
    double time(int rounds) const {
        Placement placement;
        std::vector<Placement::Regret> regrets(body.size());
        bool is_there[2] = {};
        double total = 0, alone = 0;
        auto move = [&](int array, bool there) {
            if (std::exchange(is_there[array], there) != there)
                total += transfer, placement.charge(transfer * 1e6);
        };
        for (int round = 1; round <= rounds; ++round) {
            for (size_t i = 0; i < body.size(); ++i) {
                const auto [on_cpus, on_device, array] = body[i];
                const double needed = transfer * 1e6;
                const Placement::Offer offer{
                    .on_cpus = on_cpus * 1e6,
                    .on_device = on_device * 1e6,
                    .to_device = is_there[array] ? 0 : needed,
                    .to_cpus = is_there[array] ? 2 * needed : 0,
                    .shared = i && array == body[0].array ? 2 * needed : 0,
                    .ahead = looks_ahead * (rounds - round) * (on_cpus - on_device) * 1e6,
                    .paid_before = paid_before * 1e6};
                move(array, placement.chooses_device(offer, regrets[i]));
                total += is_there[array] ? on_device : on_cpus;
                alone += on_cpus;
            }
            if (reads_every && round % reads_every == 0) move(0, false);
        }
        return total / alone;
    }
};

}  // namespace

TEST_CASE("a loop moves to the device, though no single step pays for the transfer") {
    CHECK(TimeLoop{{{1, 0.05}}, 5}.time(2000) < 0.08);
    CHECK(TimeLoop{{{20, 1}}, 100}.time(2000) < 0.08);
    CHECK(TimeLoop{{{1, 0.05}}, 5, 100}.time(2000) < 0.2);
}

TEST_CASE("a loop stays on the CPUs if they are faster, or if it is short") {
    CHECK(TimeLoop{{{1, 1.5}}, 5}.time(2000) == 1);
    CHECK(TimeLoop{{{1, 0.05}}, 5}.time(10) == 1);
}

TEST_CASE("trials that the transfers spoil become rare") {
    CHECK(TimeLoop{{{1, 0.05}}, 5, 1}.time(2000) < 1.25);
    CHECK(TimeLoop{{{1, 0.05}}, 5, 1}.time(100000) < 1.04);
}

TEST_CASE("a loop moves at once if it paid before, or if enough of it is planned") {
    CHECK(TimeLoop{{{1, 0.05}}, 5}.time(40) > 0.6);
    CHECK(TimeLoop{{{1, 0.05}}, 5, 0, 30}.time(40) < 0.18);
    CHECK(TimeLoop{{{1, 0.05}}, 5, 0, 0, true}.time(40) < 0.18);
    CHECK(TimeLoop{{{1, 0.05}}, 5, 0, 0, true}.time(10) == 1);
}

TEST_CASE("an earlier run is trusted only once") {
    CHECK(TimeLoop{{{1, 0.05}}, 5, 1, 1e9}.time(100000) < 1.1);
}

TEST_CASE("a kernel that is slower there stays on the CPUs, unless its arrays would travel") {
    CHECK(TimeLoop{{{1, 0.05}, {1, 3, 1}}, 5}.time(2000) < 0.54);
    CHECK(TimeLoop{{{4, 0.05}, {1, 2}}, 5}.time(2000) < 0.43);
    CHECK(TimeLoop{{{40, 0.05}, {1, 30}}, 5}.time(2000) < 0.28);
}

TEST_CASE("a kernel that gains little follows the others in the end") {
    CHECK(TimeLoop{{{1, 0.05}, {0.5, 0.05, 1}}, 5}.time(2000) < 0.09);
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
