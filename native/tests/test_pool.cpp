#include <doctest/doctest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "pool/host_pool.hpp"
#include "pool/pages.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

using namespace starloom;
using namespace std::chrono_literals;

namespace {

constexpr size_t kMedium = 1 << 20, kLarge = 40 << 20;
using Request = HostPool::Request;

char* allocate(HostPool& pool, size_t size, Request request = Request::Now) {
    return static_cast<char*>(pool.allocate(size, request));
}

// Leaves idle blocks whose first bytes are 7.
void make_idle(HostPool& pool, size_t size, int count = 1) {
    std::vector<char*> blocks;
    for (int i = 0; i < count; ++i) *blocks.emplace_back(allocate(pool, size)) = 7;
    for (char* block : blocks) pool.release(block, size);
}

}  // namespace

TEST_CASE("the pool reuses a block for a request of about its size, but not for zeros") {
    HostPool pool(1h);
    pool.add_user(1);
    for (auto [size, request, reused] : {std::tuple{kLarge, Request::Now, true},
                                         {kLarge - 1000, Request::Now, true},
                                         {kLarge + 1, Request::Now, false},
                                         {kLarge * 9 / 10, Request::Now, false},
                                         {kLarge, Request::Zeroed, false},
                                         {kLarge, Request::Reserve, false}}) {
        make_idle(pool, kLarge);
        char* block = allocate(pool, size, request);
        CHECK(*block == (reused ? 7 : 0));
        pool.release(block, 0);  // with the wrong size, so that it is not kept
        CHECK(pool.usage().in_use_bytes == 0);
    }
}

TEST_CASE("the pool keeps what its most generous user allows") {
    HostPool pool(1h);
    make_idle(pool, kMedium);
    CHECK(pool.usage().idle_bytes == 0);
    const uint64_t runtime = pool.add_user(1);
    make_idle(pool, kMedium, 6);
    CHECK(pool.usage().idle_bytes == 4 * kMedium);
    const uint64_t graph = pool.add_user(1, true);
    make_idle(pool, kLarge, 6);
    CHECK(pool.usage().idle_bytes == 4 * kLarge);
    pool.remove_user(graph);
    CHECK(pool.usage().idle_bytes == kLarge);
    pool.remove_user(runtime);
    CHECK(pool.usage().idle_bytes == 0);
}

TEST_CASE("idle blocks give way to fresh ones, so that the peak does not rise") {
    HostPool pool(1h);
    pool.add_user(2);
    make_idle(pool, kMedium, 5);
    char* block = allocate(pool, 3 * kMedium);
    CHECK(pool.usage().in_use_bytes == 3 * kMedium);
    CHECK(pool.usage().idle_bytes == 2 * kMedium);
    pool.release(block, 3 * kMedium);
}

