#include "array/x86.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

namespace starloom::array {
namespace {

constexpr size_t kMostFunctions = 4096;  // each takes a page or a few
constexpr int kRegisters = 31, kSpareRegister = 31;
constexpr int kPrefetchBytes = 2048;  // the processor's own fetching stops at the end of a page

// The general registers are the function's arguments in turn, and then three of its own.
enum General { kRax = 0, kSpills = 1, kOperands = 7, kConstants = 9, kColumn = 10 };
enum Mask { kNoMask = 0, kLastLanes = 1, kSpareMask = 2 };

// A vector register, or an address.
struct Place {
    int number;
    bool is_memory = false;
    int scale = 0;  // of the column, which is added to the address
    int32_t offset = 0;
};

class Assembler {
  public:
    Assembler(std::span<const Step> steps, int width) : steps_(steps), width_(width) {}

    std::vector<uint8_t> assemble(int operands) {
        const auto lanes = uint8_t(kVectorBytes / width_);
        emit({0xf3, 0x0f, 0x1e, 0xfa});             // endbr64
        emit({0xc4, 0xc1, 0x78, 0x92, 0xc8});       // kmovw k1, r8d
        emit({0x49, 0x89, 0xf3});                   // mov r11, rsi
        emit({0x49, 0x83, 0xe3, uint8_t(-lanes)});  // and r11, -lanes
        const size_t row = code_.size();
        emit({0x45, 0x31, 0xd2});           // xor r10d, r10d
        emit({0x4d, 0x85, 0xdb});           // test r11, r11
        const size_t to_rest = jump(0x84);  // jz
        const size_t vector = code_.size();
        body(kNoMask);
        emit({0x49, 0x83, 0xc2, lanes});  // add r10, lanes
        emit({0x4d, 0x39, 0xda});         // cmp r10, r11
        aim(jump(0x82), vector);          // jb
        aim(to_rest, code_.size());
        emit({0x49, 0x39, 0xf2});           // cmp r10, rsi
        const size_t to_next = jump(0x83);  // jae
        body(kLastLanes);
        aim(to_next, code_.size());
        emit({0x48, 0xff, 0xca});          // dec rdx
        const size_t to_end = jump(0x84);  // jz
        for (int i = 0; i < operands; ++i) {
            emit({0x48, 0x8b, 0x87}), emit32(i * sizeof(Row) + 8);  // mov rax, [rdi + stride]
            emit({0x48, 0x01, 0x87}), emit32(i * sizeof(Row));      // add [rdi + first], rax
        }
        emit({0xe9}), emit32(0), aim(code_.size(), row);  // jmp
        aim(to_end, code_.size());
        emit({0xc5, 0xf8, 0x77, 0xc3});  // vzeroupper, ret
        return std::move(code_);
    }

  private:
    struct Held {
        int in_register = -1;
        int spill = -1;
        std::vector<int> uses;  // the next one is last
    };

    void emit(std::initializer_list<uint8_t> bytes) { code_.insert(code_.end(), bytes); }
    void emit32(uint32_t word) {
        for (int shift = 0; shift < 32; shift += 8) code_.push_back(word >> shift);
    }
    size_t jump(uint8_t condition) { return emit({0x0f, condition}), emit32(0), code_.size(); }
    void aim(size_t jump_end, size_t target) {
        const auto distance = int32_t(target - jump_end);
        std::memcpy(&code_[jump_end - 4], &distance, 4);
    }

    void address(int reg, Place place) {
        const uint8_t field = (reg & 7) << 3, low = place.number & 7;
        if (!place.is_memory) return code_.push_back(0xc0 | field | low);
        code_.push_back((place.offset ? 0x80 : 0) | field | (place.scale ? 4 : low));
        if (place.scale)
            code_.push_back(std::countr_zero(unsigned(place.scale)) << 6 | (kColumn & 7) << 3 |
                            low);
        if (place.offset) emit32(place.offset);
    }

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
    Opcode by_width(Opcode wide, Opcode narrow) const { return width_ == 8 ? wide : narrow; }
    Opcode of_floats(uint8_t byte) const { return {1, width_ == 8, byte}; }
    void splat(int to, Place from) { evex(by_width({2, 1, 0x19}, {2, 1, 0x18}), to, 0, from, {}); }
    void spread_spare_mask(int to) { evex({2, 2, 0x38}, to, 0, {kSpareMask}, {}); }

    Place element(const Step& step, Mask mask) {
        emit({0x48, 0x8b, 0x87}), emit32(step.slot * sizeof(Row));  // mov rax, [rdi + first]
        const int scale = step.flags & Step::kSplat ? 0 : step.flags & Step::kTruth ? 1 : width_;
        if (step.flags & Step::kFar && scale > 1 && !mask)  // prefetcht1
            emit({0x42, 0x0f, 0x18}), address(2, {kRax, true, scale, kPrefetchBytes});
        return {kRax, true, scale};
    }

