#include "array/compiler.hpp"

#include <cstdlib>
#include <cstring>

#include "array/chains.hpp"

namespace starloom::array {
namespace {

using Home = Value::Home;

constexpr int kMostSearched = 64;  // instructions, for one that has the same result
// What an instruction costs for each block, and copying for each row and each byte.
constexpr double kCallNs = 12, kRowNs = 6, kByteNs = 0.02;

class Compiler {
  public:
    Compiler(Kernel& kernel, const Fusion& fusion, std::span<const Operation> log, const Plan& plan)
        : kernel_(kernel), fusion_(fusion), log_(log), plan_(plan) {}

    void compile() {
        kernel_.ndim = fusion_.first->ndim;
        kernel_.shape = fusion_.first->shape;
        kernel_.streams.reserve(std::min<size_t>(fusion_.operations.size() + 2, 16));
        kernel_.code.reserve(fusion_.operations.size() + kernel_.streams.capacity());
        kernel_.values.reserve(3 * fusion_.operations.size());
        find_variables();
        choose_block();
        for (Stream& stream : kernel_.streams) find_step(stream);
        for (position_ = 0; position_ < int(fusion_.operations.size()); ++position_) translate();
        mark_shared_memory();
        if (makes_code_) find_chains(kernel_, scratch_);
        assign_registers();
    }

  private:
    using Code = Instruction::Code;
    using Kind = Operation::Kind;
    using Reach = Stream::Reach;

    // One view of one buffer, as the kernel's operations read and write it in turn.
    struct Variable {
        const Operand* view;
        int next;  // of the same buffer
        int stream = -1;
        int value = -1;
        int last_write = -1;
    };

    const Operation& operation() const { return log_[fusion_.operations[position_]]; }

    Variable& variable_of(const Operand& operand) {
        Buffer& buffer = *operand.buffer;
        if (buffer.compiled_in != number_) buffer.compiled_in = number_, buffer.variable = -1;
        for (int at = buffer.variable; at >= 0; at = variables_[at].next) {
            if (variables_[at].view->is_same_view(operand)) return variables_[at];
        }
        Variable& variable = variables_.emplace_back(&operand, buffer.variable);
        buffer.variable = variables_.size() - 1;
        if (!plan_.is_unstored(buffer)) variable.stream = add_stream(operand, Reach::Pointwise);
        return variable;
    }

    int add_stream(const Operand& operand, Reach reach) {
        Memory* memory = operand.buffer->memory;
        kernel_.streams.push_back({.memory = memory,
                                   .data = memory->data + operand.offset,
                                   .size = operand.size,
                                   .reach = reach,
                                   .strides = operand.strides});
        return kernel_.streams.size() - 1;
    }

    void find_variables() {
        variables_.reserve(fusion_.operations.size() * (kMostInputs + 1));  // they never move
        for (position_ = 0; position_ < int(fusion_.operations.size()); ++position_) {
            const Operation& each = operation();
            for (const Operand& input : each.inputs()) {
                if (input.buffer && each.is_pointwise(input)) variable_of(input);
                largest_item_ = std::max(largest_item_, input.size);
            }
            if (each.is_pointwise(each.out)) variable_of(each.out).last_write = position_;
            largest_item_ = std::max(largest_item_, each.out.size);
        }
    }

    void choose_block() {
        if (fusion_.fixes_blocks) return void(kernel_.block = fusion_.fixes_blocks->block);
        const int inner = kernel_.ndim - 1;
        // A chain needs no room in the cache for its values, and takes rows where they lie.
        const bool is_chained =
            makes_code_ && std::ranges::all_of(fusion_.operations, [&](uint32_t index) {
                return suits_chain(log_[index]);
            });
        const int64_t most =
            std::max<int64_t>(limits.block * (is_chained ? 16 : 8) / std::max(largest_item_, 2), 1);
        Extents& block = kernel_.block = block_for(kernel_.shape, kernel_.ndim, most);

        // A transposed array needs a block that covers its cache lines too.
        for (const Stream& stream : kernel_.streams) {
            for (int d = 0; d < inner && std::abs(stream.strides[inner]) >= kLineBytes; ++d) {
                const int64_t width = std::min(2 * kLineBytes / stream.size, kernel_.shape[d]);
                if (std::abs(stream.strides[d]) != stream.size || block[d] >= width) continue;
                Extents rest = kernel_.shape;
                rest[d] = 1;
                block = block_for(rest, kernel_.ndim, std::max<int64_t>(most / width, 1));
                block[d] = width;
                return;
            }
        }
        // Rows with gaps between them are either copied together, or taken one at a time.
        double copying_ns = 0;
        for (Stream& stream : kernel_.streams) {
            find_step(stream);
            if (stream.step < 0 && (stream.strides[inner] == stream.size || !stream.strides[inner]))
                copying_ns += kRowNs + block[inner] * stream.size * kByteNs;
        }
        if (!is_chained && copying_ns > kCallNs * fusion_.operations.size())
            std::fill(block.begin(), block.begin() + inner, 1);
    }

