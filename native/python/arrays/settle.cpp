#include "python/arrays/settle.hpp"

#include <optional>

#include "exec/work.hpp"
#include "python/arrays/device.hpp"
#include "python/arrays/ranks/gathering.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/task_group.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays {
namespace {

using array::Demand;

constexpr int kMostInterruptions = 100;  // beyond that, the wait itself must be what fails

uint64_t window_start = 0;  // the last launch before the latest flush of a full log

bool is_recorded(const Demand& demand) {
    return demand.for_writing ? demand.buffer->uses : demand.buffer->writes;
}

// Other threads may record more while this one waits, so it looks again after each wait.
void finish(std::span<const Demand> demands, const char* cause) {
    const Clock::time_point start = log.times_lines ? Clock::now() : Clock::time_point();
    bool has_waited = false;
    for (;; has_waited = true) {
        if (std::ranges::any_of(demands, is_recorded)) {
            flush({demands}, true);
        } else if (const uint64_t launch = awaited_launch(demands)) {
            wait_through(launch);
        } else if (!device::is_open || !device::fetch(demands)) {
            break;
        }
    }
    if (!log.times_lines || !has_waited) return;
    Line::Delay& delay = current_line().delays[cause];
    ++delay.count;
    delay.wait_ns += nanoseconds(Clock::now()) - nanoseconds(start);
}

void require_kept(const array::Buffer& buffer) {
    if (!buffer.is_lost) return;
    set_out_of_memory("there was not enough memory to compute this array");
    throw nb::python_error();
}

void end_loan(Storage& storage) {
    const nb::object loan = nb::steal(std::exchange(storage.loan, nullptr));
    const nb::object session = nb::steal(std::exchange(storage.lent_to, nullptr));
}

}  // namespace

void settle_now(Array& array, bool for_writing, const char* cause) {
    if (ranks::is_split(array)) ranks::make_whole(array, cause);
    settle_here(array, for_writing, cause);
}

void settle_here(Array& array, bool for_writing, const char* cause) {
    array::Buffer& buffer = array.storage->buffer;
    reclaim(array);
    if (device::is_open && !for_writing && device::fetch_view(array)) return;
    const Demand demand{&buffer, for_writing};
    do {
        finish({&demand, 1}, cause);
        check_task_groups();
        report_warnings();
        require_kept(buffer);
        if (!buffer.memory && !is_recorded(demand)) {
            if (buffer.uses) return settle_here(array, true, cause);
            allocate(array);
        }
    } while (for_writing ? buffer.is_in_use() : buffer.is_unwritten());
}

void settle_without_fail(std::span<const Demand> demands, const char* cause) {
    std::optional<nb::python_error> first;
    for (int attempt = 0; attempt < kMostInterruptions; ++attempt) {
        try {
            finish(demands, cause);
            break;
        } catch (nb::python_error& error) {
            if (!first) first.emplace(std::move(error));
        }
    }
    if (first) throw std::move(*first);
    check_task_groups();
    for (const Demand& demand : demands) require_kept(*demand.buffer);
    report_warnings();
}

void settle_everything() {
    if (!log.operations().empty()) flush({.demands = {}, .keeps_recipes = false}, true);
    wait_through(log.last_launch());
    check_task_groups();
    report_warnings();
}

bool reclaim(Array& array) {
    Storage& storage = *array.storage;
    if (!storage.lent_to) return true;
    if (is_inside_task()) return false;
    const nb::object session = nb::borrow(storage.lent_to);
    // Ranks must make the same waits, whichever of their tasks have finished.
    if (is_routed(array) && !holds_some_data(array)) {
        array_hook("wait_for_tasks")(session, nb::borrow(storage.loan));
        return end_loan(storage), true;
    }
    auto is_unused = [&] { return storage.loan && Py_REFCNT(storage.loan) == 1; };
    if ((!is_unused() || holds_some_data(array)) && must_wait_for_tasks(array))
        array_hook("wait_for_tasks")(session, plain_view(array, storage.loan));
    if (is_unused() &&
        !holds_some_data(array)) {  // but a device may have the only current copy of some of it
        array_hook("wait_for_tasks")(session, nb::handle(storage.loan));
        if (is_unused()) end_loan(storage);
    }
    return true;
}

nb::object expose(Array& array, const char* cause) {
    settle(array, true, cause);
    return plain_view(array);
}

nb::object lend(Array& array, nb::handle session) {
    Storage& storage = *array.storage;
    if (storage.lent_to && storage.lent_to == session.ptr()) return plain_view(array, storage.loan);
    if (storage.lent_to && session && !is_inside_task()) {
        const nb::object loan = nb::borrow(storage.loan);
        array_hook("wait_for_tasks")(nb::handle(storage.lent_to), loan);
        end_loan(storage);
    }
    settle(array, true, "a task takes it");
    if (!session || storage.lent_to) return plain_view(array, storage.loan);

    intptr_t bytes = storage.buffer.bytes;
    nb::object keeper = nb::borrow(storage.object());
    nb::object loan =
        checked(PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, storage.buffer.memory->data));
    reinterpret_cast<PyArrayObject_fields*>(loan.ptr())->base = keeper.release().ptr();
    if (!storage.lent_to) {
        storage.loan = loan.release().ptr();
        storage.lent_to = session.inc_ref().ptr();
    }
    return plain_view(array, storage.loan);
}

// The workers have one window to go on with while the next is planned.
void make_room() {
    if (!log.is_full()) return;
    wait_through(log.has_much_spare_memory() ? log.last_launch() : window_start);
    window_start = log.last_launch();
    flush(log.request_when_full());
    report_warnings();
}

void make_room_for_allocation() {
    if ((!log.is_full() && !log.has_much_spare_memory()) || is_inside_task()) return;
    make_room();
    if (log.has_much_spare_memory()) wait_through(log.last_launch());
}

}  // namespace starloom::arrays
