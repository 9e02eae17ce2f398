#include "array/log.hpp"

#include <utility>

namespace starloom::array {
namespace {

// About a second of work, which Ctrl-C or the end of the program may have to wait for.
constexpr double kMostWork = 8e9;
constexpr size_t kFewestInWindow = 32;
constexpr size_t kMostSpareSearched = 64;

bool reads_lost(const Operation& operation) {
    return std::ranges::any_of(operation.inputs(), [](const Operand& input) {
        return input.buffer && input.buffer->is_lost;
    });
}

}  // namespace

void Log::append(const Operation& operation) {
    operations_.push_back(operation);
    ++version_;
    work_ += operation.count();
    for (const Operand& input : operation.inputs()) {
        if (!input.buffer) continue;
        input.buffer->note_read();
        if (!input.buffer->uses++) update_account(*input.buffer);
    }
    Buffer& out = *operation.out.buffer;
    out.note_read();
    ++out.uses, ++out.writes;
    update_account(out);
}

void Log::update_account(Buffer& buffer) {
    using Account = Buffer::Account;
    const Account now = !buffer.uses                       ? Account::None
                        : buffer.handles && !buffer.memory ? Account::Owed
                        : !buffer.handles && buffer.memory ? Account::Held
                                                           : Account::None;
    const Account before = std::exchange(buffer.account, now);
    const size_t bytes = buffer.part.of(buffer.bytes);
    owed_bytes_ += ((now == Account::Owed) - (before == Account::Owed)) * bytes;
    held_bytes_ += ((now == Account::Held) - (before == Account::Held)) * bytes;
}

void Log::release(Buffer& buffer) {
    if (Site* site = std::exchange(buffer.stored_unread_at, nullptr); site && site->unread < 255)
        ++site->unread;
    Memory* memory = std::exchange(buffer.memory, nullptr);
    if (!memory) return;
    if (!memory->launches) return free_memory(*memory);
    memory->has_buffer = false;
    memory->expire();
    spare_.push_back(memory);
    spare_bytes_ += memory->part.of(memory->bytes);
}

void Log::free_memory(Memory& memory) {
    if (void* owner = memory.destroy()) unused_owners.push_back(owner);
}

bool Log::is_full() const {
    const size_t size = operations_.size();
    // With short operations, it matters more that the log stays in the cache than how far it sees.
    const bool are_short =
        work_ + kept_work_ < double(size) * limits.tile / 4 && size >= limits.window / 2;
    return size >= 2 * limits.window || holds_dead_buffers() ||
           ((work_ > kMostWork || are_short) && size >= kFewestInWindow);
}

// Looking ahead shows which of the results die, as the names of a loop do in its next round.
Request Log::request_when_full() const {
    return {{}, holds_dead_buffers() ? 0 : operations_.size() / 2, false};
}

void Log::commit(const std::function<void(std::unique_ptr<Launch>, const Fusion&)>& start) {
    ++version_;
    for (size_t i = 0; i < operations_.size(); ++i) {
        if (!plan_.runs(i) && !plan_.stays(i)) drop_uses(operations_[i]);
    }

    if (plan_.fusions().size() == 1 && plan_.fusions()[0].operations.size() == 1)
        plan_.fusions()[0].first->site->ran_alone = true;

    bool is_complete = true;
    for (const Fusion& fusion : plan_.fusions()) {
        bool has_memory = is_complete || std::ranges::none_of(fusion.operations, [&](uint32_t i) {
                              return reads_lost(operations_[i]);
                          });
        std::unique_ptr<Launch> launch;
        try {
            if (has_memory) {
                provide_memory(fusion);
                launch = std::make_unique<Launch>(fusion.operations.size());
                launch->kernel.times_lines = times_lines;
                fusion.first->is_message() ? messenger->prepare(launch->kernel, *fusion.first)
                                           : compile(launch->kernel, fusion, operations_, plan_);
            }
        } catch (const std::bad_alloc&) {
            if (messenger) messenger->on_no_memory();
            has_memory = false;
        }
        is_complete &= has_memory;
        if (has_memory) {
            number(*launch);
            start(std::move(launch), fusion);
        }
        for (Buffer* giver : handed_over_) giver->memory = nullptr;
        handed_over_.clear();
        for (uint32_t index : fusion.operations) {
            operations_[index].out.buffer->is_lost |= !has_memory;
            if (!plan_.stays(index)) drop_uses(operations_[index]);
        }
    }
    compact(is_complete);
}

void Log::number(Launch& launch) {
    launch.number = ++last_launch_;
    for (const Stream& stream : launch.kernel.streams) {
        ++stream.memory->launches;
        stream.memory->used_in = last_launch_;
        if (stream.is_written) stream.memory->written_in = last_launch_;
    }
}

// A result takes over the memory of an input that dies with it, as NumPy's temporaries do. That
// saves memory, and fetching lines that are only to be overwritten.
void Log::provide_memory(const Fusion& fusion) {
    struct Input {
        Buffer* buffer;
        const Operand* view;  // null if it has several
        uint32_t uses = 0, last_use = 0;
    };
    static auto& inputs = *new std::vector<Input>;
    inputs.clear();
    for (uint32_t index : fusion.operations) {
        const Operation& operation = operations_[index];
        for (const Operand& operand : operation.inputs()) {
            Buffer* buffer = operand.buffer;
            if (!buffer || buffer->handles || !buffer->memory || buffer->memory->owner) continue;
            auto input = std::ranges::find(inputs, buffer, &Input::buffer);
            if (input == inputs.end()) input = inputs.insert(input, {buffer, &operand});
            if (input->view &&
                !(operation.is_pointwise(operand) && input->view->is_same_view(operand)))
                input->view = nullptr;
            input->uses += !plan_.stays(index);
            input->last_use = index;
        }
    }
    std::erase_if(inputs,
                  [](Input& input) { return !input.view || input.uses != input.buffer->uses; });

    for (uint32_t index : fusion.operations) {
        const Operation& operation = operations_[index];
        Buffer& result = *operation.out.buffer;
        if (operation.defines && !plan_.is_unstored(result)) {
            if (operation.is_repeat) operation.site->unread = 0;
            if (plan_.is_stored_for_program(result)) result.stored_unread_at = operation.site;
            const auto giver = std::ranges::find_if(inputs, [&](const Input& input) {
                return input.last_use <= index && input.buffer->bytes == result.bytes &&
                       input.buffer->part == result.part && operation.is_pointwise(operation.out) &&
                       input.view->is_same_view(operation.out);
            });
            if (giver != inputs.end()) {
                result.memory = giver->buffer->memory;
                update_account(result);
                handed_over_.push_back(giver->buffer);
                inputs.erase(giver);
            }
        }
        provide_memory(result);
        if (!operation.defines && result.memory && result.memory->sparse)
            result.memory->provide(operation.layout_of(operation.out));
        for (const Operand& input : operation.inputs()) {
            if (input.buffer) provide_memory(*input.buffer);
        }
    }
}

void Log::provide_memory(Buffer& buffer) {
    if (buffer.memory || plan_.is_unstored(buffer)) return;
    const auto oldest = spare_.rbegin() + std::min(spare_.size(), kMostSpareSearched);
    const auto spare = std::find_if(spare_.rbegin(), oldest, [&](const Memory* memory) {
        return !memory->owner && memory->part == buffer.part && memory->bytes >= buffer.bytes &&
               memory->bytes - buffer.bytes <= buffer.bytes / 16;
    });
    if (spare == oldest) {
        buffer.memory = Memory::allocate(buffer.bytes, false, buffer.part);
    } else {
        buffer.memory = *spare;
        buffer.memory->has_buffer = true;
        spare_bytes_ -= buffer.part.of(buffer.memory->bytes);
        spare_.erase(spare.base() - 1);
    }
    buffer.memory->provided_for = last_launch_ + 1;
    update_account(buffer);
}

void Log::drop_uses(const Operation& operation) {
    auto drop = [&](Buffer* buffer) {
        if (!buffer || --buffer->uses) return;
        update_account(*buffer);
        if (buffer->handles) return;
        unused_buffers.push_back(buffer);
        release(*buffer);
    };
    --operation.out.buffer->writes;
    drop(operation.out.buffer);
    for (const Operand& input : operation.inputs()) drop(input.buffer);
}

void Log::compact(bool is_complete) {
    size_t kept = 0;
    work_ = kept_work_ = 0;
    for (size_t i = 0; i < operations_.size(); ++i) {
        if (!plan_.stays(i)) continue;
        Operation& operation = operations_[i];
        // What needs a lost buffer is lost too.
        if (!is_complete && reads_lost(operation)) operation.out.buffer->is_lost = true;
        if (operation.out.buffer->is_lost) {
            drop_uses(operation);
            continue;
        }
        kept_work_ += operation.count();
        operation.is_repeat |= plan_.runs(i);
        operation.age += operation.age < 255;
        if (kept++ != i) operations_[kept - 1] = operation;
    }
    operations_.resize(kept);
}

void Log::retire(std::unique_ptr<Launch> launch) {
    const Kernel& kernel = launch->kernel;
    for (const Instruction& instruction : kernel.code) {
        if (!instruction.raised || instruction.is_repeat) continue;
        const bool reduces = instruction.code == Instruction::Code::Reduce;
        const Warning warning{instruction.site, reduces ? "reduce" : instruction.loop->name.c_str(),
                              instruction.raised};
        if (!std::ranges::count(warnings, warning)) warnings.push_back(warning);
    }
    for (const Stream& stream : kernel.streams) {
        Memory& memory = *stream.memory;
        if (--memory.launches || memory.has_buffer) continue;
        spare_.erase(std::ranges::find(spare_, &memory));
        spare_bytes_ -= memory.part.of(memory.bytes);
        free_memory(memory);
    }
}

}  // namespace starloom::array
