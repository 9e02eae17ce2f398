#include "machine.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <sstream>
#include <string>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

namespace {

double now_ms() {
    return std::chrono::duration<double, std::milli>(Clock::now().time_since_epoch()).count();
}

std::string name_of(const Gpu& gpu) {
    std::string name = "GPU";
    for (int i = 0; unsigned char byte : gpu.uuid()) {
        if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) name += '-';
        name += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
        ++i;
    }
    return name;
}

void add_visible_gpus(Machine& made) {
    std::vector<Gpu> all;
    std::string everything;
    for (int number = 0; number < std::stoi(getenv("PLAYED_GPUS")); ++number) {
        all.push_back({.number = number, .memory = size_t{1} << 30});
        everything += std::to_string(number) + ',';
    }
    const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen ? chosen : everything);
    for (std::string entry; std::getline(list, entry, ',');) {
        auto gpu = std::ranges::find_if(all, [&](const Gpu& candidate) {
            return entry == std::to_string(candidate.number) || entry == name_of(candidate);
        });
        if (gpu == all.end()) break;
        gpu->null.gpu = made.gpus.size();
        made.gpus.push_back(*gpu);
    }
}

void run(Point point) {
    for (Stream* stream = point.stream; stream && stream->done < point.count; ++stream->done) {
        Operation operation = std::move(stream->queue.front());
        stream->queue.pop_front();
        stream->clock_ms = std::max(stream->clock_ms, operation.enqueued_ms);
        for (Point earlier : operation.after) run(earlier);
        const double start_ms = now_ms();
        if (operation.work) operation.work();
        stream->clock_ms += now_ms() - start_ms;
    }
}

}  // namespace

// It has a zero byte, as one real identifier in sixteen does.
std::array<unsigned char, 16> Gpu::uuid() const {
    return {0x5e, 0xed, 0, 0xc0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, uint8_t(0xa0 + number)};
}

Machine& machine() {
    static Machine* const one = [] {  // never destroyed, since calls come until the process ends
        auto* made = new Machine;
        add_visible_gpus(*made);
        pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); },
                       [] {
                           machine().forked = machine().started;
                           machine().mutex.unlock();
                       });
        return made;
    }();
    return *one;
}

std::vector<int>& context_stack() {
    thread_local auto* stack = new std::vector<int>;
    return *stack;
}

const Blocks::value_type* find(const Blocks& blocks, const void* address) {
    const auto* byte = static_cast<const char*>(address);
    auto block = blocks.upper_bound(byte);
    if (block == blocks.begin()) return nullptr;
    --block;
    return byte < block->first + block->second.size ? &*block : nullptr;
}

Call::Call() : lock_(machine().mutex) {
    require(!machine().forked, cudaErrorInitializationError);
    require(!machine().gpus.empty(), cudaErrorNoDevice);
    machine().started = true;
}

Gpu& Call::gpu(int ordinal) {
    require(ordinal >= 0 && ordinal < std::ssize(machine().gpus), cudaErrorInvalidDevice);
    return machine().gpus[ordinal];
}

Gpu& Call::open(int ordinal) {
    Gpu& opened = gpu(ordinal);
    require(opened.has_context || !opened.refusal, opened.refusal);
    opened.has_context = true;
    return opened;
}

int Call::current() {
    if (context_stack().empty()) context_stack().push_back(open(0).null.gpu);
    const int ordinal = context_stack().back();
    require(!gpu(ordinal).fault, gpu(ordinal).fault);
    return ordinal;
}

Stream& Call::stream(cudaStream_t handle) {
    Gpu& here = gpu(current());
    if (!handle || handle == cudaStreamLegacy) return here.null;
    auto* named = reinterpret_cast<Stream*>(handle);
    require(machine().live_streams.contains(named), cudaErrorInvalidResourceHandle);
    return *named;
}

Point Call::enqueue(Stream& stream, std::function<void()> work, Point after) {
    Operation operation{{after}, std::move(work), now_ms()};
    Gpu& owner = gpu(stream.gpu);
    if (stream.blocking) operation.after.push_back(owner.null.end());
    if (&stream == &owner.null) {
        for (Stream* other : owner.streams) {
            if (other->blocking) operation.after.push_back(other->end());
        }
    }
    stream.queue.push_back(std::move(operation));
    return stream.end();
}

// Starloom's watchers wait for each step as soon as it exists, which would run all steps in the
// order of their making. So a wait dawdles, and lets later ones go first.
void Call::wait(Point point) {
    if (!point.stream) return;
    Machine& all = machine();
    auto is_done = [&] { return point.stream->done >= point.count; };
    all.waiters.push_back(&point);
    all.waiter_left.wait_for(lock_, 300us, is_done);
    all.waiter_left.wait_for(lock_, 10ms,
                             [&] { return is_done() || all.waiters.back() == &point; });
    run(point);
    std::erase(all.waiters, &point);
    all.waiter_left.notify_all();
    require(!gpu(point.stream->gpu).fault, gpu(point.stream->gpu).fault);
}

void Call::wait_for_gpu(int ordinal) {
    Gpu& owner = gpu(ordinal);
    for (Stream* stream : owner.streams) run(stream->end());
    run(owner.null.end());
    std::erase_if(owner.streams, [](Stream* s) { return !machine().live_streams.contains(s); });
    machine().waiter_left.notify_all();
}

// For the tests.
extern "C" {

bool played_has_context(int ordinal) { return machine().gpus.at(ordinal).has_context; }
size_t played_used_bytes(int ordinal) { return machine().gpus.at(ordinal).used; }
long played_pageable_copies() { return machine().pageable_copies; }
void played_refuse(int ordinal, int status) { machine().gpus.at(ordinal).refusal = status; }

void played_leave_free(int ordinal, size_t bytes) {
    Gpu& gpu = machine().gpus.at(ordinal);
    gpu.memory = gpu.used + bytes;
}

// Makes the function at `from` jump to `to`.
bool played_redirect(char* from, void* to) {
#ifdef __aarch64__
    const uint32_t jump[] = {0x58000050, 0xd61f0200};  // ldr x16, 8; br x16
#else
    const unsigned char jump[] = {0xff, 0x25, 0, 0, 0, 0};  // jmp *0(%rip)
#endif
    const size_t length = sizeof jump + sizeof to;
    const size_t offset = reinterpret_cast<uintptr_t>(from) % getpagesize();
    if (mprotect(from - offset, offset + length, PROT_READ | PROT_WRITE | PROT_EXEC)) return false;
    std::memcpy(from, jump, sizeof jump);
    std::memcpy(from + sizeof jump, &to, sizeof to);
    __builtin___clear_cache(from, from + length);
    return true;
}
}
