// Products of matrices on the device. They are launched at once, and are not in the log.
#include <bit>

#include "python/arrays/device_held.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays::device {
namespace {

using array::DeviceCode;

// Stacks of matrices of one type, as `out = a @ b`. The words are what the driver's products take.
DeviceCode code_of_product(Array& a, Array& b, Array& out) {
    constexpr int64_t kSide = 64;  // of the part of the result that a group computes
    DeviceCode code;
    code.words = {0, out.shape[0], out.shape[1], out.shape[2], a.shape[2]};
    code.groups = out.shape[0] * array::divide_up(out.shape[1], kSide) *
                  array::divide_up(out.shape[2], kSide);
    for (Array* each : {&a, &b, &out}) {
        array::Memory* memory = each->storage->buffer.memory;
        const Layout layout = each->layout();
        code.pointers.push_back({memory, each->offset});
        code.touches.push_back({memory, {layout.start, layout.end()}, each != &out, each == &out});
        for (int d = 0; d < 3; ++d) code.words.push_back(each->strides()[d] / each->item_size);
    }
    return code;
}

}  // namespace

bool multiply(nb::handle left, nb::handle right, nb::handle result, double on_cpus_s) {
    for (nb::handle each : {left, right, result}) {
        if (!as_lazy(each) || lazy(each).ndim != 3) return false;
    }
    Array &a = lazy(left), &b = lazy(right), &out = lazy(result);
    if (!is_open || !is_usable() || is_inside_task()) return false;
    Line& line = current_line();
    const array::Demand demands[] = {{&a.storage->buffer, false}, {&b.storage->buffer, false}};
    while (demands[0].buffer->writes || demands[1].buffer->writes) flush({demands});
    for (const auto& [buffer, for_writing] : demands) {
        if (!buffer->memory || buffer->is_lost || buffer->split) return false;
        buffer->note_read();
    }
    if (!out.storage->buffer.memory) make_room_for_allocation(), allocate(out);

    uint64_t id = a.item_size;  // the proportions matter as much as the size does
    for (int64_t length : {out.shape[1], out.shape[2], a.shape[2]})
        id = (id + std::bit_width(uint64_t(length))) * 0x9e3779b97f4a7c15;
    Held held{std::make_unique<array::Launch>(),
              code_of_product(a, b, out),
              {},
              {id, &line, out.count * a.shape[2]},
              0,
              {out.storage->buffer.memory}};
    when_started({}, [&] {
        if (!is_usable()) return;
        if (look_up(held, {a.dtype()->type}))
            held.program->compiled = queue.driver.attr("compile_product")(a.item_size);
        if (!held.costs) return;
        held.costs->on_cpus = {on_cpus_s * 1e9, 1};
        const Copies::Needs needs = copies.needs_of(held.code.touches);
        await_compiler(held, needs);
        if (!is_preferred()) forecast(held);
        choose_side(held, needs);
    });
    if (!held.kernel) return false;

    bool has_started = false;
    when_started([&] { return needs_transfers(copies.needs_of(held.code.touches)); },
                 [&] {
                     if (!is_usable() || !held.kernel.is(held.program->kernel())) return;
                     held.on_cpus.traced_in = state.traced_in;
                     if (log.times_lines || state.traced_in) held.lines = {&line};
                     log.number(*held.launch);
                     has_started = launch_whole(held, copies.needs_of(held.code.touches));
                 });
    return has_started;
}

}  // namespace starloom::arrays::device
