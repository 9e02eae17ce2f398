// Finds, opens and closes the device.
#include "python/arrays/device.hpp"

#include "python/arrays/device_held.hpp"
#include "python/arrays/workers.hpp"
#include "python/session/session.hpp"

namespace starloom::arrays::device {
namespace {

using array::DeviceCode;

// Importing a GPU's library and starting its driver take a second or two.
constexpr double kWorkBeforeLookingNs = 0.25e9;
constexpr Seconds kTimeBeforeLooking(1.0);

void set_capacity() {
    copies.capacity = std::min(state.capacity, state.allowance);
    array::Plan::repeats_inexact = !copies.capacity;
}

void fetch_everything(bool drops) {
    if (!is_open || is_inside_task()) return;
    when_started([] { return copies.has_newer(); },
                 [&] {
                     queue.finish();
                     copies.fetch_all();
                     if (drops) copies.drop_all_current(), set_capacity();
                 });
}

void look_now() {
    work_to_go_ns = 0;
    state.looks_from = Clock::time_point();
}

void start_counting() {
    work_to_go_ns = kWorkBeforeLookingNs;
    state.looks_from.reset();
    state.has_asked = false;
    if (const char* choice = std::getenv("STARLOOM_ARRAY_DEVICE"); choice && *choice) look_now();
}

// After a fault it stays open, since reading an array that was lost must still raise.
void close() {
    auto reset = [] {
        state.capacity = 0;
        set_capacity();
        start_counting();
    };
    if (!is_open) return reset();
    when_started([] { return copies.has_newer(); },
                 [&] {
                     reset();
                     queue.finish();
                     copies.fetch_all();
                     copies.drop_all_current();
                     if (queue.driver) queue.driver.attr("close")();
                     if (!queue.fault.empty()) return;
                     state.programs.forget();
                     std::exchange(queue, {});
                     drop(state.traced_in);
                     is_open = has_held();  // another thread's, which will run on the CPUs
                 });
}

}  // namespace

void follow_runtime() {
    if (!state.looks_from) {
        state.looks_from =
            Clock::now() + std::chrono::duration_cast<Clock::duration>(kTimeBeforeLooking);
    }
    Session* active = Activation::active();
    const nb::handle session = active ? active->object() : nb::handle();
    if ((state.has_asked ? session.is(state.asked_for) : Clock::now() < *state.looks_from) ||
        is_inside_task() || Activation::is_visiting() || log.messenger)
        return;
    state.allowance = nb::cast<size_t>(array_hook("device_allowance")(or_none(session)));
    state.asked_for = nb::borrow(session);
    state.has_asked = true;
    work_to_go_ns = 0;
    set_capacity();
}

bool is_preferred() {
    return copies.capacity && (state.is_forced || queue.placement.is_on_device());
}

bool has(const Array& array) {
    const array::Buffer& buffer = array.storage->buffer;
    return is_preferred() && buffer.is_in_use() && !array.storage->lent_to &&
           int64_t(buffer.bytes) >= array::limits.tile / 2 * array.item_size;
}

void bind(nb::module_& module) {
    bind_queue(module);
    start_counting();
    array::Memory::drop_copy = [](array::Memory& memory) {
        if (memory.copy->is_busy) return memory.copy->is_orphan = true, false;
        return copies.drop(memory), true;
    };
    auto def = [&](const char* name, auto function) { module.def(name, function, locked); };
    def("open_device", [](nb::object driver, size_t capacity, size_t largest_buffer,
                          double link_bytes_per_s, bool is_forced) {
        if (queue.driver) return false;
        if (link_bytes_per_s) queue.link.add(1e9 / link_bytes_per_s);
        queue.driver = std::move(driver);
        state.capacity = capacity;
        state.largest_buffer = largest_buffer;
        state.is_forced = is_forced;
        is_open = true;
        set_capacity();
        return true;
    });
    def("look_for_device", look_now);
    def("has_device", [] { return is_open && is_usable(); });
    def("multiply_on_device", multiply);
    def("device_lessons", [] {
        return nb::make_tuple(state.programs.take_samples(), queue.placement.gained() * 1e-9,
                              queue.link.samples > 1 ? 1e9 / queue.link.value : 0);
    });
    def("device_busy_s", [] { return queue.counts.busy_ns * 1e-9; });
    def("is_on_device", [](nb::handle array) { return as_lazy(array) && has(lazy(array)); });
    def("close_device", close);
    def("fetch_from_device", fetch_everything);
    def("device_counts", [] {
        const auto [launches, uploaded, downloaded, busy_ns] = queue.counts;
        return nb::make_tuple(launches, uploaded, downloaded);
    });
    def("set_most_narrow",
        [](int64_t most) { return std::exchange(DeviceCode::most_narrow, most); });
}

}  // namespace starloom::arrays::device
