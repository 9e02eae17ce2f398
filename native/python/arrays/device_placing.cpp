// Chooses the side on which each held launch runs.
#include "python/arrays/device_held.hpp"

namespace starloom::arrays::device {
namespace {

using array::DeviceCode;

constexpr double kDrainNs = 50e3;  // a download leaves the device idle for about so long
constexpr double kShortestWaitNs = 1e6;
constexpr size_t kLargestPiece = 256 << 20;
constexpr double kStreamingShare = 0.8;  // of the CPUs' time, since the program waits for it
constexpr size_t kMostRemembered = 1024;

nb::tuple description_of(const DeviceCode& code) {
    nb::list steps;
    for (const DeviceCode::Step& step : code.steps) {
        nb::list inputs;
        for (int input : step.inputs) {
            if (input >= 0) inputs.append(input);
        }
        const array::Loop* loop = step.loop;
        steps.append(nb::make_tuple(int(step.code), step.size, nb::tuple(inputs), step.pointer,
                                    step.word, step.extra, loop ? loop->name.c_str() : "",
                                    loop ? loop->types.c_str() : "", loop ? loop->wanted : 0,
                                    step.warns));
    }
    return nb::make_tuple(code.ndim, code.has_teams, code.is_wide, code.pointers.size(),
                          code.words.size(), nb::tuple(steps));
}

// For all that are held, so that the compilers have the later ones to go on with. Other threads
// may add to them meanwhile.
void look_up_held() {
    for (size_t i = 0; i < state.held.size(); ++i) {
        Held& held = state.held[i];
        if (std::exchange(held.is_known, true) || !held.code.suits_device) continue;
        if (look_up(held, held.code.structure()))
            held.program->compiled = queue.driver.attr("compile")(description_of(held.code));
    }
}

bool fits(const Copies::Needs& needs) {
    return needs.all_bytes <= copies.capacity && needs.largest_bytes <= state.largest_buffer;
}

array::Placement::Offer offer_of(const Held& held, const Copies::Needs& needs) {
    const double guess = held.guess_ns * state.cpu_over_guess.value_or(1) / held.subject.cores;
    array::Placement::Offer offer{
        .on_cpus = held.costs ? held.costs->on_cpus.value_or(guess) : guess,
        .on_device = {},
        .to_device = needs.upload_ns,
        .to_cpus = needs.download_ns + (needs.download_ns ? kDrainNs : 0) + needs.later_ns,
        .shared = held.shared_ns,
        .ahead = held.ahead_ns,
        .paid_before = held.costs ? held.costs->paid_before : 0};
    if (held.program && fits(needs) && held.program->kernel()) {
        offer.on_device =
            std::max(queue.launch_ns(*held.costs, bytes_moved(held, needs)), Queue::kLaunchNs);
    }
    return offer;
}

void forecast_held() {
    std::vector<double> gains;
    for (Held& held : state.held) gains.push_back(forecast(held));
    for (size_t i = gains.size(); i-- > 1;)
        state.held[i - 1].ahead_ns = std::max(gains[i] + state.held[i].ahead_ns, 0.0);
}

// Every byte crosses the bus, so it pays only for a kernel that computes much.
void try_streaming(Held& held, double on_cpus) {
    const nb::object kernel = held.program ? held.program->kernel() : nb::object();
    const size_t most = std::min({copies.capacity / 2, state.largest_buffer, kLargestPiece});
    if (!kernel || !(held.streaming = array::Streaming::of(held.code, most))) return;
    const array::Streaming::Piece piece = held.streaming->next();
    const double pieces = double(held.streaming->rows()) / piece.rows;
    const double computing =
        pieces * (queue.launch_ns(costs_of_piece(held, piece.rows), piece.bytes) + kDrainNs);
    double moving = 0;
    for (const auto* transfers : {&piece.uploads, &piece.downloads}) {
        for (const auto& each : *transfers) moving += pieces * queue.transfer_ns(each.range.size());
    }
    if (!state.is_forced && computing + moving > kStreamingShare * on_cpus)
        return held.streaming.reset();
    held.kernel = kernel;
    queue.placement.charge(computing - on_cpus);
}

}  // namespace

// Finds its costs, and whether to compile it now. What a program does only once is not worth that.
bool look_up(Held& held, std::string structure) {
    if (!(held.program = state.programs.find(std::move(structure)))) return false;
    held.costs = &held.program->costs_of(held.subject, queue.driver);
    return !held.program->compiled &&
           (held.program->sightings++ || is_preferred() || held.costs->has_run_before);
}

// A view with gaps spans more than it moves.
int64_t bytes_moved(const Held& held, const Copies::Needs& needs) {
    return std::min<double>(needs.touched_bytes,
                            32.0 * held.subject.count * held.code.touches.size());
}

// What it would gain if the work were on the device. One that is better left to the CPUs costs
// transfers only for the arrays that it shares with the others.
double forecast(Held& held) {
    held.is_forecast = true;
    auto& wanted = state.wanted_on_device;
    if (wanted.size() > kMostRemembered) wanted.clear();
    for (const array::Memory* memory : held.blank) wanted.erase(memory);
    array::Placement::Offer offer = offer_of(held, copies.needs_of(held.code.touches));
    if (offer.gain() > 0) {
        for (const auto& touch : held.code.touches) wanted[touch.memory] |= touch.writes;
        return offer.gain();
    }
    for (const auto& touch : held.code.touches) {
        const auto found = wanted.find(touch.memory);
        if (found == wanted.end() || !(found->second || touch.writes)) continue;
        offer.shared += (found->second + touch.writes) * queue.transfer_ns(touch.range.size());
        wanted.erase(found);
    }
    held.shared_ns = offer.shared;
    return offer.gain();
}

Costs& costs_of_piece(Held& held, int64_t rows) {
    const int64_t count = held.subject.count / held.streaming->rows() * rows;
    return held.program->costs_of({held.subject.id, held.subject.line, count}, queue.driver);
}

// It waits no longer than bringing the arrays back would take. A kernel that has run before is
// probably in the cache, and is worth the CPUs' time as well.
void await_compiler(Held& held, const Copies::Needs& needs) {
    if (!held.program || !held.program->is_compiling()) return;
    const array::Placement::Offer offer = offer_of(held, needs);
    const bool is_expected = held.costs->has_run_before && (is_preferred() || offer.paid_before);
    const double patience = offer.to_cpus + (is_expected ? offer.on_cpus : 0);
    if (patience >= kShortestWaitNs) held.program->compiled.attr("wait")(patience * 1e-9);
}

void choose_side(Held& held, const Copies::Needs& needs) {
    const array::Placement::Offer offer = offer_of(held, needs);
    array::Placement::Regret none;
    const bool was_preferred = is_preferred();
    if (state.is_forced
            ? offer.on_device.has_value()
            : queue.placement.chooses_device(offer, held.costs ? held.costs->regret : none))
        held.kernel = held.program->kernel();
    if (was_preferred && !is_preferred()) copies.free_idle_blocks();
    if (!fits(needs)) try_streaming(held, offer.on_cpus);
}

void place(Held& held) {
    held.is_placed = true;
    copies.forget_blank(held.blank);
    if (!is_usable()) return;
    if (!held.is_known) look_up_held();
    const Copies::Needs needs = copies.needs_of(held.code.touches);
    await_compiler(held, needs);
    if (!is_preferred() && !held.is_forecast) forecast_held();
    choose_side(held, needs);
}

}  // namespace starloom::arrays::device
