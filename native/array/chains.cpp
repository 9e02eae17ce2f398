#include "array/chains.hpp"

#include <bit>
#include <cmath>
#include <cstring>

namespace starloom::array {
namespace {

using Code = Instruction::Code;
using Home = Value::Home;

constexpr size_t kLongestChain = 192;       // so that its code stays in the cache
constexpr size_t kLargestNear = 256 << 10;  // bytes; such an array is likely in the cache
constexpr int64_t kShortestRow = 6;         // shorter ones are better packed together first

bool is_lane(int size) { return size == 4 || size == 8; }
bool has_form(const Loop* loop) {
    return !loop || (loop->vector.step.kind != Step::Kind::None &&
                     loop->vector.least_bytes <= vector_bytes());
}

// Puts the instructions in an order with long chains, and says where those are.
class ChainFinder {
  public:
    ChainFinder(Kernel& kernel, std::pmr::memory_resource* scratch)
        : kernel_(kernel),
          sorted_(scratch),
          made_in_(kernel.values.size(), -1, scratch),
          open_(scratch),
          written_(scratch) {}

    void find() {
        sorted_.reserve(kernel_.code.size()), open_.reserve(kernel_.code.size());
        for (const Instruction& instruction : kernel_.code) {
            const int width = width_of(instruction);
            if (width < 0) {
                if (!can_go_first(instruction)) close();
                sorted_.push_back(instruction);
                continue;
            }
            if ((width && width_ && width != width_) || open_.size() >= kLongestChain) close();
            width_ = std::max(width_, width);
            open_.push_back(&instruction);
            for (int value : instruction.results()) {
                made_in_[value] = number_;
                if (const Memory* memory = memory_of(value)) written_.push_back(memory);
            }
            if (instruction.code == Code::Scatter)
                written_.push_back(kernel_.streams[instruction.stream].memory);
        }
        close();
        std::ranges::copy(sorted_, kernel_.code.begin());
    }

  private:
    // Of its lanes: zero if any will do, and negative if it can't be in a chain.
    int width_of(const Instruction& instruction) const {
        if (instruction.code == Code::Call)
            return has_form(instruction.loop) ? instruction.loop->vector.width : -1;
        const int size = kernel_.values[instruction.values[0]].size, inner = kernel_.ndim - 1;
        if (!is_lane(size) || instruction.code > Code::Roll) return -1;
        if (instruction.code == Code::Move) return size;
        const Stream& stream = kernel_.streams[instruction.stream];
        const bool has_rows = kernel_.block[inner] >= std::min(kShortestRow, limits.block / 4);
        const int64_t step = stream.strides[inner];
        return has_rows && (step == size || (!step && instruction.code == Code::Gather)) ? size
                                                                                         : -1;
    }

    const Memory* memory_of(int value) const {
        const Value& each = kernel_.values[value];
        return each.home == Home::Stream ? kernel_.streams[each.index].memory : nullptr;
    }

    // Whether it can run before the open chain.
    bool can_go_first(const Instruction& instruction) const {
        auto is_written = [&](const Memory* memory) {
            return std::ranges::count(written_, memory);
        };
        if (instruction.stream >= 0 &&
            (!instruction.outputs || is_written(kernel_.streams[instruction.stream].memory)))
            return false;
        return std::ranges::none_of(instruction.results(),
                                    [&](int value) { return memory_of(value); }) &&
               std::ranges::none_of(instruction.arguments(), [&](int value) {
                   return made_in_[value] == number_ || is_written(memory_of(value));
               });
    }

    // Machine code fetches ahead, but the loop of `where` can skip a block altogether.
    bool gains_alone(const Instruction& instruction) const {
        return !written_.empty() && written_[0]->bytes > kLargestNear && instruction.loop &&
               instruction.loop->vector.step.kind != Step::Kind::Select;
    }

