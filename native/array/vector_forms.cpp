// Which of NumPy's loops are single vector instructions.
#include <bit>
#include <map>

#include "array/x86.hpp"

namespace starloom::array {
namespace {

using Forms = std::map<std::string, VectorForm>;
using Second = VectorForm::Second;

class FormsOfType {
  public:
    FormsOfType(Forms& forms, char type, uint8_t width)
        : forms_(forms), type_(type), width_(width) {}

    void add_floats() {
        const uint8_t prefix = width_ == 8;
        const uint64_t sign = uint64_t{1} << (8 * width_ - 1);
        const uint64_t one = prefix ? std::bit_cast<uint64_t>(1.0) : std::bit_cast<uint32_t>(1.0f);
        const Opcode multiply{1, prefix, kMultiplyByte}, divide{1, prefix, kDivideByte};
        const Opcode compare{1, prefix, 0xc2};
        binary("add", {1, prefix, 0x58});
        binary("subtract", {1, prefix, 0x5c});
        binary("multiply", multiply);
        binary("divide", divide);
        binary("minimum", {1, prefix, 0x5d}).step.kind = Step::Kind::Extreme;
        binary("maximum", {1, prefix, 0x5f}).step.kind = Step::Kind::Extreme;
        add("sqrt", "T->T", Step::Kind::Unary, {1, prefix, 0x51});
        with_second("square", "T->T", multiply, Second::Same);
        with_second("reciprocal", "T->T", divide, Second::ConstantFirst, one);
        with_second("negative", "T->T", kXor, Second::Constant, sign);
        with_second("absolute", "T->T", kAnd, Second::Constant, sign - 1);
        with_second("cast", "?->T", kAnd, Second::Constant, one);
        int mode = 8;
        for (const char* name : {"rint", "floor", "ceil", "trunc"})
            add(name, "T->T", Step::Kind::Unary, {3, 1, uint8_t(8 + prefix)}, mode++);
        add("isnan", "T->?", Step::Kind::Compare, compare, 3).second = Second::Same;
        comparisons(compare, {0x00, 0x04, 0x11, 0x12, 0x1e, 0x1d});  // the quiet ones
    }

    void add_integers() {
        const bool is_wide = width_ == 8;
        binary("add", {1, 1, uint8_t(is_wide ? 0xd4 : 0xfe)});
        binary("subtract", {1, 1, uint8_t(is_wide ? 0xfb : 0xfa)});
        const int least_bytes = is_wide ? 64 : 32;
        binary("multiply", {2, 1, 0x40}).least_bytes = least_bytes;
        binary("minimum", {2, 1, 0x39}).least_bytes = least_bytes;
        binary("maximum", {2, 1, 0x3d}).least_bytes = least_bytes;
        binary("bitwise_and", kAnd);
        binary("bitwise_or", kOr);
        binary("bitwise_xor", kXor);
        with_second("square", "T->T", {2, 1, 0x40}, Second::Same).least_bytes = least_bytes;
        with_second("cast", "?->T", kAnd, Second::Constant, 1);
        comparisons(kCompareIntegers,
                    {kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual});
        if (is_wide) add("cast", "T->d", Step::Kind::Unary, {1, 2, 0xe6}).least_bytes = 64;
    }

    void add_truths() {
        for (const char* name : {"logical_and", "bitwise_and", "multiply"}) binary(name, kAnd);
        for (const char* name : {"logical_or", "bitwise_or", "add"}) binary(name, kOr);
        for (const char* name : {"logical_xor", "bitwise_xor"}) binary(name, kXor);
        for (const char* name : {"logical_not", "invert"})
            with_second(name, "T->T", kXor, Second::Constant, ~uint64_t{0});
    }

  private:
    VectorForm& add(std::string name, std::string types, Step::Kind kind, Opcode opcode,
                    int immediate = -1) {
        for (char& each : types) each = each == 'T' ? type_ : each;
        const Step step{.kind = kind,
                        .opcode = opcode,
                        .flags = uint8_t(immediate < 0 ? 0 : Step::kHasImmediate),
                        .immediate = uint8_t(immediate)};
        return forms_[name + types] = {.step = step, .width = width_};
    }
    VectorForm& binary(const char* name, Opcode opcode) {
        return add(name, "TT->T", Step::Kind::Binary, opcode);
    }
    VectorForm& with_second(const char* name, const char* types, Opcode opcode, Second second,
                            uint64_t constant = 0) {
        VectorForm& form = add(name, types, Step::Kind::Binary, opcode);
        form.second = second;
        form.constant = constant;
        return form;
    }
    void comparisons(Opcode opcode, std::initializer_list<int> predicates) {
        const int* predicate = predicates.begin();
        for (auto name : {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
            add(name, "TT->?", Step::Kind::Compare, opcode, *predicate++);
    }

    Forms& forms_;
    const char type_;
    const uint8_t width_;
};

}  // namespace

VectorForm vector_form(const std::string& name, const std::string& types) {
    static const Forms& forms = *[] {
        auto* made = new Forms;
        FormsOfType(*made, 'd', 8).add_floats();
        FormsOfType(*made, 'f', 4).add_floats();
        FormsOfType(*made, 'l', sizeof(long)).add_integers();
        FormsOfType(*made, 'i', 4).add_integers();
        FormsOfType(*made, '?', 0).add_truths();
        return made;
    }();
    const auto found = forms.find(name + types);
    return found == forms.end() ? VectorForm() : found->second;
}

}  // namespace starloom::array