TEST_CASE("idle blocks expire, also after the timer has once ended") {
    HostPool pool(5ms);
    pool.add_user(1);
    for (int turn = 0; turn < 3; ++turn) {
        make_idle(pool, kMedium, 2);
        for (int i = 0; i < 10'000 && pool.usage().idle_bytes; ++i)
            std::this_thread::sleep_for(1ms);
        REQUIRE(pool.usage().idle_bytes == 0);
        std::this_thread::sleep_for(turn * 10ms);
    }
}

#ifdef __linux__
TEST_CASE("a reserved block has no pages until its first write, which takes an idle block's") {
    HostPool pool(1h);
    pool.add_user(1);
    const size_t size = 3 * kLarge;  // more than one worker may keep, but for the expected write
    char* block = allocate(pool, size, Request::Reserve);
    auto write = pool.expect_write(block, size);
    REQUIRE(write);
    CHECK(!pool.expect_write(block, size));
    make_idle(pool, size);
    CHECK(pool.usage().idle_bytes == size);
    CHECK(pages::are_absent(block, size));

    SUBCASE("it starts") {
        write->start();
        CHECK(*block == 7);
    }
    SUBCASE("it never starts") { write.reset(); }
    SUBCASE("the block has been written another way") {
        block[size - 1] = 9;
        write->start();
        CHECK(block[size - 1] == 9);
    }
    SUBCASE("other code has split the idle block's mapping") {
        char* idle = allocate(pool, size);
        REQUIRE(madvise(idle, kMedium, MADV_DONTFORK) == 0);
        pool.release(idle, size);
        write->start();
        block[0] = block[size - 1] = 1;
    }
    CHECK(pool.usage().idle_bytes == 0);
    pool.release(block, size);
}
#endif

TEST_CASE("threads that allocate, resize and free never share a block") {
    HostPool pool(1ms);
    std::vector<std::jthread> threads;
    for (int seed = 1; seed <= 4; ++seed) {
        threads.emplace_back([&, seed] {
            std::mt19937 random(seed);
            const size_t sizes[] = {100, 128 << 10, 130 << 10, 200 << 10, kLarge};
            for (int turn = 0; turn < 100; ++turn) {
                const uint64_t user = pool.add_user(random() % 3);
                for (int step = 0; step < 5; ++step) {
                    size_t size = sizes[random() % 5];
                    char* block = allocate(pool, size, Request(random() % 3));
                    if (auto write = pool.expect_write(block, size)) write->start();
                    std::memset(block, seed, 100);
                    if (random() % 4 == 0) {
                        block = static_cast<char*>(pool.resize(block, size = sizes[random() % 4]));
                    }
                    std::this_thread::yield();
                    CHECK(std::count(block, block + 100, seed) == 100);
                    pool.release(block, size);
                }
                pool.remove_user(user);
            }
        });
    }
    threads.clear();
    CHECK(pool.usage().in_use_bytes + pool.usage().idle_bytes == 0);
}

TEST_CASE("a sparse block counts only what it holds, and the rest of that goes to the disk") {
    constexpr size_t kMiB = 1 << 20;
    static HostPool& pool = *new HostPool(1h);  // the spill's thread outlives the test
    const uint64_t user = pool.add_user(1);
    pool.spill().configure({{"/var/tmp"}, false, 0});
    pool.set_budget(16 * kMiB, true);
    const Extent own[] = {{100 * kMiB, 104 * kMiB}}, copy[] = {{103 * kMiB + 5, 140 * kMiB}};
    SparseBlock& block = pool.allocate_sparse(4096 * kMiB, own, true);
    char* const data = block.data();
    CHECK(pool.usage().in_use_bytes == 4 * kMiB);
    data[own[0].end - 1] = 7;

    pool.provide(block, copy);
    CHECK(pool.usage().in_use_bytes == 4 * kMiB);
    CHECK(pool.spill().totals().used_bytes == 36 * kMiB);
    for (int turn = 0; turn < 2; ++turn) {
        for (size_t at = 104 * kMiB; at < copy[0].end; at += 4 * kMiB) {
            const Spill::Range range{data + at, 4 * kMiB, true, true};
            auto claim = pool.spill().claim({&range, 1});
            REQUIRE(claim);
            pool.spill().begin(*claim);
            CHECK(data[at]++ == turn);
            pool.spill().end(std::move(claim));
        }
    }
    CHECK(pool.spill().totals().resident_bytes <= 12 * kMiB);

    pool.give_back(block, {own[0].end, block.size()});
    CHECK(!pool.spill().is_in_use());
    CHECK(data[own[0].end - 1] == 7);
    CHECK(data[own[0].end] == 0);
    pool.release(data, block.size());
    const Extent nearly[] = {{100 * kMiB - 4096, 104 * kMiB - 8192}}, other[] = {{0, 2 * kMiB}};
    for (const auto& [ranges, is_reused] : {std::pair(nearly, true), std::pair(other, false)}) {
        SparseBlock& next = pool.allocate_sparse(4095 * kMiB, {ranges, 1}, false);
        CHECK((next.data()[own[0].end - 1] == 7) == is_reused);
        pool.release(next.data(), next.size());
    }
    pool.remove_user(user);
}

#ifdef __SANITIZE_ADDRESS__
TEST_CASE("AddressSanitizer sees an idle block as freed") {
    HostPool pool(1h);
    pool.add_user(1);
    for (size_t size : {kMedium, kLarge}) {
        char* block = allocate(pool, size);
        pool.release(block, size);
        CHECK(__asan_address_is_poisoned(block + size / 2));
    }
}
#endif

TEST_CASE("a reserved tile is aligned, so that a huge page fits inside it") {
    HostPool pool(1h);
    char* tile = allocate(pool, pages::kHugePage, Request::Reserve);
    CHECK(reinterpret_cast<uintptr_t>(tile) % pages::kHugePage == 0);
    tile[0] = 7;
    tile = static_cast<char*>(pool.resize(tile, 2 * pages::kHugePage));
    CHECK(tile[0] == 7);
    pool.release(tile, 2 * pages::kHugePage);
    CHECK(pool.usage().in_use_bytes == 0);
}
