#include "array/repeats.hpp"

#include "array/exceptions.hpp"
#include "array/items.hpp"
#include "array/operation.hpp"

namespace starloom::array {

int call_sparing_repeats(const Loop& loop, char* const* arguments, intptr_t count,
                         const intptr_t* steps) {
    const intptr_t stretch = divide_up(limits.block, 32);  // elements that are compared together
    const int total = loop.inputs + loop.outputs;
    auto is_repeated = [&](intptr_t at) {
        for (int i = 0; i < loop.inputs; ++i) {
            const char* first = arguments[i] + at * steps[i];
            if (std::memcmp(first, first + steps[i], stretch * steps[i])) return false;
        }
        return true;
    };
    int raised = 0;
    auto call = [&](intptr_t begin, intptr_t end) {
        char* part[kMostLoopArguments];
        for (int i = 0; i < total; ++i) part[i] = arguments[i] + begin * steps[i];
        if (const intptr_t length = end - begin) loop.function(part, &length, steps, loop.data);
        raised |= take_exceptions();  // the next call may clear the flags
    };

    intptr_t done = 0;
    for (intptr_t at = 0; at + stretch < count; at += stretch) {
        const intptr_t first = at;
        while (at + stretch < count && is_repeated(at)) at += stretch;
        if (at == first) continue;
        call(done, first + 1);
        for (int i = loop.inputs; i < total; ++i) {
            char* result = arguments[i] + first * steps[i];
            const int64_t step = steps[i], nowhere = 0, length = at - first;
            copy_box(result + step, &step, result, &nowhere, &length, 1, step);
        }
        done = at + 1;
    }
    call(done, count);
    return raised;
}

}  // namespace starloom::array
