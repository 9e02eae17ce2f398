// Starts each held launch on its side, with the transfers that it needs.
#include "python/arrays/device_held.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays::device {
namespace {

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

}  // namespace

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

void hold(std::unique_ptr<array::Launch> launch, const array::Fusion& fusion,
          const array::Plan& plan, OnCpus on_cpus) {
    const std::span operations = log.operations();
    const bool is_labelled = log.times_lines || on_cpus.traced_in;
    const Subject subject{fusion.id, static_cast<Line*>(operations[fusion.operations.back()].site),
                          fusion.count, on_cpus.tiles, on_cpus.cores};
    Held& held =
        state.held.emplace_back(std::move(launch), array::DeviceCode(fusion, operations, plan),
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

}  // namespace starloom::arrays::device
