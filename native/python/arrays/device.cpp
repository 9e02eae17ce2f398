#include "python/arrays/device.hpp"

#include <bit>
#include <unordered_map>

#include "array/items.hpp"
#include "array/streaming.hpp"
#include "python/arrays/device_copies.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/workers.hpp"
#include "python/session/session.hpp"

namespace starloom::arrays::device {
namespace {

using array::DeviceCode;

// Importing a GPU's library and starting its driver take a second or two.
constexpr double kWorkBeforeLookingNs = 0.25e9;
constexpr Seconds kTimeBeforeLooking(1.0);
constexpr int kMostPartsFetched = 16;  // beyond that, the program is reading element by element
constexpr double kDrainNs = 50e3;      // a download leaves the device idle for about so long
constexpr double kShortestWaitNs = 1e6;
constexpr size_t kLargestPiece = 256 << 20;
constexpr double kStreamingShare = 0.8;  // of the CPUs' time, since the program waits for it
constexpr size_t kMostRemembered = 1024;

struct Held {
    std::unique_ptr<array::Launch> launch;
    DeviceCode code;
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
}& state = *new State;

class CpuSample final : public CpuTime {
  public:
    explicit CpuSample(const Held& held)
        : costs_(*held.costs),
          subject_(held.subject),
          guess_ns_(held.guess_ns),
          has_profile_(held.on_cpus.has_profile) {}
    ~CpuSample() override {
        costs_.on_cpus.add(double(nanoseconds) / subject_.cores);
        if (!has_profile_) costs_.of_tiles.add(double(nanoseconds) / subject_.tiles);
        if (guess_ns_ >= array::limits.shared_ns) state.cpu_over_guess.add(nanoseconds / guess_ns_);
    }

