#include "array/rows.hpp"

#include <utility>
#include <vector>

#include "array/items.hpp"

namespace starloom::array {
namespace {

constexpr int64_t kShortestRowOfLoop = 8, kShortestRowOfCode = 3, kFewestRowsOfCode = 4;

ChainFunction make_function(const Loop& loop, unsigned splats) {
    std::vector<Step> steps;
    auto access = [&](Step::Kind kind, int16_t slot) {
        const int flags =
            (loop.sizes[slot] == 1) * Step::kTruth | (splats >> slot & 1) * Step::kSplat;
        return Step{.kind = kind, .flags = uint8_t(flags), .slot = slot};
    };
    Step step = loop.vector.step;
    for (int i = 0; i < loop.inputs; ++i)
        step.inputs[i] = i, steps.push_back(access(Step::Kind::Load, i));
    loop.vector.add_second(step, [&](uint64_t) {
        return steps.push_back({.kind = Step::Kind::Constant}), steps.size() - 1;
    });
    steps.push_back(step);
    steps.push_back(access(Step::Kind::Store, loop.inputs));
    steps.back().inputs[0] = steps.size() - 2;
    return function_for(steps, loop.vector.width, loop.inputs + 1);
}

// A call of the loop for each short row would cost more than its arithmetic.
bool run_as_code(const Loop& loop, char* const* first, LoopBox& box) {
    const int bytes = vector_bytes();
    if (box.ndim < 2 || !loop.vector.width || loop.vector.least_bytes > bytes ||
        box.inner().extent < kShortestRowOfCode ||
        box.axes[box.ndim - 2].extent < kFewestRowsOfCode)
        return false;
    unsigned splats = 0;
    for (int i = 0; i <= loop.inputs; ++i) {
        const int64_t stride = box.inner().strides[i];
        if (stride != loop.sizes[i] && (stride || i == loop.inputs)) return false;
        splats |= !stride << i;
    }
    ChainFunction& function = loop.for_rows[bytes == kVectorBytes][splats];
    if (!function && !(function = make_function(loop, splats))) return false;
    const int64_t columns = box.axes[--box.ndim].extent;
    const LoopBox::Axis& rows = box.axes[--box.ndim];
    box.for_each([&](const auto& at) {
        Row operands[kMostLoopArguments];
        for (int i = 0; i <= loop.inputs; ++i) operands[i] = {first[i] + at[i], rows.strides[i]};
        function(operands, columns, rows.extent, nullptr, last_lanes(columns, loop.vector.width),
                 &loop.vector.constant);
    });
    return true;
}

void run_by_rows(const Loop& loop, Loop::Function function, void* data, char* const* first,
                 LoopBox& box) {
    const LoopBox::Axis& row = box.axes[--box.ndim];
    box.for_each([&](const auto& at) {
        char* arguments[kMostLoopArguments];
        for (int i = 0; i <= loop.inputs; ++i) arguments[i] = first[i] + at[i];
        function(arguments, &row.extent, row.strides.data(), data);
    });
}

void run_through_buffer(const Loop& loop, char* const* first, LoopBox& box) {
    constexpr int64_t kAtOnce = 256;
    alignas(kLineBytes) char buffer[kAtOnce * kLargestItem];
    const LoopBox::Axis& row = box.axes[--box.ndim];
    const int out = loop.inputs;
    auto steps = row.strides;
    steps[out] = loop.result_size();
    box.for_each([&](const auto& at) {
        for (int64_t done = 0; done < row.extent; done += kAtOnce) {
            const int64_t count = std::min(kAtOnce, row.extent - done);
            char* arguments[kMostLoopArguments];
            for (int i = 0; i <= out; ++i) arguments[i] = first[i] + at[i] + done * row.strides[i];
            char* const target = std::exchange(arguments[out], buffer);
            loop.function(arguments, &count, steps.data(), loop.data);
            copy_box(target, &row.strides[out], buffer, &steps[out], &count, 1, steps[out]);
        }
    });
}

}  // namespace

void run_over(const Loop& loop, char* const* first, LoopBox box) {
    if (run_as_code(loop, first, box)) return;
    if (!box.ndim) box.add_outer_unit();
    if (box.inner().extent < kShortestRowOfLoop) box.put_longest_inside();
    if (loop.needs_packed_output && box.inner().strides[loop.inputs] != loop.result_size())
        return run_through_buffer(loop, first, box);
    run_by_rows(loop, loop.function, loop.data, first, box);
}

void reduce_over(const Loop& loop, char* result, char* input, LoopBox& box) {
    char* const first[] = {result, input, result};
    if (!box.ndim) box.add_outer_unit();
    // Rows with different results need not wait for each other.
    for (int d = box.ndim - 2; d >= 0 && box.inner().strides[0]; --d) {
        if (!box.axes[d].strides[0] || box.axes[d].extent < kFewestRowsOfCode) continue;
        std::rotate(box.axes + d, box.axes + d + 1, box.axes + box.ndim - 1);
        break;
    }
    if (!run_as_code(loop, first, box))
        run_by_rows(loop, loop.numpys_function, loop.numpys_data, first, box);
}

}  // namespace starloom::array
