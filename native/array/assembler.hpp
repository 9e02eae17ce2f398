// The loops round a chain's steps and the choice of its registers, for any set of vector
// instructions.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "array/x86.hpp"

namespace starloom::array {

class Assembler {
  public:
    std::vector<uint8_t> assemble(int operands) {
        const auto lanes = uint8_t(vector_bytes_ / width_);
        emit({0xf3, 0x0f, 0x1e, 0xfa});  // endbr64
        begin();
        choose_resident();
        for (size_t i = 0; i < resident_.size(); ++i) with_number(0x50, kSaved[i]);  // push
        emit({0x49, 0x89, 0xf3});                                                    // mov r11, rsi
        emit({0x49, 0x83, 0xe3, uint8_t(-lanes)});  // and r11, -lanes
        const size_t row = code_.size();
        for (size_t i = 0; i < resident_.size(); ++i) load_address(kSaved[i], resident_[i]);
        emit({0x45, 0x31, 0xd2});           // xor r10d, r10d
        emit({0x4d, 0x85, 0xdb});           // test r11, r11
        const size_t to_rest = jump(0x84);  // jz
        const size_t vector = code_.size();
        body(false);
        emit({0x49, 0x83, 0xc2, lanes});  // add r10, lanes
        emit({0x4d, 0x39, 0xda});         // cmp r10, r11
        aim(jump(0x82), vector);          // jb
        const size_t rest = code_.size();
        aim(to_rest, rest);
        emit({0x49, 0x39, 0xf2});           // cmp r10, rsi
        const size_t to_next = jump(0x83);  // jae
        body(true);
        emit({0x49, 0x83, 0xc2, uint8_t(lanes_at_end_)});  // add r10, lanes
        go_to(rest);
        aim(to_next, code_.size());
        emit({0x48, 0xff, 0xca});          // dec rdx
        const size_t to_end = jump(0x84);  // jz
        for (int i = 0; i < operands; ++i) {
            emit({0x48, 0x8b, 0x87}), emit32(i * sizeof(Row) + 8);  // mov rax, [rdi + stride]
            emit({0x48, 0x01, 0x87}), emit32(i * sizeof(Row));      // add [rdi + first], rax
        }
        go_to(row);
        aim(to_end, code_.size());
        for (size_t i = resident_.size(); i-- > 0;) with_number(0x58, kSaved[i]);  // pop
        emit({0xc5, 0xf8, 0x77, 0xc3});  // vzeroupper, ret
        return std::move(code_);
    }

  protected:
    // The general registers are the function's arguments in turn, and then three of its own.
    enum General { kRax = 0, kSpills = 1, kOperands = 7, kConstants = 9, kColumn = 10 };

    // A vector register, or an address.
    struct Place {
        int number;
        bool is_memory = false;
        int scale = 0;  // of the column, which is added to the address
        int32_t offset = 0;
    };

    // What is left of a row after its whole vectors is done `lanes_at_end` at a time.
    Assembler(std::span<const Step> steps, int width, int vector_bytes, int registers,
              int lanes_at_end)
        : width_(width),
          steps_(steps),
          vector_bytes_(vector_bytes),
          lanes_at_end_(lanes_at_end),
          holders_(registers) {}
    ~Assembler() = default;

    virtual void begin() {}
    virtual void move(Opcode opcode, int reg, Place place) = 0;  // of a whole vector
    virtual void load(const Step& step, int to, Place from) = 0;
    virtual void store(const Step& step, int from, Place to) = 0;
    virtual void compute(const Step& step, int to, const int* in) = 0;

    void emit(std::initializer_list<uint8_t> bytes) { code_.insert(code_.end(), bytes); }

    void address(int reg, Place place) {
        const uint8_t field = (reg & 7) << 3, low = place.number & 7;
        if (!place.is_memory) return code_.push_back(0xc0 | field | low);
        const bool has_offset = place.offset || low == 5;  // rbp and r13 can't go without one
        code_.push_back((has_offset ? 0x80 : 0) | field | (place.scale ? 4 : low));
        if (place.scale)
            code_.push_back(std::countr_zero(unsigned(place.scale)) << 6 | (kColumn & 7) << 3 |
                            low);
        if (has_offset) emit32(place.offset);
    }

    Opcode by_width(Opcode wide, Opcode narrow) const { return width_ == 8 ? wide : narrow; }
    Opcode of_floats(uint8_t byte) const { return {1, width_ == 8, byte}; }
    Opcode widening() const { return by_width({2, 1, 0x32}, {2, 1, 0x31}); }  // vpmovzxb
    void splat(int to, Place from) { move(by_width({2, 1, 0x19}, {2, 1, 0x18}), to, from); }

    const int width_;
    bool is_at_end_ = false;  // of a row

  private:
    static constexpr int kPrefetchBytes = 2048;  // the processor's own stops at the end of a page

    static constexpr int kSaved[] = {3, 14, 15, 12, 5, 13};  // rbx, and so on

