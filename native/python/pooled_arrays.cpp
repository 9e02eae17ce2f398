#include "python/pooled_arrays.hpp"

#include <nanobind/stl/optional.h>

#include "pool/pages.hpp"

namespace starloom {
namespace {

template <HostPool::Request request>
PyDataMem_Handler numpy_allocator{
    "starloom_pool",
    1,
    {nullptr, [](void*, size_t size) { return HostPool::shared().allocate(size, request); },
     [](void*, size_t count, size_t item) {
         size_t size;
         if (__builtin_mul_overflow(count, item, &size)) return static_cast<void*>(nullptr);
         return HostPool::shared().allocate(size, HostPool::Request::Zeroed);
     },
     [](void*, void* data, size_t size) { return HostPool::shared().resize(data, size); },
     [](void*, void* data, size_t size) { HostPool::shared().release(data, size); }}};

// False if the program has set an allocator of its own, or this one is set already.
bool use_for_numpy(PyDataMem_Handler& allocator) {
    if (checked(PyDataMem_GetHandler()).ptr() != PyDataMem_DefaultHandler) return false;
    checked(PyDataMem_SetHandler(nb::capsule(&allocator, "mem_handler").ptr()));
    return true;
}

bool blame_disk() {
    const std::string failure = HostPool::shared().spill().failure();
    if (!failure.empty())
        PyErr_SetObject(PyExc_MemoryError,
                        checked(PyUnicode_DecodeFSDefault(failure.c_str())).ptr());
    return !failure.empty();
}

}  // namespace

PoolForNumpy::PoolForNumpy() : is_set_(use_for_numpy(numpy_allocator<HostPool::Request::Now>)) {}

PoolForNumpy::~PoolForNumpy() {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_MemoryError)) blame_disk();
    const nb::error_scope keeps_error;
    if (is_set_) Py_XDECREF(PyDataMem_SetHandler(nullptr));
}

void FirstWrites::find(const Description& call) {
    for (const Node& node : call.nodes) {
        if (node.mode != Mode::Out || node.kind != Kind::Array || call.binds_late) continue;
        PyArrayObject* array = node.array();
        if (reinterpret_cast<uintptr_t>(PyArray_DATA(array)) % pages::kHugePage) continue;
        const bool is_aliased = std::ranges::any_of(call.nodes, [&](const Node& other) {
            return &other != &node && other.kind == Kind::Array &&
                   overlap(layout_of(other.array()), layout_of(array));
        });
        if (is_aliased || !PyArray_ISONESEGMENT(array)) continue;
        if (auto write =
                HostPool::shared().expect_write(PyArray_DATA(array), PyArray_NBYTES(array)))
            writes_.push_front(std::move(write));
    }
}

void bind_pool(nb::module_& module) {
    HostPool::shared();  // so that no thread is making it when another one forks
    module.def("use_pool_for_numpy", [](bool reserves) {
        return use_for_numpy(reserves ? numpy_allocator<HostPool::Request::Reserve>
                                      : numpy_allocator<HostPool::Request::Now>);
    });
    module.def("restore_numpy_allocator", [] { checked(PyDataMem_SetHandler(nullptr)); });
    module.def("add_pool_user", [](size_t workers, bool any_size) {
        return HostPool::shared().add_user(workers, any_size);
    });
    module.def("remove_pool_user", [](uint64_t user) { HostPool::shared().remove_user(user); });
    blames_disk = blame_disk;
    nb::register_exception_translator([](const std::exception_ptr& error, void*) {
        try {
            std::rethrow_exception(error);
        } catch (const std::bad_alloc&) {
            set_out_of_memory();
        }
    });
    module.def("raise_if_disk_failed", [] {
        if (blame_disk()) throw nb::python_error();
    });
    module.def(
        "set_memory_budget",
        [](std::optional<size_t> bytes, bool is_strict, nb::list folders, bool is_default_folder,
           size_t cache_bytes) {
            Spill::Settings settings{{}, is_default_folder, cache_bytes};
            for (nb::handle folder : folders) settings.folders.push_back(nb::bytes(folder).c_str());
            HostPool::shared().spill().configure(std::move(settings));
            HostPool::shared().set_budget(bytes, is_strict);
        },
        nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
    module.def("is_spilled", [](uintptr_t address) {
        return HostPool::shared().spill().contains(reinterpret_cast<void*>(address));
    });
    module.def("unmap_spilled", [](uintptr_t address, size_t bytes) {
        HostPool::shared().spill().unmap_unannounced(reinterpret_cast<char*>(address), bytes);
    });
    module.def("spill_totals", [] {
        const Spill::Totals totals = HostPool::shared().spill().totals();
        return nb::make_tuple(totals.written_bytes, totals.read_bytes, totals.nanoseconds * 1e-9,
                              totals.used_bytes, totals.resident_bytes);
    });
    module.def("copy_spilled_for_child", [] { HostPool::shared().spill().copy_for_child(); });
    module.def("pool_usage", [] {
        const HostPool::Usage usage = HostPool::shared().usage();
        return nb::make_tuple(usage.in_use_bytes, usage.idle_bytes);
    });
}

}  // namespace starloom
