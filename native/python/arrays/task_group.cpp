// The log sees a group as one launch. The engine orders the group's tasks and the tiles of kernels
// by their bytes, so neither waits for more than it uses.
#include "python/arrays/task_group.hpp"

#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdio>
#include <deque>

#include "python/arrays/device.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/workers.hpp"
#include "python/session/session.hpp"

namespace starloom::arrays {
namespace {

constexpr size_t kMostUnfinished = 4;  // so that the program is never far ahead

struct Check {
    uint64_t launch;
    nb::object raise_if_bad;
};

// Both are guarded by the GIL, and never destroyed.
auto& checks = *new std::deque<Check>;
auto& latest_launches = *new std::deque<uint64_t>;

void add_check(uint64_t launch, nb::object check) {
    checks.push_back({launch, std::move(check)});
    has_unchecked_results = true;
}

void run_first_check() {
    const Check first = checks.front();
    wait_through(first.launch);
    first.raise_if_bad();
    if (!checks.empty() && checks.front().raise_if_bad.is(first.raise_if_bad)) checks.pop_front();
    has_unchecked_results = !checks.empty();
}

class TaskGroup {
  public:
    explicit TaskGroup(nb::object session) : session(std::move(session)) {
        Activation::visit(nb::inst_ptr<Session>(this->session));
    }

    // It has no base, so it does not expose the memory.
    nb::object take(nb::handle object, bool writes) {
        if (!as_lazy(object)) throw nb::type_error("expected an sl.Array");
        Array& array = lazy(object);
        array::Buffer& buffer = array.storage->buffer;
        const array::Demand demand{&buffer, writes};
        while (writes ? buffer.uses : buffer.writes) flush({{&demand, 1}});
        device::start_held();
        device::fetch({&demand, 1});
        if (!buffer.memory || buffer.is_lost || buffer.split)
            settle_now(array, writes, "a task takes it");
        buffer.note_read();
        taken_.push_back({make_view(array, 0, nullptr, nullptr, 0), writes});
        return plain_view_at(array, array.data());
    }

    nb::object empty(const std::vector<intptr_t>& shape, nb::handle dtype) {
        make_room_for_allocation();
        nb::object array = make_array(type_number(dtype, NPY_DOUBLE), shape.size(), shape.data());
        if (!array) throw std::bad_alloc();
        allocate(lazy(array));
        return array;
    }

    // Each task must write an array that was taken, so that the launch ends after it.
    uint64_t close(nb::object on_retire) {
        Activation::visit(nullptr);
        auto launch = std::make_unique<array::Launch>();
        for (const auto& [view, writes] : taken_) {
            array::Stream& stream = launch->kernel.streams.emplace_back();
            stream.memory = lazy(view).storage->buffer.memory;
            stream.is_written = writes;
        }
        auto end = [on_retire](uint64_t number, bool has_run) {
            if (!has_run) add_check(number, nb::cpp_function([] { throw std::bad_alloc(); }));
            try {
                on_retire();
            } catch (nb::python_error& error) {
                error.discard_as_unraisable(on_retire);
            }
        };
        latest_launches.push_back(follow_tasks(session, std::move(launch), end));
        taken_.clear();
        return latest_launches.back();
    }

    const nb::object session;

  private:
    struct Taken {
        nb::object view;  // which keeps the buffer
        bool writes;
    };
    std::vector<Taken> taken_;
};

std::unique_ptr<TaskGroup> open_group() {
    while (latest_launches.size() >= kMostUnfinished) {
        const uint64_t oldest = latest_launches.front();
        wait_through(oldest);
        std::erase(latest_launches, oldest);
    }
    while (!checks.empty() && checks.front().launch <= array::Memory::finished_through)
        run_first_check();
    nb::object session = session_for_tasks();
    return session ? std::make_unique<TaskGroup>(std::move(session)) : nullptr;
}

}  // namespace

void check_task_groups() {
    while (!checks.empty() && !is_inside_task()) run_first_check();
}

void bind_task_groups(nb::module_& module) {
    nb::class_<TaskGroup>(module, "TaskGroup")
        .def_ro("session", &TaskGroup::session)
        .def("take", &TaskGroup::take, locked)
        .def("empty", &TaskGroup::empty, locked)
        .def("close", &TaskGroup::close, locked);
    module.def("open_group", open_group, locked);
    module.def("can_open_group", [] { return bool(session_for_tasks()); }, locked);
    // An exit handler can't otherwise set the status.
    module.def("fail_at_exit", [] { Py_AtExit([] { std::fflush(nullptr), std::_Exit(1); }); });
    module.def("add_check", add_check, locked);
    module.def("check_groups", check_task_groups, locked);
    module.def("wait_through", wait_through, locked);
    module.def(
        "wait_for_groups",
        [] { wait_through(latest_launches.empty() ? 0 : latest_launches.back()); }, locked);
    module.def(
        "is_private",
        [](nb::handle array) {
            return as_lazy(array) && !lazy(array).storage->lent_to &&
                   !lazy(array).storage->is_exposed();
        },
        locked);
}

}  // namespace starloom::arrays
