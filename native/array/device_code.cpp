#include "array/device_code.hpp"

#include <bit>
#include <cfenv>
#include <cstring>
#include <utility>

namespace starloom::array {
namespace {

class DeviceTranslator {
  public:
    DeviceTranslator(DeviceCode& code, const Plan& plan) : code_(code), plan_(plan) {}

    // The shape is cut into boxes. Each is one segment of a reduction, or else one element. A team
    // of threads shares a box, and neighbouring threads take neighbouring elements.
    void divide(const Fusion& fusion) {
        const Extents& shape = fusion.first->shape;
        const Extents segments = fusion.fixes_blocks ? fusion.fixes_blocks->segments : Extents{};
        int64_t boxes = 1;
        code_.words.resize(kHeaderWords);
        for (int d = 0; d < code_.ndim; ++d) {
            const int64_t side = std::max<int64_t>(segments[d], 1);
            const int64_t along = divide_up(shape[d], side);
            code_.words.insert(code_.words.end(),
                               {shape[d], along, reciprocal(along), side, reciprocal(side)});
            boxes *= along, box_size_ *= side;
        }
        constexpr int kGroupBits = DeviceCode::kGroupBits;
        const int inner = code_.ndim - 1;
        int team_bits = std::clamp(bits_for(box_size_ + 1) - 3, 0, kGroupBits), gap_bits = 0;
        if (!segments[inner]) {
            team_bits = std::min({team_bits, bits_for(divide_up(kEnoughThreads, boxes)),
                                  kGroupBits - std::min(bits_for(shape[inner]), kWarpBits)});
            gap_bits = kGroupBits - team_bits;
        }
        const int64_t header[kHeaderWords] = {0, boxes, box_size_, team_bits, gap_bits};
        std::ranges::copy(header, code_.words.begin());
        code_.set_boxes(boxes);
        code_.is_wide = boxes * box_size_ > DeviceCode::most_narrow;
        code_.suits_device &= code_.groups <= INT32_MAX;
    }

    void translate(const Operation& each, bool stays) {
        operation_ = &each;
        // A value that is computed twice must come out the same, so only the CPUs may do both.
        if ((each.is_repeat || stays) && each.loop && !each.loop->is_exact)
            code_.suits_device = false;
        const Operand* in = each.in;
        Step step{.code = Code::Call, .size = int16_t(in[1 % each.input_count].size)};
        for (int i = 0; i < each.input_count; ++i) {
            if (each.is_pointwise(in[i])) step.inputs[i] = read(in[i]);
        }
        switch (each.kind) {
            case Kind::Call:
                return write(call(step, *each.loop));
            case Kind::Copy:
                return write(step.inputs[0]);
            case Kind::Roll:
                step = load(in[0]);
                step.extra = add_axes(each.shifts);
                if (!each.shifts[0]) code_.pointers.back().stride = in[0].strides[0];
                return write(add(step));
            case Kind::Take:
                step.code = Code::Take;
                step.pointer = point_at(each, in[1], true, false);
                step.word = code_.words.size();
                code_.words.insert(code_.words.end(), {in[1].strides[0], each.length});
                return write(add(step));
            case Kind::Reduce:
                step.code = Code::Reduce;
                step.pointer = point_at(each, each.out, false, true);
                step.word = add_axes(each.out.strides);
                code_.pointers.back().stride = each.out.strides[0];
                code_.pointers.back().is_by_box = true;
                return void(call(step, *each.loop));
            default:
                const bool expands = each.kind == Kind::Expand;
                const Operand& compact = expands ? in[1] : each.out;
                step.code = expands ? Code::Expand : Code::Compress;
                step.size = compact.size;
                step.pointer = point_at(each, compact, expands, !expands);
                step.extra = point_at(each, in[2], true, false);
                code_.suits_device &= box_size_ <= kLargestMaskedBox;
                code_.is_divisible = false;
                return expands ? write(add(step)) : void(add(step));
        }
    }

    // The stores come last, so that nothing keeps a compiler from starting the loads early. Where
    // a result has taken over an input's memory, their order matters.
    void store() {
        std::erase_if(variables_, [&](const Variable& variable) {
            return !variable.writer || plan_.is_unstored(*variable.writer->out.buffer);
        });
        std::ranges::sort(variables_, {}, &Variable::writer);
        for (const Variable& variable : variables_) {
            const Operand& out = variable.writer->out;
            add({.code = Code::Store,
                 .size = int16_t(out.size),
                 .inputs = {variable.value, -1, -1},
                 .pointer = point_at(*variable.writer, out, false, true),
                 .word = add_axes(out.strides)});
        }
    }

  private:
    using Kind = Operation::Kind;
    using Step = DeviceCode::Step;
    using Code = Step::Code;

    static constexpr int kHeaderWords = 5, kWarpBits = 5;
    static constexpr int64_t kEnoughThreads = 1 << 17;
    static constexpr int64_t kLargestMaskedBox = 16 << DeviceCode::kGroupBits;

    // One view of one buffer.
    struct Variable {
        const Operand* view;
        int next;  // of the same buffer
        int16_t value = -1;
        const Operation* writer = nullptr;  // the latest
    };

