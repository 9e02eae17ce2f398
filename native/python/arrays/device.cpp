#include "python/arrays/device.hpp"

#include <cmath>
#include <unordered_map>

#include "array/items.hpp"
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
constexpr size_t kMostPrograms = 4096;  // further kinds of kernel stay on the CPUs
constexpr int kMostPartsFetched = 16;   // beyond that, the program is reading element by element

// All kernels of one structure.
struct Program {
    nb::object compiled;  // a list, which gets the kernel or None when the compiler is done
    bool has_failed = false;
    int sightings = 0;
    std::unordered_map<int, Costs> costs;  // by size, in four steps for each doubling

    void forget() {
        drop(compiled);
        has_failed = false, sightings = 0;
        for (auto& [size, each] : costs) each = {};
    }
};

struct Held {
    std::unique_ptr<array::Launch> launch;
    DeviceCode code;
    OnCpus on_cpus;
    double guess_ns;  // for one core
    int64_t count;
    std::vector<array::Memory*> blank{};
    std::vector<Line*> lines{};  // if it is traced, or lines are being timed
    bool is_placed = false;
    Program* program = nullptr;
    Costs* costs = nullptr;
    nb::object kernel{};  // if it goes to the device
};

// The GIL guards all of it, and it is never destroyed.
struct State {
    std::deque<Held> held;
    std::unordered_map<std::string, Program> programs;
    Learned cpu_over_guess;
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
        : costs_(*held.costs), cores_(held.on_cpus.cores), guess_ns_(held.guess_ns) {}
    ~CpuSample() override {
        costs_.on_cpus.add(double(nanoseconds) / cores_);
        if (guess_ns_ >= array::limits.shared_ns) state.cpu_over_guess.add(nanoseconds / guess_ns_);
    }

  private:
    Costs& costs_;
    const int cores_;
    const double guess_ns_;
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

// Null unless it is ready. What a program does only once is not worth compiling.
nb::object kernel_for(Held& held) {
    if (!held.code.suits_device) return {};
    std::string structure = held.code.structure();
    if (state.programs.size() >= kMostPrograms && !state.programs.contains(structure)) return {};
    Program& program = *(held.program = &state.programs[std::move(structure)]);
    held.costs = &program.costs[std::lround(4 * std::log2(held.count))];
    if (!program.compiled && (program.sightings++ || is_preferred()))
        program.compiled = queue.driver.attr("compile")(description_of(held.code));
    if (!program.compiled || program.has_failed || !nb::len(program.compiled)) return {};
    nb::object kernel = program.compiled[0];
    return kernel.is_none() ? nb::object() : kernel;
}

void place(Held& held) {
    held.is_placed = true;
    copies.forget_blank(held.blank);
    if (!copies.capacity || !queue.fault.empty()) return;
    const Copies::Needs needs = copies.needs_of(held.code.touches);
    if (needs.all_bytes <= copies.capacity && needs.largest_bytes <= state.largest_buffer)
        held.kernel = kernel_for(held);
    if (state.is_forced) return;

    const Learned& ratio = state.cpu_over_guess;
    array::Placement::Offer offer{
        .on_cpus = held.costs && held.costs->on_cpus.samples
                       ? held.costs->on_cpus.value
                       : held.guess_ns * (ratio.samples ? ratio.value : 1) / held.on_cpus.cores,
        .on_device = {},
        .to_device = needs.upload_ns,
        .to_cpus = needs.download_ns + needs.later_ns,
        .round_trip = queue.transfer_ns(needs.touched_bytes)};
    if (held.kernel) {
        const Learned& measured = held.costs->on_device;
        offer.on_device =
            std::max(measured.samples ? measured.value : queue.guess_ns(needs.touched_bytes),
                     Queue::kLaunchNs);
    }
    const bool was_preferred = is_preferred();
    if (!queue.placement.chooses_device(offer)) held.kernel = {};
    if (was_preferred && !is_preferred()) copies.free_idle_blocks();
}

bool launch_on_device(Held& held, int64_t bytes) {
    if (!held.on_cpus.traced_in.is(state.traced_in))
        queue.driver.attr("trace_in")(or_none(state.traced_in = held.on_cpus.traced_in));
    if (!copies.bring_to_device(held.code.touches, held.launch->number, held.blank)) return false;
    std::vector<const Block*> blocks;
    for (const auto& pointer : held.code.pointers) blocks.push_back(&pointer.memory->copy->block);
    nb::object label = nb::none();
    if (!held.lines.empty()) {
        nb::list lines;
        for (Line* line : held.lines)
            lines.append(nb::make_tuple(or_none(line->code), line->instruction));
        label = nb::make_tuple(lines, held.count, bytes);
    }
    held.program->has_failed = !queue.launch(held.kernel, held.code, blocks, held.launch->number,
                                             *held.costs, bytes, label);
    return !held.program->has_failed;
}

// False if it needs a transfer, which must wait for the tiles that are running.
bool start(Held& held) {
    if (!held.is_placed) place(held);
    const Copies::Touches touches = held.code.touches;
    if (held.kernel && queue.fault.empty()) {
        const Copies::Needs needs = copies.needs_of(touches);
        if ((needs.upload_ns || copies.must_evict_for(needs)) && has_running_tiles()) return false;
        // A view with gaps spans more than it moves.
        const int64_t bytes =
            std::min<int64_t>(needs.touched_bytes, 32 * held.count * touches.size());
        if (launch_on_device(held, bytes)) {
            copies.note_device_writes(touches);
            return log.retire(std::move(held.launch)), true;
        }
        held.kernel = {};
    }
    for (const auto& touch : touches) {
        const array::Memory& memory = *touch.memory;
        if (!touch.needs_values || !memory.is_behind ||
            memory.copy->newer_on_device.within(touch.range).empty())
            continue;
        if (has_running_tiles()) return false;
        if (copies.bring_to_host(*touch.memory, touch.range)) continue;
        copies.note_device_writes(touches);  // so its results are lost too
        return log.retire(std::move(held.launch)), true;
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

void start_counting() {
    const char* choice = std::getenv("STARLOOM_ARRAY_DEVICE");
    const bool is_chosen = choice && *choice;
    work_to_go_ns = is_chosen ? 0 : kWorkBeforeLookingNs;
    state.looks_from = is_chosen ? std::optional(Clock::time_point()) : std::nullopt;
    state.has_asked = false;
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
                     if (!queue.fault.empty()) return;
                     // A tile that has not been retired may still point at its costs.
                     for (auto& [structure, program] : state.programs) program.forget();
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
    Held& held = state.held.emplace_back(std::move(launch), DeviceCode(fusion, operations, plan),
                                         std::move(on_cpus), fusion.nanoseconds, fusion.count);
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
    def("open_device",
        [](nb::object driver, size_t capacity, size_t largest_buffer, bool is_forced) {
            if (queue.driver) return;
            queue.driver = std::move(driver);
            state.capacity = capacity;
            state.largest_buffer = largest_buffer;
            state.is_forced = is_forced;
            is_open = true;
            set_capacity();
        });
    def("is_on_device", [](nb::handle array) { return as_lazy(array) && has(lazy(array)); });
    def("close_device", close);
    def("fetch_from_device", fetch_everything);
    def("device_counts", [] {
        const auto [launches, uploaded, downloaded] = queue.counts;
        return nb::make_tuple(launches, uploaded, downloaded);
    });
    def("set_most_narrow",
        [](int64_t most) { return std::exchange(DeviceCode::most_narrow, most); });
}

}  // namespace starloom::arrays::device