    void close() {
        const int begin = sorted_.size();
        for (const Instruction* instruction : open_) sorted_.push_back(*instruction);
        if (width_ && (open_.size() > 1 || gains_alone(*open_[0])))
            kernel_.chains.emplace_back(begin, sorted_.size(), width_, &kernel_.room);
        open_.clear(), written_.clear();
        width_ = 0, ++number_;
    }

    Kernel& kernel_;
    std::pmr::vector<Instruction> sorted_;
    std::pmr::vector<int> made_in_;  // by value, the number of the chain
    // Of the open chain.
    std::pmr::vector<const Instruction*> open_;
    std::pmr::vector<const Memory*> written_;
    int width_ = 0, number_ = 0;
};

// Turns one chain into vector steps.
class Lowering {
  public:
    Lowering(Kernel& kernel, Chain& chain, std::pmr::vector<int>& step_of)
        : kernel_(kernel),
          chain_(chain),
          step_of_(step_of),
          steps_(step_of.get_allocator()),
          fetched_(step_of.get_allocator()) {}

    void lower() {
        const std::span code =
            std::span(kernel_.code).subspan(chain_.begin, chain_.end - chain_.begin);
        steps_.reserve(3 * code.size()), chain_.operands.reserve(code.size() + 2);
        for (const Instruction& instruction : code) {
            if (instruction.may_warn && !instruction.is_repeat)
                chain_.watched |= instruction.site->watched;
        }
        for (const Instruction& instruction : code) lower(instruction);
        for (const Instruction& instruction : code) {
            for (int i = 0; i < instruction.inputs + instruction.outputs; ++i)
                step_of_[instruction.values[i]] = -1;
        }
        chain_.steps = steps_.size();
        chain_.function = function_for(steps_, chain_.width, chain_.operands.size());
    }

  private:
    using Kind = Step::Kind;

    int add(Step step) { return steps_.push_back(step), steps_.size() - 1; }

    int constant(uint64_t bits) {
        const int16_t slot = chain_.constants.size();
        chain_.constants.push_back(bits);
        return add({.kind = Kind::Constant, .slot = slot});
    }

    // A step that loads or stores the operand.
    Step access(Kind kind, Chain::Operand operand) {
        const Stream* stream = stream_of(operand);
        const bool is_value = operand.value >= 0;
        const int size = is_value ? kernel_.values[operand.value].size : stream->size;
        operand.step =
            is_value ? kernel_.values[operand.value].step : stream->strides[kernel_.ndim - 1];
        operand.is_written = kind == Kind::Store;
        chain_.operands.push_back(operand);
        // Shifted views of one row need only one of them to be fetched ahead.
        const bool is_far = stream && stream->memory->bytes > kLargestNear &&
                            std::ranges::none_of(fetched_, [&](const char* other) {
                                return std::abs(other - address_of(*stream)) <= kVectorBytes;
                            });
        if (is_far) fetched_.push_back(address_of(*stream));
        const int flags =
            (size == 1) * Step::kTruth | !operand.step * Step::kSplat | is_far * Step::kFar;
        return {.kind = kind, .flags = uint8_t(flags), .slot = int16_t(chain_.operands.size() - 1)};
    }

    const char* address_of(const Stream& stream) const {
        const char* address = stream.data;
        for (int d = 0; d < kernel_.ndim - 1; ++d) address += stream.extra[d] * stream.strides[d];
        return address;
    }

    const Stream* stream_of(const Chain::Operand& operand) const {
        if (operand.value < 0) return &kernel_.streams[operand.stream];
        const Value& value = kernel_.values[operand.value];
        return value.home == Home::Stream ? &kernel_.streams[value.index] : nullptr;
    }

    uint64_t bits_of(const Value& value) const {
        uint64_t bits = 0;
        std::memcpy(&bits, kernel_.constants[value.index].bytes, value.size);
        return value.size == 1 ? -uint64_t(bits != 0) : bits;
    }