    static int bits_for(int64_t count) { return std::bit_width(uint64_t(count - 1)); }

    // A GPU has no integer division. With this multiplier in the low half and this shift in the
    // high one, (n + (n * multiplier >> 32)) >> shift is n / divisor for any n below 2^31.
    static int64_t reciprocal(int64_t divisor) {
        if (divisor > INT32_MAX) return 0;
        const int64_t shift = bits_for(divisor);
        return shift << 32 | ((((int64_t(1) << shift) - divisor) << 32) / divisor + 1);
    }

    int16_t add(const Step& step) { return code_.steps.push_back(step), code_.steps.size() - 1; }

    // Arrays with equal strides share them, and so the arithmetic for their addresses.
    int16_t add_axes(const Extents& values) {
        const auto end = values.begin() + code_.ndim;
        for (int16_t word : axes_) {
            if (std::equal(values.begin(), end, code_.words.begin() + word)) return word;
        }
        axes_.push_back(code_.words.size());
        code_.words.insert(code_.words.end(), values.begin(), end);
        return axes_.back();
    }

    int16_t point_at(const Operation& operation, const Operand& operand, bool reads, bool writes) {
        const Layout layout = operation.layout_of(operand);
        Memory* memory = operand.buffer->memory;
        code_.touches.push_back(
            {memory, {layout.start, layout.end()}, reads || layout.axis_count, writes});
        int64_t bits = operand.offset;
        for (int64_t stride : operand.strides) bits |= stride;
        code_.suits_device &= bits % std::min(operand.size, 8) == 0;
        code_.pointers.push_back(
            {memory, operand.offset, operation.is_pointwise(operand) ? operand.strides[0] : 0});
        return code_.pointers.size() - 1;
    }

    Variable& variable_of(const Operand& operand) {
        Buffer& buffer = *operand.buffer;
        if (buffer.compiled_in != number_) buffer.compiled_in = number_, buffer.variable = -1;
        for (int at = buffer.variable; at >= 0; at = variables_[at].next) {
            if (variables_[at].view->is_same_view(operand)) return variables_[at];
        }
        return variables_.emplace_back(&operand, std::exchange(buffer.variable, variables_.size()));
    }

    Step load(const Operand& operand) {
        return {.code = Code::Load,
                .size = int16_t(operand.size),
                .pointer = point_at(*operation_, operand, true, false),
                .word = operand.strides == Extents{} ? int16_t(-1) : add_axes(operand.strides)};
    }

    int16_t call(Step step, const Loop& loop) {
        const int watched = loop.may_warn && !operation_->is_repeat ? operation_->site->watched : 0;
        code_.suits_device &= !(watched & FE_UNDERFLOW);  // no value shows that
        step.loop = &loop;
        step.size = loop.result_size();
        step.warns = watched;
        if (watched) {
            const char* name = step.code == Code::Reduce ? "reduce" : loop.name.c_str();
            code_.alarms.push_back({operation_->site, name});
        }
        return add(step);
    }

    int16_t convert(int16_t value, const Loop* cast) {
        return cast ? call({.code = Code::Call, .inputs = {value, -1, -1}}, *cast) : value;
    }

    int16_t read(const Operand& operand) {
        if (!operand.buffer) {
            const int16_t word = code_.words.size();
            code_.words.resize(word + divide_up(operand.size, 8));
            std::memcpy(&code_.words[word], operand.constant, operand.size);
            return add({.code = Code::Constant, .size = int16_t(operand.size), .word = word});
        }
        Variable& variable = variable_of(operand);
        if (variable.value < 0) variable.value = add(load(operand));
        return convert(variable.value, operand.cast);
    }

    void write(int16_t value) {
        Variable& variable = variable_of(operation_->out);
        variable.value = convert(value, operation_->out.cast);
        variable.writer = operation_;
    }

    // It counts down, since the CPUs' compiler marks the same scratch space and counts up.
    static inline uint64_t kernels_ = 0;

    DeviceCode& code_;
    const Plan& plan_;
    const uint64_t number_ = --kernels_;
    const Operation* operation_ = nullptr;
    int64_t box_size_ = 1;
    std::vector<Variable> variables_;
    std::vector<int16_t> axes_;
};

}  // namespace

DeviceCode::DeviceCode(const Fusion& fusion, std::span<const Operation> log, const Plan& plan)
    : ndim(fusion.first->ndim), has_teams(fusion.fixes_blocks), is_divisible(true) {
    steps.reserve(3 * fusion.operations.size());
    words.reserve(64 + fusion.operations.size());
    DeviceTranslator translator(*this, plan);
    translator.divide(fusion);
    for (uint32_t index : fusion.operations) translator.translate(log[index], plan.stays(index));
    translator.store();
}

void DeviceCode::set_boxes(int64_t boxes) {
    words[kBoxes] = boxes;
    groups = divide_up(boxes, 1 << (kGroupBits - words[kTeamBits]));
}

std::string DeviceCode::structure() const {
    static_assert(std::has_unique_object_representations_v<Step>);
    std::string bytes{char(ndim), char(has_teams), char(is_wide)};
    return bytes.append(reinterpret_cast<const char*>(steps.data()), steps.size() * sizeof(Step));
}

}  // namespace starloom::array
