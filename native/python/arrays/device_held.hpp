// A launch while it is held, and what the device's parts share. device.hpp is for everyone else.
#pragma once

#include <unordered_map>

#include "array/streaming.hpp"
#include "exec/work.hpp"
#include "python/arrays/device.hpp"
#include "python/arrays/device_copies.hpp"

namespace starloom::arrays::device {

struct Held {
    std::unique_ptr<array::Launch> launch;
    array::DeviceCode code;
    OnCpus on_cpus;
    Subject subject;
    double guess_ns;  // for one core
    std::vector<array::Memory*> blank{};
    std::vector<Line*> lines{};  // if it is traced, or lines are being timed
    bool is_known = false, is_forecast = false, is_placed = false;
    Program* program = nullptr;
    Costs* costs = nullptr;
    double shared_ns = 0, ahead_ns = 0;           // as in an offer
    nb::object kernel{};                          // if it goes to the device
    std::optional<array::Streaming> streaming{};  // if it goes there in pieces
    Block piece_block{};
};

// The GIL guards all of it, and it is never destroyed.
struct State {
    std::deque<Held> held;
    Programs programs;
    Learned cpu_over_guess;
    // The memory of recent kernels that the device would speed up, and whether they wrote it.
    std::unordered_map<const array::Memory*, bool> wanted_on_device;
    size_t capacity = 0;  // of the device
    size_t largest_buffer = 0;
    size_t allowance = 0;  // of the open runtime
    bool is_forced = false;
    bool has_asked = false;
    nb::object asked_for, traced_in;  // sessions
    std::optional<Clock::time_point> looks_from;
};
inline State& state = *new State;

inline bool is_usable() { return copies.capacity && queue.fault.empty(); }

// In device_placing.cpp. `place` takes all the steps that follow it.
void place(Held& held);
bool look_up(Held& held, std::string structure);
void await_compiler(Held& held, const Copies::Needs& needs);
double forecast(Held& held);
void choose_side(Held& held, const Copies::Needs& needs);
int64_t bytes_moved(const Held& held, const Copies::Needs& needs);
Costs& costs_of_piece(Held& held, int64_t rows);

// In device_launching.cpp.
bool needs_transfers(const Copies::Needs& needs);
bool launch_whole(Held& held, const Copies::Needs& needs);
// Runs the section when no launch is held, and if it asks for that, when no tile is running.
void when_started(const std::function<bool()>& downloads, const std::function<void()>& section);

// In device_products.cpp. False if it is better left to the CPUs, which would take about so long.
// `result` must be new.
bool multiply(nb::handle left, nb::handle right, nb::handle result, double on_cpus_s);

}  // namespace starloom::arrays::device