    int read(int index) {
        const Value& value = kernel_.values[index];
        int& step = step_of_[index];
        if (step < 0)
            step = value.home == Home::Constant ? constant(bits_of(value))
                                                : add(access(Kind::Load, {.value = index}));
        return step;
    }

    void store(int from, Chain::Operand operand) {
        const Stream* stream = stream_of(operand);
        const bool overwrites_input =
            stream && std::ranges::any_of(chain_.operands, [&](const Chain::Operand& other) {
                return stream_of(other) && stream_of(other)->data == stream->data;
            });
        if (overwrites_input && chain_.watched) {
            kernel_.values.push_back(
                {Home::Register, kernel_.registers++, stream->size, stream->size});
            const int copy = kernel_.values.size() - 1;
            chain_.backups.push_back({copy, int(stream - kernel_.streams.data())});
            store(add(access(Kind::Load, operand)), {.value = copy});
        }
        Step step = access(Kind::Store, operand);
        step.inputs[0] = from;
        add(step);
    }

    // To multiply by the inverse of a power of two gives the same bits, far sooner.
    template <class Float, class Bits>
    void avoid_division(Step& step) {
        uint64_t& bits = chain_.constants[steps_[step.inputs[1]].slot];
        const Float divisor = std::bit_cast<Float>(Bits(bits));
        int exponent;
        if (std::abs(std::frexp(divisor, &exponent)) != 0.5 || std::abs(exponent) > 100) return;
        bits = std::bit_cast<Bits>(1 / divisor);
        step.opcode.byte = kMultiplyByte;
    }

    int call(const Instruction& instruction) {
        const VectorForm& form = instruction.loop->vector;
        Step step = form.step;
        for (int i = 0; i < instruction.inputs; ++i) step.inputs[i] = read(instruction.values[i]);
        form.add_second(step, [&](uint64_t bits) { return constant(bits); });
        if (step.opcode.byte == kDivideByte && steps_[step.inputs[1]].kind == Kind::Constant) {
            step.inputs[1] = constant(chain_.constants[steps_[step.inputs[1]].slot]);  // its own
            form.width == 8 ? avoid_division<double, uint64_t>(step)
                            : avoid_division<float, uint32_t>(step);
        }
        return add(step);
    }

    void lower(const Instruction& instruction) {
        const int first = instruction.values[0];
        if (instruction.code == Code::Scatter)
            return store(read(first), {.stream = instruction.stream});
        const int step = instruction.code == Code::Call ? call(instruction)
                         : instruction.code == Code::Move
                             ? read(first)
                             : add(access(Kind::Load, {.stream = instruction.stream}));
        if (instruction.code == Code::Roll) chain_.has_rolls = true;
        const int result = instruction.results()[0];
        step_of_[result] = step;
        const Value& value = kernel_.values[result];
        if (value.home == Home::Stream || value.last_use >= chain_.end)
            store(step, {.value = result});
    }

    Kernel& kernel_;
    Chain& chain_;
    std::pmr::vector<int>& step_of_;  // by value
    std::pmr::vector<Step> steps_;
    std::pmr::vector<const char*> fetched_;
};

}  // namespace

bool suits_chain(const Operation& operation) {
    return operation.kind <= Operation::Kind::Roll && has_form(operation.loop) &&
           has_form(operation.out.cast) && (operation.loop || is_lane(operation.out.size)) &&
           std::ranges::all_of(operation.inputs(), has_form, &Operand::cast);
}

void find_chains(Kernel& kernel, std::pmr::memory_resource& scratch) {
    ChainFinder(kernel, &scratch).find();
    kernel.find_last_uses();
    std::pmr::vector<int> step_of(kernel.values.size(), -1, &scratch);
    for (Chain& chain : kernel.chains) Lowering(kernel, chain, step_of).lower();
    std::erase_if(kernel.chains, [](const Chain& chain) { return !chain.function; });
}

}  // namespace starloom::array
