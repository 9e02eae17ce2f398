#define STARLOOM_IMPORTS_NUMPY
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#ifdef __linux__
#include <link.h>
#endif

#include "engine/launches.hpp"
#include "kernels/tiles.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/inspection.hpp"
#include "python/arrays/bind.hpp"
#include "python/pooled_arrays.hpp"
#include "python/session/session.hpp"
#include "python/thread_limits.hpp"

namespace starloom {
void bind_counters(nb::module_& module);
void bind_stalls(nb::module_& module);
void bind_session(nb::module_& module);
}  // namespace starloom

using namespace starloom;
using namespace nb::literals;

namespace {

void bind_devices(nb::module_& module) {
    LockedClass<LaunchBatch>(module, "LaunchBatch")
        .def(nb::init<>())
        .def_rw("time_all", &LaunchBatch::time_all)
        .def_rw("budget", &LaunchBatch::budget)
        .def_rw("estimated_s", &LaunchBatch::estimated_s)
        .def("open", [](LaunchBatch& self, nb::list tokens) { self.open(tokens); })
        .def("join", &LaunchBatch::join)
        .def("close", &LaunchBatch::close)
        .def("forget", &LaunchBatch::forget)
        .def("offer", [](LaunchBatch& self, nb::handle array, nb::object device_array,
                         nb::object replica, bool writable) {
            self.offer(require_array(array), device_array, replica, writable);
        });

    LockedClass<Directory>(module, "Directory")
        .def(nb::init<>())
        .def("add", [](Directory& self,
                       nb::handle array) { return self.add(layout_of(require_array(array))); })
        .def("remove", &Directory::remove)
        .def("overlapping", [](Directory& self, nb::handle array) {
            return self.overlapping(layout_of(require_array(array)));
        });
    module.def("view_key", [](nb::handle array) { return view_key(require_array(array)); });
}

// Counts the shared libraries that were ever loaded or unloaded. None where the system doesn't.
nb::object library_changes() {
#ifdef __linux__
    unsigned long long changes = 0;
    auto read = [](dl_phdr_info* first, size_t, void* into) {
        *static_cast<unsigned long long*>(into) = first->dlpi_adds + first->dlpi_subs;
        return 1;
    };
    {
        WithoutGil unlocked;  // a thread that has the loader's lock may be waiting for it
        dl_iterate_phdr(read, &changes);
    }
    return nb::int_(changes);
#else
    return nb::none();
#endif
}

nb::dict kernel_capsules(nb::callable address_of) {
    use_blas([&](const char* name) {
        return reinterpret_cast<void*>(nb::cast<uintptr_t>(address_of(name)));
    });
    nb::dict kernels;
    for (const TileKernel& kernel : tile_kernels())
        kernels[kernel.name.c_str()] = nb::capsule(kernel.function, kernel.prototype);
    return kernels;
}

}  // namespace

NB_MODULE(native, module) {
    if (_import_array() < 0) throw nb::python_error();
    // Tasks are module globals, and those often outlive the interpreter's own clean-up.
    nb::set_leak_warnings(false);
    pthread_atfork(nullptr, nullptr, Core::note_fork);

    module.attr("state_lock") = make_state_lock();
    module.def("install", [](nb::object python_side, nb::type_object data, nb::type_object resident,
                             nb::callable on_device) {
        run_on_device = on_device.release().ptr();
        resident_type = reinterpret_cast<PyTypeObject*>(resident.release().ptr());
        hooks = python_side.release().ptr();
        data_type = reinterpret_cast<PyTypeObject*>(data.release().ptr());
    });
    module.attr("MAX_C_WORDS") = CCall::kMaxWords;
    module.attr("MAX_C_FLOATS") = CCall::kMaxFloats;
    module.attr("LONG_LOAD") = kLongLoad;
    module.attr("MAX_LOAD") = kMaxLoad;
    unset = nb::module_::import_("builtins").attr("object")().release().ptr();
    module.attr("UNSET") = nb::handle(unset);
    module.def("clone_set", clone_set);
    bind_rules(module);
    bind_inspection(module);
    bind_future(module);
    bind_callable(module);
    bind_devices(module);
    bind_session(module);
    bind_pool(module);
    bind_counters(module);
    bind_stalls(module);
    bind_thread_limits(module);
    arrays::bind(module);
    module.def("tile_kernels", kernel_capsules, locked);
    module.def("use_strips", use_strips);
    module.def("library_changes", library_changes);
}