    struct Held {
        int in_register = -1;
        int spill = -1;
        std::vector<int> uses;  // the next one is last
    };

    void emit32(uint32_t word) {
        for (int shift = 0; shift < 32; shift += 8) code_.push_back(word >> shift);
    }
    size_t jump(uint8_t condition) { return emit({0x0f, condition}), emit32(0), code_.size(); }
    void aim(size_t jump_end, size_t target) {
        const auto distance = int32_t(target - jump_end);
        std::memcpy(&code_[jump_end - 4], &distance, 4);
    }
    void go_to(size_t target) { emit({0xe9}), emit32(0), aim(code_.size(), target); }

    void with_number(uint8_t opcode, int reg) {
        emit({uint8_t(0x40 | reg >> 3), uint8_t(opcode | (reg & 7))});
    }
    void load_address(int reg, int slot) {  // mov reg, [rdi + first]
        emit({uint8_t(0x48 | reg >> 3 << 2), 0x8b, uint8_t(0x87 | (reg & 7) << 3)});
        emit32(slot * sizeof(Row));
    }

    // Stores come first, since a processor may hold back all loads until it knows their addresses.
    void choose_resident() {
        for (Step::Kind kind : {Step::Kind::Store, Step::Kind::Load}) {
            for (const Step& step : steps_) {
                if (step.kind == kind && !(step.flags & Step::kSplat) &&
                    resident_.size() < std::size(kSaved))
                    resident_.push_back(step.slot);
            }
        }
    }

    Place element(const Step& step) {
        const size_t at = std::ranges::find(resident_, step.slot) - resident_.begin();
        const int base = at < resident_.size() ? kSaved[at] : kRax;
        if (base == kRax) load_address(kRax, step.slot);
        const int scale = step.flags & Step::kSplat ? 0 : step.flags & Step::kTruth ? 1 : width_;
        if (step.flags & Step::kFar && scale > 1 && !is_at_end_)  // prefetcht1
            emit({uint8_t(0x42 | base >> 3), 0x0f, 0x18}),
                address(2, {base, true, scale, kPrefetchBytes});
        return {base, true, scale};
    }

    // If none is free, it takes the one that is needed last.
    int take_register(int step) {
        auto holder = std::ranges::find(holders_, -1);
        if (holder == holders_.end()) {
            holder = std::ranges::max_element(holders_, {},
                                              [&](int each) { return held_[each].uses.back(); });
            Held& victim = held_[*holder];
            if (victim.spill < 0 && steps_[*holder].kind != Step::Kind::Constant) {
                victim.spill = spills_++ * vector_bytes_;
                move(of_floats(0x11), victim.in_register, {kSpills, true, 0, victim.spill});
            }
            victim.in_register = -1;
        }
        *holder = step;
        return held_[step].in_register = holder - holders_.begin();
    }

    int fetch(int step) {
        if (held_[step].in_register >= 0) return held_[step].in_register;
        const int to = take_register(step);
        if (steps_[step].kind == Step::Kind::Constant) {
            splat(to, {kConstants, true, 0, steps_[step].slot * 8});
        } else {
            move(of_floats(0x10), to, {kSpills, true, 0, held_[step].spill});
        }
        return to;
    }

    void release_if_dead(int step) {
        Held& held = held_[step];
        if (held.uses.empty() && held.in_register >= 0)
            holders_[std::exchange(held.in_register, -1)] = -1;
    }

    void body(bool is_at_end) {
        is_at_end_ = is_at_end;
        held_.assign(steps_.size(), {});
        std::ranges::fill(holders_, -1);
        spills_ = 0;
        for (int i = steps_.size(); i-- > 0;) {
            for (int input : steps_[i].inputs) {
                if (input >= 0) held_[input].uses.push_back(i);
            }
        }
        for (int i = 0; i < int(steps_.size()); ++i) {
            const Step& step = steps_[i];
            if (step.kind == Step::Kind::Constant) continue;
            int in[3], count = 0;
            for (; count < 3 && step.inputs[count] >= 0; ++count)
                in[count] = fetch(step.inputs[count]);
            for (int k = 0; k < count; ++k) held_[step.inputs[k]].uses.pop_back();
            for (int k = 0; k < count; ++k) release_if_dead(step.inputs[k]);
            if (step.kind == Step::Kind::Store) {
                store(step, in[0], element(step));
            } else {
                const int to = take_register(i);
                step.kind == Step::Kind::Load ? load(step, to, element(step))
                                              : compute(step, to, in);
                release_if_dead(i);
            }
        }
    }

    const std::span<const Step> steps_;
    const int vector_bytes_, lanes_at_end_;
    std::vector<uint8_t> code_;
    std::vector<int> resident_;  // the operands whose rows' addresses stay in `kSaved`
    std::vector<Held> held_;     // by step
    std::vector<int> holders_;   // by register
    int spills_ = 0;
};

}  // namespace starloom::array