    void find_step(Stream& stream) const {
        bool is_packed = true, is_constant = true, is_whole = true;
        int64_t stride = stream.size;
        for (int d = kernel_.ndim; d-- > 0;) {
            if (kernel_.block[d] > 1) {
                is_packed &= is_whole && stream.strides[d] == stride;
                is_constant &= stream.strides[d] == 0;
            }
            is_whole &= kernel_.block[d] >= kernel_.shape[d];
            stride *= kernel_.shape[d];
        }
        stream.step = is_packed ? stream.size : is_constant ? 0 : -1;
    }

    int add_value(Home home, int index, int size, int step) {
        kernel_.values.push_back({home, index, size, step});
        return kernel_.values.size() - 1;
    }
    int add_register(int size) { return add_value(Home::Register, -1, size, size); }

    Instruction& emit(Code code, std::initializer_list<int> inputs, int stream = -1) {
        Instruction& instruction = kernel_.code.emplace_back();
        instruction.code = code;
        instruction.stream = stream;
        instruction.site = operation().site;
        for (int value : inputs) instruction.values[instruction.inputs++] = value;
        return instruction;
    }
    int add_output(Instruction& instruction, int size) {
        return instruction.values[instruction.inputs + instruction.outputs++] = add_register(size);
    }
    void set_loop(Instruction& instruction, const Loop& loop) const {
        instruction.loop = &loop;
        instruction.may_warn = loop.may_warn;
        instruction.is_repeat = operation().is_repeat;
    }

    int move(int value) {
        return add_output(emit(Code::Move, {value}), kernel_.values[value].size);
    }
    int contiguous(int value) { return kernel_.values[value].step ? value : move(value); }

    bool is_same_value(int a, int b) const {
        const Value &one = kernel_.values[a], &other = kernel_.values[b];
        return a == b || (one.home == Home::Constant && other.home == Home::Constant &&
                          !std::memcmp(&kernel_.constants[one.index],
                                       &kernel_.constants[other.index], one.size));
    }

    // A helper that is called twice with the same arrays runs once. Another line must run again if
    // it may warn, except for a cast.
    const Instruction* find_call(const Loop& loop, const int* inputs, bool is_cast) const {
        const int oldest = std::max<int>(kernel_.code.size() - kMostSearched, 0);
        for (int i = kernel_.code.size(); i-- > oldest;) {
            const Instruction& known = kernel_.code[i];
            if (known.loop != &loop || known.code != Code::Call) continue;
            const bool warns_alike =
                known.site == operation().site && known.is_repeat == operation().is_repeat;
            if ((is_cast || !loop.may_warn || warns_alike) &&
                std::equal(inputs, inputs + loop.inputs, known.values,
                           [&](int a, int b) { return is_same_value(a, b); }))
                return &known;
        }
        return nullptr;
    }

    int call(const Loop& loop, const int* inputs, bool is_cast = false) {
        if (const Instruction* known = find_call(loop, inputs, is_cast))
            return copy(known->values[loop.inputs + loop.wanted]);
        Instruction& instruction = emit(Code::Call, {});
        set_loop(instruction, loop);
        instruction.inputs = loop.inputs;
        std::copy_n(inputs, loop.inputs, instruction.values);
        for (int i = 0; i < loop.outputs; ++i) add_output(instruction, loop.sizes[loop.inputs + i]);
        return instruction.values[loop.inputs + loop.wanted];
    }

    int convert(int value, const Loop* cast) {
        if (!cast) return value;
        const int input = contiguous(value);
        return call(*cast, &input, true);
    }