  private:
    Costs& costs_;
    const Subject subject_;
    const double guess_ns_;
    const bool has_profile_;
};

void set_capacity() {
    copies.capacity = std::min(state.capacity, state.allowance);
    array::Plan::repeats_inexact = !copies.capacity;
}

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

bool is_usable() { return copies.capacity && queue.fault.empty(); }

// Finds its costs, and whether to compile it now. What a program does only once is not worth that.
bool look_up(Held& held, std::string structure) {
    if (!(held.program = state.programs.find(std::move(structure)))) return false;
    held.costs = &held.program->costs_of(held.subject, queue.driver);
    return !held.program->compiled &&
           (held.program->sightings++ || is_preferred() || held.costs->has_run_before);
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

// A view with gaps spans more than it moves.
int64_t bytes_moved(const Held& held, const Copies::Needs& needs) {
    return std::min<double>(needs.touched_bytes,
                            32.0 * held.subject.count * held.code.touches.size());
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

void forecast_held() {
    std::vector<double> gains;
    for (Held& held : state.held) gains.push_back(forecast(held));
    for (size_t i = gains.size(); i-- > 1;)
        state.held[i - 1].ahead_ns = std::max(gains[i] + state.held[i].ahead_ns, 0.0);
}

Costs& costs_of_piece(Held& held, int64_t rows) {
    const int64_t count = held.subject.count / held.streaming->rows() * rows;
    return held.program->costs_of({held.subject.id, held.subject.line, count}, queue.driver);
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

void follow_trace(const Held& held) {
    if (!held.on_cpus.traced_in.is(state.traced_in))
        queue.driver.attr("trace_in")(or_none(state.traced_in = held.on_cpus.traced_in));
}

bool enqueue(Held& held, std::span<const Address> addresses, Costs& costs, int64_t bytes) {
    nb::object label = nb::none();
    if (!held.lines.empty()) {
        nb::list lines;
        for (Line* line : held.lines)
            lines.append(nb::make_tuple(or_none(line->code), line->instruction));
        label = nb::make_tuple(lines, held.subject.count, bytes);
    }
    held.program->has_failed =
        !queue.launch(held.kernel, held.code, addresses, held.launch->number, costs, bytes, label);
    return !held.program->has_failed;
}

bool needs_transfers(const Copies::Needs& needs) {
    return needs.upload_ns || copies.must_evict_for(needs);
}

bool launch_whole(Held& held, const Copies::Needs& needs) {
    follow_trace(held);
    if (!copies.bring_to_device(held.code.touches, held.launch->number, held.blank)) return false;
    std::vector<Address> addresses;
    for (const auto& pointer : held.code.pointers)
        addresses.push_back({&pointer.memory->copy->block, pointer.offset});
    if (!enqueue(held, addresses, *held.costs, bytes_moved(held, needs))) return false;
    copies.note_device_writes(held.code.touches);
    return true;
}

enum class Progress { Unfinished, Finished, Refused, Lost };

Progress run_piece(Held& held) {
    array::Streaming& streaming = *held.streaming;
    const Progress failure = streaming.has_begun() ? Progress::Lost : Progress::Refused;
    const array::Streaming::Piece piece = streaming.next();
    Block& block = held.piece_block;
    follow_trace(held);
    if (!block.buffer) block = copies.take_block(piece.bytes, held.launch->number);
    if (!block.buffer) return failure;
    for (const auto& [memory, range, at] : piece.uploads) {
        if (!queue.upload({&block, at}, *memory, range)) return failure;
    }
    std::vector<Address> addresses;
    for (int64_t offset : piece.offsets) addresses.push_back({&block, offset});
    Costs& costs = costs_of_piece(held, piece.rows);
    streaming.advance();
    if (!enqueue(held, addresses, costs, piece.bytes)) return failure;
    for (const auto& [memory, range, at] : piece.downloads) {
        if (!queue.download({&block, at}, *memory, range)) return Progress::Lost;
    }
    return streaming.has_ended() ? Progress::Finished : Progress::Unfinished;
}

// False if it must be called again once no tile is running. A transfer needs that, and between two
// pieces a signal's handler gets its turn.
bool start(Held& held) {
    if (!held.is_placed) place(held);
    const Copies::Touches touches = held.code.touches;
    auto retire = [&] { return log.retire(std::move(held.launch)), true; };
    auto lose_results = [&] {
        return queue.give_up(), copies.note_device_writes(touches), retire();
    };
    if (held.kernel && !held.streaming && queue.fault.empty()) {
        const Copies::Needs needs = copies.needs_of(touches);
        if (needs_transfers(needs) && has_running_tiles()) return false;
        if (launch_whole(held, needs)) return retire();
        held.kernel = {};
    }
    for (const auto& touch : touches) {
        const array::Memory& memory = *touch.memory;
        if (!touch.needs_values || !memory.is_behind ||
            memory.copy->newer_on_device.within(touch.range).empty())
            continue;
        if (has_running_tiles()) return false;
        if (!copies.bring_to_host(*touch.memory, touch.range)) return lose_results();
    }
    if (held.streaming) {
        if (has_running_tiles()) return false;
        const Progress progress = run_piece(held);
        if (progress == Progress::Unfinished) return false;
        copies.give_back(std::move(held.piece_block));
        if (progress == Progress::Lost) return lose_results();
        if (progress == Progress::Finished) return copies.note_host_writes(touches), retire();
    }
    copies.note_host_writes(touches);
    held.on_cpus.start(std::move(held.launch),
                       held.costs ? std::make_shared<CpuSample>(held) : nullptr);
    return true;
}

// Runs the section when no launch is held, and if it asks for that, when no tile is running.
void when_started(const std::function<bool()>& downloads, const std::function<void()>& section) {
    for (bool is_done = false;;) {
        exclusively([&] {
            for (; !state.held.empty(); state.held.pop_front()) {
                if (!start(state.held.front())) return;
            }
            array::Memory::has_held_launches = false;
            if (downloads && downloads() && has_running_tiles()) return;
            if (section) section();
            is_done = true;
        });
        if (is_done) return release_unused();
        wait_for_tiles();
    }
}

void fetch_range(array::Memory& memory, array::Range range, bool drops) {
    bool is_kept = true;
    when_started([&] { return memory.is_behind; },
                 [&] {
                     is_kept = copies.bring_to_host(memory, range);
                     if (is_kept && drops) copies.drop(memory);
                 });
    if (!is_kept) raise(array_hook("lost_on_device")(queue.fault.c_str()));
}

// It starts the recorded work that writes the array.
bool is_worth_fetching_in_parts(Array& array) {
    array::Buffer& buffer = array.storage->buffer;
    if (!is_preferred() || array.storage->lent_to) return false;
    const array::Demand demand{&buffer, false};
    while (buffer.writes) flush({{&demand, 1}});
    return buffer.memory && buffer.memory->is_behind &&
           buffer.memory->copy->parts_fetched++ < kMostPartsFetched;
}

bool is_readable(array::Buffer& buffer) {
    report_warnings();
    if (buffer.memory->is_being_written()) wait_through(buffer.memory->written_in);
    return !buffer.writes && !buffer.is_lost && !has_unchecked_results;
}

void fetch_everything(bool drops) {
    if (!is_open || is_inside_task()) return;
    when_started([] { return copies.has_newer(); },
                 [&] {
                     queue.finish();
                     copies.fetch_all();
                     if (drops) copies.drop_all_current(), set_capacity();
                 });
}

// Stacks of matrices of one type, as `out = a @ b`. The words are what the driver's products take.
DeviceCode code_of_product(Array& a, Array& b, Array& out) {
    constexpr int64_t kSide = 64;  // of the part of the result that a group computes
    DeviceCode code;
    code.words = {0, out.shape[0], out.shape[1], out.shape[2], a.shape[2]};
    code.groups = out.shape[0] * array::divide_up(out.shape[1], kSide) *
                  array::divide_up(out.shape[2], kSide);
    for (Array* each : {&a, &b, &out}) {
        array::Memory* memory = each->storage->buffer.memory;
        const Layout layout = each->layout();
        code.pointers.push_back({memory, each->offset});
        code.touches.push_back({memory, {layout.start, layout.end()}, each != &out, each == &out});
        for (int d = 0; d < 3; ++d) code.words.push_back(each->strides()[d] / each->item_size);
    }
    return code;
}

// False if it is better left to the CPUs, which would take about so long. `out` must be new.
bool multiply(nb::handle left, nb::handle right, nb::handle result, double on_cpus_s) {
    for (nb::handle each : {left, right, result}) {
        if (!as_lazy(each) || lazy(each).ndim != 3) return false;
    }
    Array &a = lazy(left), &b = lazy(right), &out = lazy(result);
    if (!is_open || !is_usable() || is_inside_task()) return false;
    Line& line = current_line();
    const array::Demand demands[] = {{&a.storage->buffer, false}, {&b.storage->buffer, false}};
    while (demands[0].buffer->writes || demands[1].buffer->writes) flush({demands});
    for (const auto& [buffer, for_writing] : demands) {
        if (!buffer->memory || buffer->is_lost || buffer->split) return false;
        buffer->note_read();
    }
    if (!out.storage->buffer.memory) make_room_for_allocation(), allocate(out);

    uint64_t id = a.item_size;  // the proportions matter as much as the size does
    for (int64_t length : {out.shape[1], out.shape[2], a.shape[2]})
        id = (id + std::bit_width(uint64_t(length))) * 0x9e3779b97f4a7c15;
    Held held{std::make_unique<array::Launch>(),
              code_of_product(a, b, out),
              {},
              {id, &line, out.count * a.shape[2]},
              0,
              {out.storage->buffer.memory}};
    when_started({}, [&] {
        if (!is_usable()) return;
        if (look_up(held, {a.dtype()->type}))
            held.program->compiled = queue.driver.attr("compile_product")(a.item_size);
        if (!held.costs) return;
        held.costs->on_cpus = {on_cpus_s * 1e9, 1};
        const Copies::Needs needs = copies.needs_of(held.code.touches);
        await_compiler(held, needs);
        if (!is_preferred()) forecast(held);
        choose_side(held, needs);
    });
    if (!held.kernel) return false;

    bool has_started = false;
    when_started([&] { return needs_transfers(copies.needs_of(held.code.touches)); },
                 [&] {
                     if (!is_usable() || !held.kernel.is(held.program->kernel())) return;
                     held.on_cpus.traced_in = state.traced_in;
                     if (log.times_lines || state.traced_in) held.lines = {&line};
                     log.number(*held.launch);
                     has_started = launch_whole(held, copies.needs_of(held.code.touches));
                 });
    return has_started;
}

void look_now() {
    work_to_go_ns = 0;
    state.looks_from = Clock::time_point();
}

void start_counting() {
    work_to_go_ns = kWorkBeforeLookingNs;
    state.looks_from.reset();
    state.has_asked = false;
    if (const char* choice = std::getenv("STARLOOM_ARRAY_DEVICE"); choice && *choice) look_now();
}

// After a fault it stays open, since reading an array that was lost must still raise.
void close() {
    auto reset = [] {
        state.capacity = 0;
        set_capacity();
        start_counting();
    };
    if (!is_open) return reset();
    when_started([] { return copies.has_newer(); },
                 [&] {
                     reset();
                     queue.finish();
                     copies.fetch_all();
                     copies.drop_all_current();
                     if (queue.driver) queue.driver.attr("close")();
                     if (!queue.fault.empty()) return;
                     state.programs.forget();
                     std::exchange(queue, {});
                     drop(state.traced_in);
                     is_open = has_held();  // another thread's, which will run on the CPUs
                 });
}

}  // namespace

void follow_runtime() {
    if (!state.looks_from) {
        state.looks_from =
            Clock::now() + std::chrono::duration_cast<Clock::duration>(kTimeBeforeLooking);
    }
    Session* active = Activation::active();
    const nb::handle session = active ? active->object() : nb::handle();
    if ((state.has_asked ? session.is(state.asked_for) : Clock::now() < *state.looks_from) ||
        is_inside_task() || Activation::is_visiting() || log.messenger)
        return;
    state.allowance = nb::cast<size_t>(array_hook("device_allowance")(or_none(session)));
    state.asked_for = nb::borrow(session);
    state.has_asked = true;
    work_to_go_ns = 0;
    set_capacity();
}

bool is_preferred() {
    return copies.capacity && (state.is_forced || queue.placement.is_on_device());
}

void hold(std::unique_ptr<array::Launch> launch, const array::Fusion& fusion,
          const array::Plan& plan, OnCpus on_cpus) {
    const std::span operations = log.operations();
    const bool is_labelled = log.times_lines || on_cpus.traced_in;
    const Subject subject{fusion.id, static_cast<Line*>(operations[fusion.operations.back()].site),
                          fusion.count, on_cpus.tiles, on_cpus.cores};
    Held& held = state.held.emplace_back(std::move(launch), DeviceCode(fusion, operations, plan),
                                         std::move(on_cpus), subject, fusion.nanoseconds);
    array::Memory::has_held_launches = true;
    for (const auto& touch : held.code.touches) {
        if (touch.memory->provided_for == held.launch->number) held.blank.push_back(touch.memory);
    }
    // Other code may be using the bytes between its elements, and would need the result at once.
    auto is_exposed = [](const array::Operand& operand) {
        return operand.buffer && Storage::of(*operand.buffer).is_exposed();
    };
    for (uint32_t index : fusion.operations) {
        const array::Operation& operation = operations[index];
        if (is_exposed(operation.out) || std::ranges::any_of(operation.inputs(), is_exposed))
            held.code.suits_device = false;
        if (state.is_forced) operation.site->ran_alone = false;  // or it would skip the log
        if (is_labelled) held.lines.push_back(static_cast<Line*>(operation.site));
    }
}

bool has_held() { return !state.held.empty(); }

void start_held() {
    if (has_held()) when_started({}, {});
}

void finish_through(uint64_t launch) {
    start_held();
    if (!queue.is_done_through(launch)) when_started({}, [] { queue.finish(); });
}

bool fetch(std::span<const array::Demand> demands) {
    for (const auto& [buffer, for_writing] : demands) {
        array::Memory* memory = buffer->memory;
        if (memory && (for_writing ? memory->copy != nullptr : memory->is_behind))
            return fetch_range(*memory, {0, int64_t(memory->bytes)}, for_writing), true;
    }
    return false;
}

bool has(const Array& array) {
    const array::Buffer& buffer = array.storage->buffer;
    return is_preferred() && buffer.is_in_use() && !array.storage->lent_to &&
           int64_t(buffer.bytes) >= array::limits.tile / 2 * array.item_size;
}

bool fetch_element(Array& array, int64_t offset) {
    if (!is_worth_fetching_in_parts(array)) return false;
    fetch_range(*array.storage->buffer.memory, {offset, offset + array.item_size}, false);
    return is_readable(array.storage->buffer);
}

bool fetch_view(Array& array) {
    static bool is_gathering = false;
    array::Buffer& buffer = array.storage->buffer;
    if (is_gathering || !array.count || size_t(array.count * array.item_size) > buffer.bytes / 8 ||
        !is_worth_fetching_in_parts(array))
        return false;
    const Layout span = array.layout();
    if (span.extent() <= 4 * array.count * array.item_size || array.ndim > array::kMaxAxes) {
        fetch_range(*buffer.memory, {span.start, span.end()}, false);
        return is_readable(buffer);
    }
    // A column spans its whole array, so a kernel packs it first.
    nb::object packed;
    const nb::object error = exception_from([&] {
        is_gathering = true;
        if ((packed = copy_of(array, array.type, 'C'))) settle(lazy(packed), false, "reading it");
    });
    is_gathering = false;
    if (error) raise(error);
    if (!packed) return false;
    when_started([] { return true; },
                 [&] {
                     array::copy_box(array.data(), array.strides(), lazy(packed).data(),
                                     lazy(packed).strides(), array.shape, array.ndim,
                                     array.item_size);
                 });
    return is_readable(buffer);
}

void bind(nb::module_& module) {
    bind_queue(module);
    start_counting();
    array::Memory::drop_copy = [](array::Memory& memory) {
        if (memory.copy->is_busy) return memory.copy->is_orphan = true, false;
        return copies.drop(memory), true;
    };
    auto def = [&](const char* name, auto function) { module.def(name, function, locked); };
    def("open_device", [](nb::object driver, size_t capacity, size_t largest_buffer,
                          double link_bytes_per_s, bool is_forced) {
        if (queue.driver) return false;
        if (link_bytes_per_s) queue.link.add(1e9 / link_bytes_per_s);
        queue.driver = std::move(driver);
        state.capacity = capacity;
        state.largest_buffer = largest_buffer;
        state.is_forced = is_forced;
        is_open = true;
        set_capacity();
        return true;
    });
    def("look_for_device", look_now);
    def("has_device", [] { return is_open && is_usable(); });
    def("multiply_on_device", multiply);
    def("device_lessons", [] {
        return nb::make_tuple(state.programs.take_samples(), queue.placement.gained() * 1e-9,
                              queue.link.samples > 1 ? 1e9 / queue.link.value : 0);
    });
    def("device_busy_s", [] { return queue.counts.busy_ns * 1e-9; });
    def("is_on_device", [](nb::handle array) { return as_lazy(array) && has(lazy(array)); });
    def("close_device", close);
    def("fetch_from_device", fetch_everything);
    def("device_counts", [] {
        const auto [launches, uploaded, downloaded, busy_ns] = queue.counts;
        return nb::make_tuple(launches, uploaded, downloaded);
    });
    def("set_most_narrow",
        [](int64_t most) { return std::exchange(DeviceCode::most_narrow, most); });
}

}  // namespace starloom::arrays::device
