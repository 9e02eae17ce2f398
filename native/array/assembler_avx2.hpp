// Steps as AVX2 instructions, which mostly have the opcodes of AVX-512.
//
// At the end of a row each element fills a whole vector, so that no other lane can raise an
// exception.
#pragma once

#include "array/assembler.hpp"

namespace starloom::array {

class Avx2Assembler final : public Assembler {
  public:
    Avx2Assembler(std::span<const Step> steps, int width)
        : Assembler(steps, width, 32, kSpare, 1) {}

  private:
    static constexpr int kSpare = 14, kOtherSpare = 15;
    enum Length { kHalf, kWhole };

    void vex(Opcode opcode, int reg, int second, Place place, Length length = kWhole) {
        const int high = reg >> 3 << 7 | (place.scale > 0) << 6 | place.number >> 3 << 5;
        emit({0xc4, uint8_t((~high & 0xe0) | opcode.map),
              uint8_t((~second & 15) << 3 | length << 2 | opcode.prefix), opcode.byte});
        address(reg, place);
    }
    Opcode equal() const { return by_width({2, 1, 0x29}, {1, 1, 0x76}); }
    Opcode greater() const { return by_width({2, 1, 0x37}, {1, 1, 0x66}); }
    Place zero() { return vex(kXor, kSpare, kSpare, {kSpare}), Place{kSpare}; }
    void select(int to, int condition, int yes, int no) {
        vex(by_width({3, 1, 0x4b}, {3, 1, 0x4a}), to, no, {yes}), emit({uint8_t(condition << 4)});
    }

    void move(Opcode opcode, int reg, Place place) override { vex(opcode, reg, 0, place); }

    void load(const Step& step, int to, Place from) override {
        const bool is_one = is_at_end_ || !from.scale;
        if (!(step.flags & Step::kTruth))
            return is_one ? splat(to, from) : move(of_floats(0x10), to, from);
        if (is_one) move({2, 1, 0x78}, to, from);  // vpbroadcastb
        move(widening(), to, is_one ? Place{to} : from);
        vex(greater(), to, to, zero());
    }

    void store(const Step& step, int from, Place to) override {
        if (!(step.flags & Step::kTruth)) {
            return is_at_end_ ? vex(by_width({1, 3, 0x11}, {1, 2, 0x11}), from, 0, to, kHalf)
                              : move(of_floats(0x11), from, to);
        }
        constexpr Opcode kToWords{1, 1, 0x6b}, kToBytes{1, 1, 0x63};
        vex({3, 1, 0x39}, from, 0, {kSpare}), emit({1});  // vextracti128
        vex(kToWords, kSpare, from, {kSpare}, kHalf);
        if (width_ == 8) vex(kToWords, kSpare, kSpare, {kSpare}, kHalf);
        vex(kToBytes, kSpare, kSpare, {kSpare}, kHalf);
        vex({2, 1, 0x1c}, kSpare, 0, {kSpare}, kHalf);                              // vpabsb
        if (is_at_end_) return vex({3, 1, 0x14}, kSpare, 0, to, kHalf), emit({0});  // vpextrb
        vex(by_width({1, 1, 0x7e}, {1, 1, 0xd6}), kSpare, 0, to, kHalf);            // vmovd, vmovq
    }

    void compare_integers(int predicate, int to, const int* in) {
        const bool swaps = predicate == kLess || predicate == kGreaterEqual;
        vex(predicate == kEqual || predicate == kNotEqual ? equal() : greater(), to, in[swaps],
            {in[!swaps]});
        if (predicate == kNotEqual || predicate == kLessEqual || predicate == kGreaterEqual)
            vex(equal(), to, to, zero());
    }

    void compute(const Step& step, int to, const int* in) override {
        const bool is_unary = step.kind == Step::Kind::Unary;
        if (step.kind == Step::Kind::Select) {
            select(to, in[0], in[1], in[2]);
        } else if (step.kind == Step::Kind::Extreme) {
            // The instruction gives its second input for a NaN. It also raises "invalid", which
            // only makes the interpreter do the block again.
            vex(of_floats(0xc2), kOtherSpare, in[0], {in[0]}), emit({3});
            vex(step.opcode, kSpare, in[0], {in[1]});
            select(to, kOtherSpare, in[0], kSpare);
        } else if (step.opcode == kCompareIntegers) {
            compare_integers(step.immediate, to, in);
        } else {
            vex(step.opcode, to, is_unary ? 0 : in[0], {in[!is_unary]});
            if (step.flags & Step::kHasImmediate) emit({step.immediate});
        }
    }
};

}  // namespace starloom::array
