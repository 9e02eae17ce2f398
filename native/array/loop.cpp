#include "array/loop.hpp"

#include <bit>
#include <cmath>
#include <functional>
#include <map>

#include "array/items.hpp"

namespace starloom::array {
namespace {

template <class T>
T& at(char* data, intptr_t step, intptr_t i) {
    return *reinterpret_cast<T*>(data + i * step);
}

// An output is either apart from each input or the very same memory, so `ivdep` holds.
template <int kSize>
STARLOOM_VECTORISED void choose(char** arguments, const intptr_t* count, const intptr_t* steps,
                                void*) {
    using Item = typename ItemOf<kSize>::Type;
    const intptr_t n = *count;
    const char* mask = arguments[0];
    constexpr intptr_t kRun = 128;
    if (kSize == 16 && steps[0] == 1 && steps[1] == 16 && steps[2] == 16 && steps[3] == 16) {
        using Half = ItemOf<8>::Type;
        const Half *yes = reinterpret_cast<Half*>(arguments[1]),
                   *no = reinterpret_cast<Half*>(arguments[2]);
        Half* out = reinterpret_cast<Half*>(arguments[3]);
        for (intptr_t i = 0; i < n; i += kRun) {  // masks mostly have long runs
            const intptr_t count = std::min(kRun, n - i);
            uint8_t doubled[2 * kRun], any = 0;
            for (intptr_t k = 0; k < count; ++k)
                any |= doubled[2 * k] = doubled[2 * k + 1] = mask[i + k];
            if (!any && out == no) continue;
#pragma GCC ivdep
            for (intptr_t k = 0; k < 2 * count; ++k) {
                const Half a = yes[2 * i + k], b = no[2 * i + k];
                out[2 * i + k] = doubled[k] ? a : b;
            }
        }
        return;
    }
    if (kSize > 8 || steps[0] != 1 || steps[3] != kSize || (steps[1] && steps[1] != kSize) ||
        (steps[2] && steps[2] != kSize)) {
        const char *yes = arguments[1], *no = arguments[2];
        char* out = arguments[3];
        const intptr_t step[] = {steps[0], steps[1], steps[2], steps[3]};
        for (intptr_t i = 0; i < n;
             ++i, mask += step[0], yes += step[1], no += step[2], out += step[3]) {
            const char* const choices[] = {no, yes};  // a branch would often be mispredicted
            *reinterpret_cast<Item*>(out) = *reinterpret_cast<const Item*>(choices[*mask != 0]);
        }
        return;
    }
    const Item *yes = reinterpret_cast<Item*>(arguments[1]),
               *no = reinterpret_cast<Item*>(arguments[2]);
    Item* out = reinterpret_cast<Item*>(arguments[3]);
    const Item first_yes = *yes, first_no = *no;
    // An assignment through a mask need not touch the memory where the mask is false.
    if (out == no && steps[2] && !*mask && !std::memcmp(mask, mask + 1, n - 1)) return;
#define STARLOOM_CHOOSE(if_true, if_false)                  \
    _Pragma("GCC ivdep") for (intptr_t i = 0; i < n; ++i) { \
        const Item a = if_true, b = if_false;               \
        out[i] = mask[i] ? a : b;                           \
    }
    if (steps[1] && steps[2]) {
        STARLOOM_CHOOSE(yes[i], no[i])
    } else if (steps[1]) {
        STARLOOM_CHOOSE(yes[i], first_no)
    } else if (steps[2]) {
        STARLOOM_CHOOSE(first_yes, no[i])
    } else {
        STARLOOM_CHOOSE(first_yes, first_no)
    }
#undef STARLOOM_CHOOSE
}

STARLOOM_VECTORISED void count_true(char** arguments, const intptr_t* count, const intptr_t* steps,
                                    void*) {
    const char* mask = arguments[1];
    if (steps[0] || steps[1] != 1) {
        for (intptr_t i = 0; i < *count; ++i)
            at<int64_t>(arguments[0], steps[0], i) += mask[i * steps[1]] != 0;
        return;
    }
    uint16_t total = 0;  // a block is shorter than this can count
    for (intptr_t i = 0, n = *count; i < n; ++i) total += mask[i] != 0;
    at<int64_t>(arguments[0], 0, 0) += total;
}

template <class From, class To, class Operation>
STARLOOM_VECTORISED void unary(char** arguments, const intptr_t* count, const intptr_t* steps,
                               void*) {
    const intptr_t n = *count;
    if (steps[0] != sizeof(From) || steps[1] != sizeof(To)) {
        for (intptr_t i = 0; i < n; ++i)
            at<To>(arguments[1], steps[1], i) = Operation()(at<From>(arguments[0], steps[0], i));
        return;
    }
    const From* in = reinterpret_cast<From*>(arguments[0]);
    To* out = reinterpret_cast<To*>(arguments[1]);
#pragma GCC ivdep
    for (intptr_t i = 0; i < n; ++i) out[i] = Operation()(in[i]);
}

template <class T, class Operation>
STARLOOM_VECTORISED void binary(char** arguments, const intptr_t* count, const intptr_t* steps,
                                void*) {
    constexpr intptr_t kStep = sizeof(T);
    const intptr_t n = *count;
    const T *a = reinterpret_cast<T*>(arguments[0]), *b = reinterpret_cast<T*>(arguments[1]);
    T* out = reinterpret_cast<T*>(arguments[2]);
    const Operation operation;
    if (steps[2] == kStep && steps[0] == kStep && steps[1] == kStep) {
        // A store that crosses cache lines costs double, and NumPy's arrays seldom start on one.
        const intptr_t head = n < 1024 ? 0 : (-reinterpret_cast<uintptr_t>(out) % 64) / kStep;
#pragma GCC unroll 1
        for (intptr_t i = 0; i < head; ++i) out[i] = operation(a[i], b[i]);
#pragma GCC ivdep
        for (intptr_t i = head; i < n; ++i) out[i] = operation(a[i], b[i]);
    } else if (const T first = *a; steps[2] == kStep && !steps[0] && steps[1] == kStep) {
#pragma GCC ivdep
        for (intptr_t i = 0; i < n; ++i) out[i] = operation(first, b[i]);
    } else if (const T second = *b; steps[2] == kStep && steps[0] == kStep && !steps[1]) {
#pragma GCC ivdep
        for (intptr_t i = 0; i < n; ++i) out[i] = operation(a[i], second);
    } else {
        char *x = arguments[0], *y = arguments[1], *z = arguments[2];
        const intptr_t dx = steps[0], dy = steps[1], dz = steps[2];
        for (intptr_t i = 0; i < n; ++i)
            at<T>(z, dz, i) = operation(at<T>(x, dx, i), at<T>(y, dy, i));
    }
}

// The order of its additions is fixed, and their runs are no longer than NumPy's.
template <class T>
STARLOOM_VECTORISED void add_or_sum(char** arguments, const intptr_t* count, const intptr_t* steps,
                                    void*) {
    constexpr intptr_t kLanes = 16, kRun = 16 * kLanes;
    if (steps[0] || steps[2] || arguments[0] != arguments[2] || steps[1] != sizeof(T))
        return binary<T, std::plus<>>(arguments, count, steps, nullptr);
    // GCC keeps a vector in memory if it is wider than the registers.
    using Vector [[gnu::vector_size(32), gnu::aligned(sizeof(T)), gnu::may_alias]] = T;
    constexpr int kVectors = kLanes * sizeof(T) / 32;
    const T* in = reinterpret_cast<T*>(arguments[1]);
    const intptr_t n = *count, whole = n - n % kLanes;
    Vector total[kVectors], run[kVectors];
    for (int v = 0; v < kVectors; ++v) total[v] = -Vector{};
    for (intptr_t start = 0; start < whole; start += kRun) {
        for (int v = 0; v < kVectors; ++v) run[v] = -Vector{};
        for (intptr_t i = start, end = std::min(start + kRun, whole); i < end; i += kLanes) {
            for (int v = 0; v < kVectors; ++v) run[v] += reinterpret_cast<const Vector*>(in + i)[v];
        }
        for (int v = 0; v < kVectors; ++v) total[v] += run[v];
    }
    T sums[kLanes], rest = -0.0;
    std::memcpy(sums, &total, sizeof sums);
#pragma GCC unroll 4
    for (int half = kLanes / 2; half; half /= 2) {
        for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    for (intptr_t i = whole; i < n; ++i) rest += in[i];
    at<T>(arguments[0], 0, 0) += sums[0] + rest;
}

// NumPy's loop clears the floating-point flags, which keeps the next row from being fetched early.
template <class T, bool kIsMaximum>
STARLOOM_VECTORISED void extreme(char** arguments, const intptr_t* count, const intptr_t* steps,
                                 void* data) {
    using Vector [[gnu::vector_size(32), gnu::aligned(sizeof(T)), gnu::may_alias]] = T;
    constexpr intptr_t kVectors = 4, kWidth = 32 / sizeof(T), kLanes = kVectors * kWidth;
    const intptr_t n = *count;
    const auto& numpys = *static_cast<const Loop*>(data);
    if (steps[0] || steps[2] || arguments[0] != arguments[2] || steps[1] != sizeof(T) || n < kLanes)
        return numpys.numpys_function(arguments, count, steps, numpys.numpys_data);
    const T* in = reinterpret_cast<T*>(arguments[1]);
    T& result = at<T>(arguments[0], 0, 0);
    Vector best[kVectors];
    auto is_nan = Vector{} != Vector{};
    for (int v = 0; v < kVectors; ++v) best[v] = reinterpret_cast<const Vector*>(in)[v];
    for (intptr_t i = 0; i < n; i += kLanes) {
        for (int v = 0; v < kVectors; ++v) {
            const Vector x = reinterpret_cast<const Vector*>(in + std::min(i, n - kLanes))[v];
            best[v] = kIsMaximum ? best[v] > x ? best[v] : x : best[v] < x ? best[v] : x;
            is_nan |= x != x;
        }
    }
    for (int v = 1; v < kVectors; ++v)
        best[0] = kIsMaximum          ? best[0] > best[v] ? best[0] : best[v]
                  : best[0] < best[v] ? best[0]
                                      : best[v];
    T found = result;
    bool has_nan = std::isnan(found);
    for (int i = 0; i < kWidth; ++i) {
        found = kIsMaximum ? std::max(found, best[0][i]) : std::min(found, best[0][i]);
        has_nan |= is_nan[i] != 0;
    }
    // Which NaN or which zero wins is NumPy's to say.
    has_nan || found == 0 ? numpys.numpys_function(arguments, count, steps, numpys.numpys_data)
                          : void(result = found);
}

struct Square {
    auto operator()(auto x) const { return x * x; }
};
struct Root {
    auto operator()(auto x) const { return std::sqrt(x); }
};
struct Magnitude {
    auto operator()(auto x) const { return std::abs(x); }
};
// NumPy's rule. In a periodic box most values are already inside, and need no division.
struct Remainder {
    template <class T>
    T operator()(T a, T b) const {
        if (std::isgreater(a, T(0)) && std::isless(a, b)) return a;
        const T rest = std::fmod(a, b);
        if (b == 0) return rest;
        if (rest == 0) return std::copysign(T(0), b);
        return std::isless(b, T(0)) != std::isless(rest, T(0)) ? rest + b : rest;
    }
};
struct IsTrue {
    bool operator()(uint8_t x) const { return x != 0; }
};

using Functions = std::map<std::pair<std::string, std::string>, Loop::Function>;

template <class T>
void add_arithmetic(Functions& functions, char type) {
    const std::string one = {type, '-', '>', type}, two = type + one;
    functions[{"add", two}] = add_or_sum<T>;
    functions[{"subtract", two}] = binary<T, std::minus<>>;
    functions[{"multiply", two}] = binary<T, std::multiplies<>>;
    functions[{"divide", two}] = binary<T, std::divides<>>;
    functions[{"minimum", two}] = extreme<T, false>;
    functions[{"maximum", two}] = extreme<T, true>;
    functions[{"remainder", two}] = binary<T, Remainder>;
    functions[{"negative", one}] = unary<T, T, std::negate<>>;
    functions[{"square", one}] = unary<T, T, Square>;
    functions[{"sqrt", one}] = unary<T, T, Root>;
    functions[{"absolute", one}] = unary<T, T, Magnitude>;
    functions[{"cast", std::string("?->") + type}] = unary<uint8_t, T, IsTrue>;
}

}  // namespace

const Loop& where_loop(int item_size) {
    static const auto& loops = *[] {
        auto* made = new std::map<int, Loop>;
        for (uint8_t size = 1; size <= kLargestItem; size *= 2) {
            Loop& loop = (*made)[size];
            loop = {.inputs = 3, .sizes = {1, size, size, size}, .name = "where", .id = size};
            if (size == 4 || size == 8)
                loop.vector = {.step = {.kind = Step::Kind::Select}, .width = size};
            loop.function = with_item_size(size, []<int kSize>() { return &choose<kSize>; });
        }
        return made;
    }();
    return loops.at(item_size);
}

const Loop& count_loop() {
    static const Loop& loop =
        *new Loop{.function = count_true, .inputs = 2, .sizes = {8, 1, 8}, .name = "count_nonzero"};
    return loop;
}

Loop::Function faster_function(const std::string& name, const std::string& types) {
    static const Functions& functions = *[] {
        auto* made = new Functions;
        add_arithmetic<double>(*made, 'd');
        add_arithmetic<float>(*made, 'f');
        (*made)[{"cast", "f->d"}] = unary<float, double, std::identity>;
        (*made)[{"cast", "d->f"}] = unary<double, float, std::identity>;
        (*made)[{"cast", "l->d"}] = unary<long, double, std::identity>;
        (*made)[{"cast", "?->l"}] = unary<uint8_t, long, IsTrue>;
        return made;
    }();
    const auto found = functions.find({name, types});
    return found == functions.end() ? nullptr : found->second;
}

}  // namespace starloom::array