    int read(const Operand& operand) {
        if (!operand.buffer) {
            std::memcpy(kernel_.constants.emplace_back().bytes, operand.constant, kLargestItem);
            return add_value(Home::Constant, kernel_.constants.size() - 1, operand.size, 0);
        }
        Variable& variable = variable_of(operand);
        if (variable.value < 0) {
            const int64_t step = kernel_.streams[variable.stream].step;
            variable.value = step < 0
                                 ? add_output(emit(Code::Gather, {}, variable.stream), operand.size)
                                 : add_value(Home::Stream, variable.stream, operand.size, step);
        }
        return convert(variable.value, operand.cast);
    }

    void write(int value) {
        const Operand& out = operation().out;
        value = convert(value, out.cast);
        Variable& variable = variable_of(out);
        variable.value = value;
        if (variable.stream < 0 || variable.last_write != position_) return;
        Stream& stream = kernel_.streams[variable.stream];
        stream.is_written = true;
        Value& result = kernel_.values[value];
        if (stream.step == stream.size && can_write_in_place(value)) {
            result.home = Home::Stream;
            result.index = variable.stream;
        } else if (result.home != Home::Stream || !is_same_memory(result.index, stream)) {
            emit(Code::Scatter, {value}, variable.stream);
        }
    }

    bool is_same_memory(int index, const Stream& stream) const {
        const Stream& other = kernel_.streams[index];
        return other.data == stream.data && other.strides == stream.strides;
    }

    // Whether the instruction that has just made the value can put it straight into the stream.
    // NumPy takes other code for an output that lies near an input.
    bool can_write_in_place(int value) const {
        if (kernel_.code.empty() || kernel_.values[value].home != Home::Register) return false;
        const Instruction& last = kernel_.code.back();
        return last.outputs == 1 && last.values[last.inputs] == value &&
               (last.code == Code::Call || last.code == Code::Gather || last.code == Code::Move) &&
               (!last.loop || last.loop->is_exact || operation().defines);
    }

    // A copy is just another name for the value, unless the memory that holds it will change.
    int copy(int value) {
        const Value& source = kernel_.values[value];
        if (source.home != Home::Stream) return value;
        const Stream& stream = kernel_.streams[source.index];
        const bool will_change = std::ranges::any_of(variables_, [&](const Variable& variable) {
            return variable.stream >= 0 && variable.last_write > position_ &&
                   is_same_memory(variable.stream, stream);
        });
        return will_change ? move(value) : value;
    }

    int add_stream(const Operand& operand, Reach reach, const Extents& extra) {
        Stream& stream = kernel_.streams[add_stream(operand, reach)];
        stream.extra = extra;
        stream.is_written = &operand == &operation().out;
        find_step(stream);
        return kernel_.streams.size() - 1;
    }

    int add_compact_stream(const Operand& operand) {
        const char* offsets = kernel_.streams[add_stream(operation().in[2], Reach::Whole)].data;
        const int stream = add_stream(operand, Reach::Compact, {});
        kernel_.streams[stream].offsets = reinterpret_cast<const int64_t*>(offsets);
        return stream;
    }

    void translate() {
        const Operation& each = operation();
        const Operand* in = each.in;
        if (each.kind == Kind::Roll) {
            const int stream = add_stream(in[0], Reach::Rolled, each.shifts);
            kernel_.streams[stream].gaps = each.gaps;
            return write(add_output(emit(Code::Roll, {}, stream), in[0].size));
        }
        int values[kMostInputs];
        for (int i = 0; i < each.input_count; ++i) {
            if (!each.is_pointwise(in[i])) continue;
            values[i] = read(in[i]);
            // An inexact loop may take other code for a scalar, so only a true one passes as such.
            const bool may_be_scalar =
                each.kind == Kind::Copy || !in[i].buffer ||
                (each.kind == Kind::Call && (each.loop->is_exact || in[i].strides == Extents{}));
            if (!may_be_scalar) values[i] = contiguous(values[i]);
        }
        switch (each.kind) {
            case Kind::Call:
                return write(call(*each.loop, values));
            case Kind::Copy:
                return write(copy(values[0]));
            case Kind::Reduce:
                return set_loop(emit(Code::Reduce, {values[0], values[1]},
                                     add_stream(each.out, Reach::Segments, each.segments)),
                                *each.loop);
            case Kind::Take:
                return write(add_output(
                    emit(Code::Take, {values[0]}, add_stream(in[1], Reach::Whole, {each.length})),
                    in[1].size));
            case Kind::Compress:
                return void(
                    emit(Code::Compress, {values[0], values[1]}, add_compact_stream(each.out)));
            default:
                return write(add_output(emit(Code::Expand, {values[0]}, add_compact_stream(in[1])),
                                        in[1].size));
        }
    }

