#include "python/arrays/array.hpp"

#include <numpy/arrayscalars.h>
#include <pthread.h>

#include "pool/host_pool.hpp"
#include "python/arrays/ranks/job.hpp"

namespace starloom::arrays {
namespace {

// A step of a simulation frees and needs dozens of arrays. The pool's peak still bounds them.
constexpr size_t kPoolShares = 64;

constexpr int kWarnsOfWrites = 1u << 31;  // a flag of NumPy's, for results of `broadcast_arrays`

const int64_t machine_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
uint64_t pool_user = 0;

// Each small operation makes and frees a few objects. CPython keeps its floats in the same way.
template <class Object>
class FreeList {
  public:
    Object* make(PyTypeObject* type) {
        void* room = count_ ? objects_[--count_] : PyObject_Malloc(sizeof(Object));
        return reinterpret_cast<Object*>(
            checked(PyObject_Init(static_cast<PyObject*>(room), type)).release().ptr());
    }
    void free(void* object) {
#ifndef __SANITIZE_ADDRESS__
        if (count_ < std::size(objects_)) return void(objects_[count_++] = object);
#endif
        PyObject_Free(object);
    }

  private:
    size_t count_ = 0;
    void* objects_[16] = {};
};
FreeList<Storage> storages;
FreeList<Array> arrays;

Storage* make_storage(size_t bytes) {
    Storage* storage = storages.make(storage_type);
    new (&storage->buffer) array::Buffer{.bytes = bytes};
    storage->is_pinned = false;
    storage->is_private = true;
    storage->lent_to = storage->loan = nullptr;
    if (bytes >= HostPool::kSmallest && !pool_user)
        pool_user = HostPool::shared().add_user(kPoolShares, true);
    return storage;
}

void dealloc_storage(PyObject* self) {
    {
        Locked lock;
        Storage& storage = *reinterpret_cast<Storage*>(self);
        log.release(storage.buffer);
        if (storage.buffer.split) ranks::job->unsplit(storage);
        storages.free(self);
        if (!log.unused_owners.empty()) release_unused();
    }
    Py_DECREF(storage_type);
}

void add_handle(Storage& storage) {
    array::Buffer& buffer = storage.buffer;
    if (buffer.handles++) return;
    buffer.uses ? log.note_handles(buffer) : Py_INCREF(storage.object());
}

void drop_handle(Storage& storage) {
    array::Buffer& buffer = storage.buffer;
    if (--buffer.handles) return;
    if (buffer.uses) {
        log.note_handles(buffer);
        if (!log.holds_dead_buffers()) return;
        // Operations that nobody will read must not keep `del` from freeing memory.
        log.plan({.demands = {}, .look_ahead = log.operations().size()});
        log.commit({});
        return release_unused();
    }
    // The loan refers to the storage. Tasks that still run have references of their own.
    const nb::object loan = nb::steal(std::exchange(storage.loan, nullptr));
    const nb::object session = nb::steal(std::exchange(storage.lent_to, nullptr));
    Py_DECREF(storage.object());
}

nb::object make_on(Storage& storage, int type) {
    Array* array = arrays.make(array_type);
    add_handle(*(array->storage = &storage));
    array->base = array->weak_references = nullptr;
    array->offset = 0;
    array->type = type;
    array->item_size = PyDataType_ELSIZE(dtypes[type]);
    array->ndim = 0;
    array->is_writeable = true;
    array->warns_of_writes = false;
    array->shape = array->inline_dimensions;
    return nb::steal(array->object());
}

// The storage whose memory a plain array shows, if it came from one.
Storage* storage_behind(PyArrayObject* plain) {
    for (PyObject* base = PyArray_BASE(plain); base;) {
        if (Py_IS_TYPE(base, storage_type)) return reinterpret_cast<Storage*>(base);
        base = PyArray_Check(base)        ? PyArray_BASE(as_array(base))
               : PyMemoryView_Check(base) ? PyMemoryView_GET_BASE(base)
                                          : nullptr;
    }
    return nullptr;
}

}  // namespace

bool Storage::find_if_private() {
    auto* plain = static_cast<PyObject*>(buffer.memory->owner);
    for (; plain && PyArray_CheckExact(plain); plain = PyArray_BASE(as_array(plain))) {
        if (Py_REFCNT(plain) > 1 || reinterpret_cast<PyArrayObject_fields*>(plain)->weakreflist)
            return false;
        if (PyArray_CHKFLAGS(as_array(plain), NPY_ARRAY_OWNDATA)) return is_private = true;
    }
    return false;
}

bool Array::is_contiguous(bool in_c_order) const {
    int64_t expected = item_size;
    for (int i = 0; i < ndim && count; ++i) {
        const int d = in_c_order ? ndim - 1 - i : i;
        if (shape[d] != 1 && strides()[d] != expected) return false;
        expected *= shape[d];
    }
    return true;
}

void Array::set_dimensions(int new_ndim, const intptr_t* new_shape, const intptr_t* new_strides) {
    intptr_t* room = new_ndim > kInlineDimensions ? new intptr_t[2 * new_ndim] : inline_dimensions;
    if (shape != inline_dimensions) delete[] shape;
    shape = room;
    ndim = new_ndim;
    count = 1;
    for (int d = 0; d < ndim; ++d) {
        count *= shape[d] = new_shape[d];
        shape[ndim + d] = new_strides[d];
    }
}

int type_number(nb::handle dtype_like, int otherwise) {
    if (!dtype_like || dtype_like.is_none()) return otherwise;
    PyArray_Descr* dtype;
    if (!PyArray_DescrConverter(dtype_like.ptr(), &dtype)) throw nb::python_error();
    const nb::object keep = nb::steal(reinterpret_cast<PyObject*>(dtype));
    return type_number(dtype);
}

nb::object make_array(int type, int ndim, const intptr_t* shape, const int* order) {
    intptr_t strides[NPY_MAXDIMS];
    int64_t bytes = PyDataType_ELSIZE(dtypes[type]);
    const int64_t most = has_joined_ranks ? machine_bytes * ranks::job->ranks : machine_bytes;
    for (int i = ndim; i-- > 0;) {
        const int d = order ? order[i] : i;
        strides[d] = bytes;
        if (__builtin_mul_overflow(bytes, shape[d], &bytes) || bytes > most) return {};
    }
    const nb::object storage = nb::steal(make_storage(bytes)->object());
    nb::object array = make_on(*reinterpret_cast<Storage*>(storage.ptr()), type);
    lazy(array).set_dimensions(ndim, shape, strides);
    return array;
}

void allocate(Array& array, bool zeroed) {
    array::Buffer& buffer = array.storage->buffer;
    buffer.memory = array::Memory::allocate(buffer.bytes, zeroed, buffer.part);
}

nb::object make_view(Array& of, int ndim, const intptr_t* shape, const intptr_t* strides,
                     int64_t offset) {
    nb::object object = make_on(*of.storage, of.type);
    Array& view = lazy(object);
    view.base = Py_NewRef(of.base ? of.base : of.object());
    view.offset = offset;
    view.is_writeable = of.is_writeable;
    view.warns_of_writes = of.warns_of_writes;
    view.set_dimensions(ndim, shape, strides);
    return object;
}

nb::object make_empty(int type) {
    static const intptr_t length = 0;
    static intptr_t strides[kTypeCount];
    static bool is_known[kTypeCount];
    if (!is_known[type]) {  // it depends on NumPy's version
        strides[type] = PyArray_STRIDE(as_array(checked(PyArray_EMPTY(1, &length, type, 0))), 0);
        is_known[type] = true;
    }
    nb::object array = make_array(type, 1, &length);
    lazy(array).strides()[0] = strides[type];
    return allocate(lazy(array)), array;
}

nb::object make_scalar(int type, const void* element) {
    PyArray_Descr* dtype = dtypes[type];
    const int size = PyDataType_ELSIZE(dtype);
    if (size != 4 && size != 8)
        return checked(PyArray_Scalar(const_cast<void*>(element), dtype, nullptr));
    static_assert(offsetof(PyIntScalarObject, obval) == offsetof(PyDoubleScalarObject, obval));
    uint64_t bits = 0;
    size == 8 ? std::memcpy(&bits, element, 8) : std::memcpy(&bits, element, 4);
    nb::object scalar = checked(dtype->typeobj->tp_alloc(dtype->typeobj, 0));
    void* value = &PyArrayScalar_VAL(scalar.ptr(), Double);
    size == 8 ? std::memcpy(value, &bits, 8) : std::memcpy(value, &bits, 4);
    return scalar;
}

nb::object bytes_of(Storage& storage) {
    const intptr_t length = storage.buffer.bytes, stride = 1;
    nb::object object = make_on(storage, NPY_UINT8);
    lazy(object).set_dimensions(1, &length, &stride);
    return object;
}

void rebind(Array& array, Array& other) {
    array.set_dimensions(other.ndim, other.shape, other.strides());
    array.offset = other.offset;
    array.type = other.type;
    array.item_size = other.item_size;
    add_handle(*other.storage);
    drop_handle(*std::exchange(array.storage, other.storage));
}

nb::object adopt(PyArrayObject* plain) {
    constexpr int kSpecial = NPY_ARRAY_WRITEBACKIFCOPY | kWarnsOfWrites;
    const int type = type_number(PyArray_DESCR(plain));
    if (type < 0 || !PyArray_CheckExact(plain) || !PyArray_ISALIGNED(plain) ||
        (PyArray_FLAGS(plain) & kSpecial))
        return {};
    // As an index of a plain array, NumPy would take an empty sl.Array for one of integers.
    if (type == NPY_BOOL && PyArray_NDIM(plain) > 1 && !PyArray_SIZE(plain)) return {};
    char *const data = PyArray_BYTES(plain), *begin = data;
    int64_t bytes = PyArray_NBYTES(plain);
    if (bytes && !PyArray_ISONESEGMENT(plain)) {
        const Layout layout = layout_of(plain);
        begin = reinterpret_cast<char*>(layout.start);
        bytes = layout.extent();
    }

    Storage* storage = storage_behind(plain);
    nb::object new_storage;
    if (!storage || begin < storage->buffer.memory->data ||
        begin + bytes > storage->buffer.memory->data + storage->buffer.bytes) {
        new_storage = nb::steal((storage = make_storage(bytes))->object());
        storage->buffer.memory = array::Memory::adopt(begin, bytes, plain);
        storage->is_private = false;
        Py_INCREF(plain);
    }
    nb::object object = make_on(*storage, type);
    Array& array = lazy(object);
    array.offset = data - storage->buffer.memory->data;
    array.is_writeable = PyArray_ISWRITEABLE(plain);
    array.set_dimensions(PyArray_NDIM(plain), PyArray_DIMS(plain), PyArray_STRIDES(plain));
    return object;
}

nb::object plain_view_at(Array& array, char* data) {
    Py_INCREF(array.dtype());
    const int flags = array.warns_of_writes ? NPY_ARRAY_WRITEABLE | kWarnsOfWrites
                      : array.is_writeable  ? NPY_ARRAY_WRITEABLE
                                            : 0;
    return checked(PyArray_NewFromDescr(&PyArray_Type, array.dtype(), array.ndim, array.shape,
                                        array.strides(), data, flags, nullptr));
}

nb::object plain_view(Array& array, PyObject* base) {
    nb::object keeper = nb::borrow(base ? base : array.storage->object());
    nb::object view = plain_view_at(array, array.data());
    reinterpret_cast<PyArrayObject_fields*>(view.ptr())->base = keeper.release().ptr();
    return view;
}

void release_unused() {
    while (!log.unused_buffers.empty()) {
        Storage& storage = Storage::of(*log.unused_buffers.back());
        log.unused_buffers.pop_back();
        Py_DECREF(storage.object());
    }
    while (!log.unused_owners.empty()) {
        auto* owner = static_cast<PyObject*>(log.unused_owners.back());
        log.unused_owners.pop_back();
        Py_DECREF(owner);
    }
}

void dealloc_array(PyObject* self) {
    Array& array = lazy(self);
    if (array.weak_references) PyObject_ClearWeakRefs(self);
    if (array.shape != array.inline_dimensions) delete[] array.shape;
    PyObject* base = array.base;
    {
        Locked lock;
        drop_handle(*array.storage);
        arrays.free(self);
    }
    Py_XDECREF(base);
    Py_DECREF(array_type);
}

void stop_keeping_memory() {
    if (pool_user) HostPool::shared().remove_user(std::exchange(pool_user, 0));
}

void bind_storage() {
    static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(dealloc_storage)},
                                  {0, nullptr}};
    static PyType_Spec spec{"starloom.arrays.Storage", sizeof(Storage), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    storage_type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
    for (int type = 0; type < kTypeCount; ++type) {
        if (PyTypeNum_ISNUMBER(type)) dtypes[type] = PyArray_DescrFromType(type);
    }
    pthread_atfork(nullptr, nullptr, [] { pool_user = 0; });
}

}  // namespace starloom::arrays