    void load(const Step& step, int to, Mask mask) {
        const Place from = element(step, mask);
        if (!(step.flags & Step::kTruth))
            return from.scale ? evex(of_floats(0x10), to, 0, from, {mask, true}) : splat(to, from);
        const Opcode widen = from.scale ? by_width({2, 1, 0x32}, {2, 1, 0x31}) : Opcode{2, 1, 0x78};
        evex(widen, to, 0, from, {from.scale ? mask : kNoMask, true, false, true});
        evex({2, 1, 0x27}, kSpareMask, to, {to}, {});  // vptestm
        spread_spare_mask(to);
    }

    void store(const Step& step, int from, Mask mask) {
        const Place to = element(step, mask);
        if (!(step.flags & Step::kTruth)) return evex(of_floats(0x11), from, 0, to, {mask});
        evex(by_width({2, 1, 0x1f}, {2, 1, 0x1e}), kSpareRegister, 0, {from}, {});  // vpabs
        evex(by_width({2, 2, 0x32}, {2, 2, 0x31}), kSpareRegister, 0, to,
             {mask, false, false, true});
    }

    void compute(const Step& step, int to, const int* in, Mask mask) {
        const bool is_unary = step.kind == Step::Kind::Unary;
        const bool compares = step.kind == Step::Kind::Compare;
        if (step.kind == Step::Kind::Select) {
            evex({2, 2, 0x39}, kSpareMask, 0, {in[0]}, {});        // vpmov2m
            evex({2, 1, 0x64}, to, in[2], {in[1]}, {kSpareMask});  // vpblendm
        } else if (step.kind ==
                   Step::Kind::Extreme) {  // the instruction gives its second for a NaN
            evex(of_floats(0xc2), kSpareMask, in[0], {in[0]}, {}), emit({3});
            evex(step.opcode, kSpareRegister, in[0], {in[1]}, {.is_quiet = true});
            evex({2, 1, 0x64}, to, kSpareRegister, {in[0]}, {kSpareMask});
        } else {
            evex(step.opcode, compares ? kSpareMask : to, is_unary ? 0 : in[0], {in[!is_unary]},
                 {mask, !compares});
            if (step.flags & Step::kHasImmediate) code_.push_back(step.immediate);
            if (compares) spread_spare_mask(to);
        }
    }

    // If none is free, it takes the one that is needed last.
    int take_register(int step) {
        int* holder = std::ranges::find(holders_, -1);
        if (holder == std::end(holders_)) {
            holder = std::ranges::max_element(holders_, {},
                                              [&](int each) { return held_[each].uses.back(); });
            Held& victim = held_[*holder];
            if (victim.spill < 0 && steps_[*holder].kind != Step::Kind::Constant) {
                victim.spill = spills_++ * kVectorBytes;
                evex(of_floats(0x11), victim.in_register, 0, {kSpills, true, 0, victim.spill}, {});
            }
            victim.in_register = -1;
        }
        *holder = step;
        return held_[step].in_register = holder - holders_;
    }

    int fetch(int step) {
        if (held_[step].in_register >= 0) return held_[step].in_register;
        const int to = take_register(step);
        if (steps_[step].kind == Step::Kind::Constant) {
            splat(to, {kConstants, true, 0, steps_[step].slot * 8});
        } else {
            evex(of_floats(0x10), to, 0, {kSpills, true, 0, held_[step].spill}, {});
        }
        return to;
    }

    void release_if_dead(int step) {
        Held& held = held_[step];
        if (held.uses.empty() && held.in_register >= 0)
            holders_[std::exchange(held.in_register, -1)] = -1;
    }

    void body(Mask mask) {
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
                store(step, in[0], mask);
            } else {
                const int to = take_register(i);
                step.kind == Step::Kind::Load ? load(step, to, mask) : compute(step, to, in, mask);
                release_if_dead(i);
            }
        }
    }

    const std::span<const Step> steps_;
    const int width_;
    std::vector<uint8_t> code_;
    std::vector<Held> held_;  // by step
    int holders_[kRegisters];
    int spills_ = 0;
};

// No page is ever both writable and executable. A system may refuse even so.
ChainFunction install(const std::vector<uint8_t>& code) {
    void* pages = mmap(nullptr, code.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    std::memcpy(pages, code.data(), code.size());
    if (mprotect(pages, code.size(), PROT_READ | PROT_EXEC) == 0)
        return reinterpret_cast<ChainFunction>(pages);
    munmap(pages, code.size());
    return nullptr;
}

}  // namespace

bool has_avx512() {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
#else
    return false;
#endif
}

ChainFunction function_for(std::span<const Step> steps, int width, int operands) {
    static_assert(std::has_unique_object_representations_v<Step>);
    static auto& known = *new std::unordered_map<std::string, ChainFunction>;
    std::string key(reinterpret_cast<const char*>(steps.data()), steps.size_bytes());
    key += char(width);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    if (known.size() >= kMostFunctions) return nullptr;
    return known[key] = install(Assembler(steps, width).assemble(operands));
}

}  // namespace starloom::array
