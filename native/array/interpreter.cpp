// Runs a tile of a kernel, block by block.
#include <chrono>

#include "array/exceptions.hpp"
#include "array/items.hpp"
#include "array/repeats.hpp"
#include "array/sweep.hpp"

namespace starloom::array {
namespace {

using Code = Instruction::Code;

constexpr int64_t kShortReduction = 16, kShortFold = 64;
constexpr int kBlocksPerSample = 16;

int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Interpreter {
  public:
    explicit Interpreter(const Kernel& kernel) : kernel_(kernel), ndim_(kernel.ndim) {
        struct Scratch {
            std::vector<char> registers;
            std::vector<char*> pointers;
            std::vector<int> in_memory;
        };
        thread_local Scratch scratch;
        int steps = 0;
        for (const Chain& chain : kernel.chains) steps = std::max(steps, chain.steps);
        const size_t spare = std::max<size_t>(kernel.register_bytes, steps * kVectorBytes);
        const size_t bytes = kernel.registers * kernel.register_bytes + spare + 64;
        if (scratch.registers.size() < bytes) scratch.registers.resize(bytes);
        registers_ = scratch.registers.data();
        registers_ += -reinterpret_cast<uintptr_t>(registers_) & 63;
        spare_ = registers_ + kernel.registers * kernel.register_bytes;
        scratch.pointers.resize(kernel.values.size());
        scratch.in_memory.clear();
        pointers_ = scratch.pointers.data();
        for (size_t i = 0; i < kernel.values.size(); ++i) {
            const Value& value = kernel.values[i];
            if (value.home == Value::Home::Stream) {
                scratch.in_memory.push_back(i);
            } else if (value.home == Value::Home::Register) {
                pointers_[i] = register_of(value);
            } else {
                pointers_[i] = const_cast<char*>(kernel.constants[value.index].bytes);
            }
        }
        in_memory_ = scratch.in_memory;
    }

    void run(Tile tile) {
        Extents begin{}, end = kernel_.shape;
        begin[kernel_.cut_axis] = tile.begin;
        end[kernel_.cut_axis] = tile.end;
        std::vector<int64_t> sampled_ns(kernel_.times_lines ? kernel_.code.size() : 0);
        const int64_t started = kernel_.times_lines ? now_ns() : 0;
        take_exceptions();
        start_ = begin;
        for (int blocks = 0, d = 0; d >= 0; ++blocks) {
            enter_block(end);
            if (kernel_.times_lines && blocks % kBlocksPerSample == 0) {
                run_timed_block(sampled_ns);
            } else {
                run_block();
            }
            for (d = ndim_ - 1; d >= 0 && (start_[d] += kernel_.block[d]) >= end[d]; --d)
                start_[d] = begin[d];
        }
        if (kernel_.times_lines) share_out(now_ns() - started, sampled_ns);
    }

  private:
    char* register_of(const Value& value) const {
        return registers_ + value.index * kernel_.register_bytes;
    }

    char* address_in(const Stream& stream) const {
        char* address = stream.data;
        for (int d = 0; d < ndim_; ++d) address += start_[d] * stream.strides[d];
        return address;
    }

    void enter_block(const Extents& end) {
        count_ = 1;
        for (int d = ndim_; d-- > 0;) {
            extents_[d] = std::min(kernel_.block[d], end[d] - start_[d]);
            packed_[d] = count_;
            count_ *= extents_[d];
        }
        for (int i : in_memory_)
            pointers_[i] = address_in(kernel_.streams[kernel_.values[i].index]);
    }

    // The strides of a value within the block.
    Extents strides_for(int64_t step) const {
        Extents strides;
        for (int d = 0; d < ndim_; ++d) strides[d] = packed_[d] * step;
        return strides;
    }

    void run_block() {
        int next = 0;
        for (const Chain& chain : kernel_.chains) {
            interpret(next, chain.begin);
            next = run_chain(chain) ? chain.end : chain.begin;
        }
        interpret(next, kernel_.code.size());
    }

    void interpret(int begin, int end) {
        for (int i = begin; i < end; ++i) execute(kernel_.code[i]);
    }

    // False if it has been undone, because it raised an exception that some line would warn of.
    bool run_chain(const Chain& chain) {
        const Block block{ndim_, start_, extents_, packed_};
        for (const Chain::Operand& operand : chain.operands) {  // a roll may have moved them
            if (operand.is_written && operand.value >= 0 &&
                kernel_.values[operand.value].home == Value::Home::Register)
                pointers_[operand.value] = register_of(kernel_.values[operand.value]);
        }
        sweep(kernel_, chain, block, pointers_, spare_);
        if (!(take_exceptions() & chain.watched)) return true;
        for (const auto& [value, index] : chain.backups) {
            const Stream& stream = kernel_.streams[index];
            copy_box(address_in(stream), stream.strides.data(), pointers_[value],
                     strides_for(stream.size).data(), extents_.data(), ndim_, stream.size);
        }
        return false;
    }

    [[gnu::always_inline]] void execute(const Instruction& instruction) {
        int raised = 0;
        if (instruction.code == Code::Call) {
            char* arguments[kMostLoopArguments];
            for (int i = 0; i < kMostLoopArguments; ++i)
                arguments[i] = pointers_[instruction.values[i]];
            const Loop& loop = *instruction.loop;
            if (is_costly(loop)) {
                raised = call_sparing_repeats(loop, arguments, count_, instruction.steps);
            } else {
                loop.function(arguments, &count_, instruction.steps, loop.data);
            }
        } else {
            execute_other(instruction);
        }
        // Some of NumPy's loops clear the flags, so it can't wait until the block is done.
        if (!instruction.may_warn) return;
        if ((raised = (raised | take_exceptions()) & instruction.site->watched)) [[unlikely]]
            std::atomic_ref(instruction.raised).fetch_or(raised);
    }

    void execute_other(const Instruction& instruction) {
        const auto pointer = [&](int i) { return pointers_[instruction.values[i]]; };
        const int size = kernel_.values[instruction.values[0]].size;
        if (instruction.code == Code::Move) {
            const int64_t from = instruction.steps[0], to = size;
            return copy_box(pointer(1), &to, pointer(0), &from, &count_, 1, size);
        }
        const Stream& stream = kernel_.streams[instruction.stream];
        switch (instruction.code) {
            case Code::Gather:
                return copy_box(pointer(0), strides_for(size).data(), address_in(stream),
                                stream.strides.data(), extents_.data(), ndim_, size);
            case Code::Scatter:
                return copy_box(address_in(stream), stream.strides.data(), pointer(0),
                                strides_for(instruction.steps[0]).data(), extents_.data(), ndim_,
                                size);
            case Code::Roll:
                return roll(stream, instruction.values[0]);
            case Code::Reduce:
                return reduce(instruction, stream);
            case Code::Take:
                return take(pointer(1), stream.data, stream.strides[0], stream.extra[0], pointer(0),
                            count_, stream.size);
            default:
                int64_t block = 0;
                for (int d = 0; d < ndim_; ++d) {
                    block = block * divide_up(kernel_.shape[d], kernel_.block[d]) +
                            start_[d] / kernel_.block[d];
                }
                char* compact = stream.data + stream.offsets[block] * stream.size;
                const int64_t chosen = stream.offsets[block + 1] - stream.offsets[block];
                instruction.code == Code::Compress
                    ? compress(compact, pointer(0), pointer(1), count_, chosen, stream.size)
                    : expand(pointer(1), compact, pointer(0), count_, chosen, stream.size);
        }
    }

    // A block that does not wrap round is read where it lies. Otherwise each axis that wraps
    // doubles the number of pieces to copy.
    void roll(const Stream& stream, int value) {
        Extents from, before_wrap;
        unsigned wraps = 0;
        char* source = stream.data;
        for (int d = 0; d < ndim_; ++d) {
            from[d] = start_[d] - stream.extra[d];
            const int64_t period = kernel_.shape[d] + stream.gaps[d];
            if (from[d] < 0) from[d] += period;
            before_wrap[d] = std::min(extents_[d], period - from[d]);
            wraps |= unsigned(before_wrap[d] < extents_[d]) << d;
            source += from[d] * stream.strides[d];
        }
        if (!wraps && stream.step == stream.size) return void(pointers_[value] = source);
        char* const target = pointers_[value] = register_of(kernel_.values[value]);
        const Extents strides = strides_for(stream.size);
        for (unsigned piece = wraps;; piece = (piece - 1) & wraps) {
            Extents extents = before_wrap;
            int64_t to_offset = 0, from_offset = 0;
            for (int d = 0; d < ndim_; ++d) {
                if (!(piece >> d & 1)) continue;
                extents[d] = extents_[d] - before_wrap[d];
                to_offset += before_wrap[d] * strides[d];
                from_offset -= from[d] * stream.strides[d];
            }
            copy_box(target + to_offset, strides.data(), source + from_offset,
                     stream.strides.data(), extents.data(), ndim_, stream.size);
            if (!piece) return;
        }
    }

    void reduce(const Instruction& instruction, const Stream& results) {
        char* result = results.data;
        bool is_first = true;
        Box<2> box;
        Extents kept, nowhere{};
        for (int d = 0; d < ndim_; ++d) {
            const int64_t segment = results.extra[d];
            result += (segment ? start_[d] / segment : start_[d]) * results.strides[d];
            is_first &= !segment || start_[d] % segment == 0;
            kept[d] = segment ? 1 : extents_[d];
            box.add_inner(extents_[d],
                          {segment ? 0 : results.strides[d], packed_[d] * instruction.steps[0]});
        }
        if (is_first) {
            copy_box(result, results.strides.data(), pointers_[instruction.values[1]],
                     nowhere.data(), kept.data(), ndim_, results.size);
        }
        if (!box.ndim) box.add_outer_unit();
        const Loop& loop = *instruction.loop;
        const bool folds = box.ndim > 1 && box.inner().strides[0] &&
                           box.inner().extent <= kShortFold && box.axes[box.ndim - 2].extent > 4 &&
                           !box.axes[box.ndim - 2].strides[0] && loop.sizes[0] == loop.sizes[1];
        if (!folds && box.inner().extent < kShortReduction) box.put_longest_inside();
        const auto row = box.axes[--box.ndim];
        const int64_t rows = folds ? box.axes[--box.ndim].extent : 1;
        char* const input = pointers_[instruction.values[0]];
        box.for_each([&](const auto& at) { fold(loop, result + at[0], input + at[1], row, rows); });
    }

    // Short rows that go into the same results are first combined in halves, by long calls.
    void fold(const Loop& loop, char* result, char* input, const Box<2>::Axis& row, int64_t rows) {
        const intptr_t size = row.strides[1], bytes = row.extent * size;
        const intptr_t into_result[] = {row.strides[0], size, row.strides[0]};
        const intptr_t in_halves[] = {size, size, size};
        for (; rows; input = spare_) {
            char* last[] = {result, input + (rows - 1) * bytes, result};
            if (rows % 2) loop.function(last, &row.extent, into_result, loop.data);
            const intptr_t count = (rows /= 2) * row.extent;
            char* halves[] = {input, input + rows * bytes, spare_};
            if (count) loop.function(halves, &count, in_halves, loop.data);
        }
    }

    void run_timed_block(std::vector<int64_t>& sampled_ns) {
        int64_t before = now_ns();
        for (size_t i = 0; i < kernel_.code.size(); ++i) {
            execute(kernel_.code[i]);
            const int64_t after = now_ns();
            sampled_ns[i] += after - before;
            before = after;
        }
    }

    void share_out(int64_t total_ns, const std::vector<int64_t>& sampled_ns) const {
        double sampled = 1;
        for (int64_t ns : sampled_ns) sampled += ns;
        for (size_t i = 0; i < sampled_ns.size(); ++i)
            kernel_.code[i].site->busy_ns += int64_t(sampled_ns[i] / sampled * total_ns);
    }

    const Kernel& kernel_;
    const int ndim_;
    char *registers_, *spare_;
    char** pointers_;  // by value
    std::span<const int> in_memory_;

    // Of the current block.
    Extents start_, extents_, packed_;
    intptr_t count_;
};

}  // namespace

void Kernel::run(Tile tile) const { message ? message() : Interpreter(*this).run(tile); }

}  // namespace starloom::array
