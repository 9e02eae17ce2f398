// Steps as AVX-512 instructions. A mask covers the end of a row.
#pragma once

#include "array/assembler.hpp"

namespace starloom::array {

class Avx512Assembler final : public Assembler {
  public:
    Avx512Assembler(std::span<const Step> steps, int width)
        : Assembler(steps, width, 64, kSpare, 64 / width) {}

  private:
    static constexpr int kSpare = 31;
    enum Mask { kNoMask = 0, kLastLanes = 1, kSpareMask = 2 };

    struct Options {
        Mask mask = kNoMask;
        bool zeroes = false;     // the lanes outside the mask
        bool is_quiet = false;   // it sets no floating-point flag
        bool is_narrow = false;  // EVEX.W is clear, whatever the lanes
    };
    void evex(Opcode opcode, int reg, int second, Place place, Options options) {
        const int x = place.is_memory ? place.scale > 0 : place.number >> 4;
        const int high = (reg >> 3 & 1) << 7 | x << 6 | (place.number >> 3 & 1) << 5 | (reg & 16);
        const int is_wide = width_ == 8 && !options.is_narrow;
        emit({0x62, uint8_t((~high & 0xf0) | opcode.map),
              uint8_t(is_wide << 7 | (~second & 15) << 3 | 4 | opcode.prefix),
              uint8_t((options.zeroes && options.mask) << 7 | (options.is_quiet ? 0x10 : 0x40) |
                      (~second & 16) >> 1 | options.mask),
              opcode.byte});
        address(reg, place);
    }
    Mask mask() const { return is_at_end_ ? kLastLanes : kNoMask; }
    void spread_spare_mask(int to) { evex({2, 2, 0x38}, to, 0, {kSpareMask}, {}); }

    void begin() override { emit({0xc4, 0xc1, 0x78, 0x92, 0xc8}); }  // kmovw k1, r8d
    void move(Opcode opcode, int reg, Place place) override { evex(opcode, reg, 0, place, {}); }

    void load(const Step& step, int to, Place from) override {
        if (!(step.flags & Step::kTruth)) {
            return from.scale ? evex(of_floats(0x10), to, 0, from, {mask(), true})
                              : splat(to, from);
        }
        evex(from.scale ? widening() : Opcode{2, 1, 0x78}, to, 0, from,
             {from.scale ? mask() : kNoMask, true, false, true});
        evex({2, 1, 0x27}, kSpareMask, to, {to}, {});  // vptestm
        spread_spare_mask(to);
    }

    void store(const Step& step, int from, Place to) override {
        if (!(step.flags & Step::kTruth)) return evex(of_floats(0x11), from, 0, to, {mask()});
        evex(by_width({2, 1, 0x1f}, {2, 1, 0x1e}), kSpare, 0, {from}, {});  // vpabs
        evex(by_width({2, 2, 0x32}, {2, 2, 0x31}), kSpare, 0, to, {mask(), false, false, true});
    }

    void compute(const Step& step, int to, const int* in) override {
        const bool is_unary = step.kind == Step::Kind::Unary;
        const bool compares = step.kind == Step::Kind::Compare;
        if (step.kind == Step::Kind::Select) {
            evex({2, 2, 0x39}, kSpareMask, 0, {in[0]}, {});        // vpmov2m
            evex({2, 1, 0x64}, to, in[2], {in[1]}, {kSpareMask});  // vpblendm
        } else if (step.kind == Step::Kind::Extreme) {
            // The instruction gives its second input for a NaN.
            evex(of_floats(0xc2), kSpareMask, in[0], {in[0]}, {}), emit({3});
            evex(step.opcode, kSpare, in[0], {in[1]}, {.is_quiet = true});
            evex({2, 1, 0x64}, to, kSpare, {in[0]}, {kSpareMask});
        } else {
            evex(step.opcode, compares ? kSpareMask : to, is_unary ? 0 : in[0], {in[!is_unary]},
                 {mask(), !compares});
            if (step.flags & Step::kHasImmediate) emit({step.immediate});
            if (compares) spread_spare_mask(to);
        }
    }
};

}  // namespace starloom::array