    void mark_shared_memory() {
        for (Stream& written : kernel_.streams) {
            if (!written.is_written) continue;
            for (size_t i = 0; i < kernel_.streams.size(); ++i) {
                Stream& other = kernel_.streams[i];
                if (other.memory == written.memory && !is_same_memory(i, written))
                    other.shares_written_memory = written.shares_written_memory = true;
            }
        }
    }

    void hold_inputs(const Chain& chain, std::pmr::vector<int>& registers) {
        for (const Chain::Operand& operand : chain.operands) {
            if (operand.value < 0 || operand.is_written) continue;
            Value& value = kernel_.values[operand.value];
            if (value.home != Home::Register || value.last_use >= chain.end) continue;
            value.last_use = -1;
            registers.push_back(value.index);
        }
    }

    // The register that was freed last is used first, since it is surely in the cache.
    void assign_registers() {
        auto& values = kernel_.values;
        kernel_.find_last_uses();
        int largest = 1;
        for (Instruction& instruction : kernel_.code) {
            for (int k = 0; k < instruction.inputs + instruction.outputs; ++k) {
                const Value& value = values[instruction.values[k]];
                instruction.steps[k] = value.step;
                largest = std::max(largest, value.size);
            }
        }
        std::pmr::vector<int> unused(&scratch_), held(&scratch_);
        auto chain = kernel_.chains.begin();
        for (size_t i = 0; i < kernel_.code.size(); ++i) {
            // A chain's inputs must last until it has ended.
            if (chain != kernel_.chains.end() && int(i) == chain->end) {
                unused.insert(unused.end(), held.begin(), held.end());
                held.clear(), ++chain;
            }
            if (chain != kernel_.chains.end() && int(i) == chain->begin) hold_inputs(*chain, held);
            const Instruction& instruction = kernel_.code[i];
            const int count = instruction.inputs + instruction.outputs;
            auto release = [&](int k) {
                Value& value = values[instruction.values[k]];
                if (value.home != Home::Register || value.last_use != int(i)) return;
                value.last_use = -1;
                unused.push_back(value.index);
            };
            for (int k = 0; k < instruction.inputs; ++k) {
                if (instruction.code == Code::Call && instruction.loop->is_exact &&
                    instruction.outputs == 1 &&
                    instruction.steps[k] == instruction.steps[count - 1])
                    release(k);
            }
            for (int k = instruction.inputs; k < count; ++k) {
                Value& value = values[instruction.values[k]];
                if (value.home != Home::Register) continue;
                if (unused.empty()) unused.push_back(kernel_.registers++);
                value.index = unused.back();
                unused.pop_back();
            }
            for (int k = 0; k < count; ++k) release(k);
        }
        int64_t elements = 1;
        for (int d = 0; d < kernel_.ndim; ++d) elements *= kernel_.block[d];
        // The gap keeps NumPy from taking two registers to overlap.
        kernel_.register_bytes = (divide_up(elements * largest, kLineBytes) + 1) * kLineBytes;
    }

    // Both are guarded like the log.
    static inline uint64_t kernels_ = 0;
    static inline char scratch_room_[64 << 10];

    Kernel& kernel_;
    const Fusion& fusion_;
    const std::span<const Operation> log_;
    const Plan& plan_;
    const uint64_t number_ = ++kernels_;
    const bool makes_code_ = fusion_.count >= limits.block && vector_bytes();
    std::pmr::monotonic_buffer_resource scratch_{scratch_room_, sizeof scratch_room_};
    std::pmr::vector<Variable> variables_{&scratch_};
    int largest_item_ = 1;
    int position_ = 0;  // in the fusion
};

}  // namespace

void compile(Kernel& kernel, const Fusion& fusion, std::span<const Operation> log,
             const Plan& plan) {
    Compiler(kernel, fusion, log, plan).compile();
}

}  // namespace starloom::array
