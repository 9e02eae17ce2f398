#include "mpi/digest.hpp"

#include <bit>
#include <optional>
#include <string_view>

namespace starloom::mpi {
namespace {

constexpr int64_t kLeastWithoutGil = 64 << 10;

uint64_t hash_of_name(std::string_view name) { return hash_bytes(name.data(), name.size(), 'n'); }
uint64_t hash_of_type(nb::handle object) { return hash_of_name(Py_TYPE(object.ptr())->tp_name); }
uint64_t hash_by_hook(const char* name, nb::handle object) {
    return hash_of_constant(hook(name)(object));
}

// Cuts what it is given into blocks of one size, so the hash is the same however that is split.
class Stream {
  public:
    // `ahead` is the distance to memory that will be added soon.
    void add(const char* at, size_t size, intptr_t ahead = 0) {
        while (size) {
            const size_t taken = std::min(size, kBlock - filled_);
            if (taken == kBlock) {
                hash_ = hash_bytes(at, kBlock, hash_, ahead);
            } else {
                for (size_t i = 0; ahead && i < taken; i += 64) __builtin_prefetch(at + i + ahead);
                std::memcpy(block_ + filled_, at, taken);
                if ((filled_ += taken) == kBlock) flush();
            }
            at += taken, size -= taken;
        }
    }
    uint64_t flush() { return hash_ = hash_bytes(block_, std::exchange(filled_, 0), hash_); }

  private:
    static constexpr size_t kBlock = 2048;
    char block_[kBlock];
    size_t filled_ = 0;
    uint64_t hash_ = 0;
};

// Gathers several rows at a time, so that a transposed matrix is read by whole cache lines.
template <size_t kRun>
void add_rows(Stream& stream, PyArrayObject* array, const char* at, int axis) {
    constexpr npy_intp kRows = 16;
    const npy_intp rows = PyArray_DIM(array, axis), columns = PyArray_DIM(array, axis + 1);
    const npy_intp down = PyArray_STRIDE(array, axis), across = PyArray_STRIDE(array, axis + 1);
    const npy_intp pitch = columns * kRun + 64;  // or all rows might share a set of the cache
    std::vector<char> gathered(std::min(kRows, rows) * pitch);
    for (npy_intp first = 0; first < rows; first += kRows) {
        const npy_intp count = std::min(kRows, rows - first);
        for (npy_intp j = 0; j < columns; ++j) {
            const char* column = at + first * down + j * across;
            __builtin_prefetch(column + kRows * down);
            __builtin_prefetch(column + (kRows + kRows / 2) * down);
            for (npy_intp i = 0; i < count; ++i)
                std::memcpy(&gathered[i * pitch + j * kRun], column + i * down, kRun);
        }
        for (npy_intp i = 0; i < count; ++i) stream.add(&gathered[i * pitch], columns * kRun);
    }
}

// The axes before `outer` are walked, and the rest are one run of memory.
void add_elements(Stream& stream, PyArrayObject* array, const char* at, int axis, int outer,
                  size_t run) {
    constexpr npy_intp kLongestGathered = 1 << 16;
    // The processor's own prefetching does not follow the jump from one row of a tile to the next.
    constexpr size_t kLongestRow = 1 << 15, kPage = 4096;
    if (axis == outer) {
        const bool is_row = axis && run <= kLongestRow;
        return stream.add(at, run, is_row ? 2 * PyArray_STRIDE(array, axis - 1) : kPage);
    }
    if (axis + 2 == outer && PyArray_DIM(array, axis + 1) <= kLongestGathered) {
        if (run == 4) return add_rows<4>(stream, array, at, axis);
        if (run == 8) return add_rows<8>(stream, array, at, axis);
        if (run == 16) return add_rows<16>(stream, array, at, axis);
    }
    for (npy_intp i = 0; i < PyArray_DIM(array, axis); ++i) {
        add_elements(stream, array, at + i * PyArray_STRIDE(array, axis), axis + 1, outer, run);
    }
}

uint64_t hash_of_shape_and_type(PyArrayObject* array) {
    const PyArray_Descr* type = PyArray_DESCR(array);
    uint64_t hash = mix(type->kind, PyArray_ITEMSIZE(array) * 2 + PyArray_ISNOTSWAPPED(array));
    for (int i = 0; i < PyArray_NDIM(array); ++i) hash = mix(hash, PyArray_DIM(array, i));
    return hash;
}

// The ranks that have run a body may have values kept for later, which the others lack.
bool is_cache(const Node& node, nb::handle key) {
    if (!node.rule() || node.rule()->is_container || !PyUnicode_CheckExact(key.ptr()) ||
        !PyUnicode_IS_ASCII(key.ptr()))
        return false;
    const std::string_view name(static_cast<const char*>(PyUnicode_DATA(key.ptr())));
    if (node.kind == Kind::Custom)
        return name.starts_with("_has_") || name == "has_canonical_format";
    if (node.rule()->host_only && (name.starts_with('_') || name.find("cache") != name.npos))
        return true;
    PyObject* member = _PyType_Lookup(Py_TYPE(node.object), key.ptr());
    return member && std::string_view(Py_TYPE(member)->tp_name) == "cached_property";
}

// A body's other defaults are passed as arguments.
uint64_t hash_of_defaults(PyObject* function) {
    uint64_t hash = 0;
    auto add = [&](nb::handle values) {
        for (nb::handle value : values)
            hash = is_scalar(value) ? mix(hash, hash_of_constant(value)) : hash;
    };
    if (PyObject* defaults = PyFunction_GET_DEFAULTS(function)) add(defaults);
    if (PyObject* named = PyFunction_GET_KW_DEFAULTS(function)) add(checked(PyDict_Values(named)));
    return hash;
}

bool has_hashed_parts(const Node& node) {
    return !node.has(kLocal) && (is_holder(node.kind) || node.kind == Kind::Function);
}

}  // namespace

uint64_t hash_of_constant(nb::handle handle) {
    PyObject* object = handle.ptr();
    if (PyFloat_Check(object)) return mix('f', std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object)));
    if (PyLong_Check(object)) {
        int overflow;
        const long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
        return overflow ? hash_of_text(checked(PyNumber_ToBase(object, 16)))
                        : mix(mix('i', PyBool_Check(object)), value);
    }
    if (object == Py_None) return mix('N', 0);
    if (PyUnicode_Check(object)) return hash_of_text(handle);
    if (PyBytes_Check(object))
        return hash_bytes(PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object), 'b');
    if (PySlice_Check(object)) {
        const auto* slice = reinterpret_cast<PySliceObject*>(object);
        return mix(mix(mix(':', hash_of_constant(slice->start)), hash_of_constant(slice->stop)),
                   hash_of_constant(slice->step));
    }
    uint64_t hash = '(';
    if (PyTuple_CheckExact(object)) {
        for (nb::handle item : handle) hash = mix(hash, hash_of_constant(item));
        return hash;
    }
    if (PyDict_CheckExact(object))  // a function's defaults
        return hash_of_constant(checked(PyList_AsTuple(checked(PyDict_Values(object)).ptr())));
    if (PyFunction_Check(object))
        return mix(hash_of_text(reinterpret_cast<PyFunctionObject*>(object)->func_qualname),
                   reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(object))->co_firstlineno);
    if (PyType_Check(object)) return hash_of_name(reinterpret_cast<PyTypeObject*>(object)->tp_name);
    return hash_by_hook("canonical_constant", handle);
}

static uint64_t hash_of_elements(PyArrayObject* array) {
    const int type = PyArray_TYPE(array);
    if (type == NPY_OBJECT || !PyArray_SIZE(array)) return 0;
    if (PyDataType_HASFIELDS(PyArray_DESCR(array)) || type == NPY_LONGDOUBLE ||
        type == NPY_CLONGDOUBLE || PyDataType_REFCHK(PyArray_DESCR(array))) {
        uint64_t hash = 0;
        for (nb::handle part : hook("without_padding")(as_object(array))) {
            hash = mix(hash,
                       as_array(part) ? hash_of_elements(as_array(part)) : hash_of_constant(part));
        }
        return hash;
    }
    int outer = PyArray_NDIM(array);
    npy_intp run = PyArray_ITEMSIZE(array);
    while (outer && (PyArray_STRIDE(array, outer - 1) == run || PyArray_DIM(array, outer - 1) == 1))
        run *= PyArray_DIM(array, --outer);
    std::optional<WithoutGil> unlocked;
    if (PyArray_NBYTES(array) >= kLeastWithoutGil) unlocked.emplace();
    Stream stream;
    add_elements(stream, array, PyArray_BYTES(array), 0, outer, run);
    return stream.flush();
}

uint64_t hash_of_array(PyArrayObject* array) {
    return mix(hash_of_shape_and_type(array), hash_of_elements(array));
}

uint64_t Hasher::of(int root) {
    flags = 0;
    if (description_.edges.empty()) return of_node(root);
    marks_.resize(description_.size());
    for (std::vector<int> stack{root}; !stack.empty();) {
        const int index = stack.back();
        stack.pop_back();
        if (index < 0) {
            flags = 0;
            marks_[~index].hash = of_node(~index);
            description_.for_each_edge(~index, [&](const Edge& edge) {
                if (edge.part >= 0) flags |= marks_[edge.node].flags;
            });
            marks_[~index].flags = flags;
        } else if (!std::exchange(marks_[index].is_reached, true)) {
            const Node& node = description_.nodes[index];
            stack.push_back(~index);
            if (!has_hashed_parts(node)) continue;
            description_.for_each_edge(index, [&](const Edge& edge) {
                if (edge.part == 0 ||
                    (edge.part > 0 && !is_cache(node, node.part_at(edge.part - 1))))
                    stack.push_back(edge.node);
            });
        }
    }
    flags = marks_[root].flags;
    return marks_[root].hash;
}

uint64_t Hasher::of_node(int index) {
    const Node& node = description_.nodes[index];
    if (node.has(kLocal)) return 0;
    switch (node.kind) {
        case Kind::Array:
            return mix(hash_of_shape_and_type(node.array()), contents_(index));
        case Kind::Text:
        case Kind::Generator:
        case Kind::Data:
        case Kind::Future:
        case Kind::Foreign:
            return contents_(index);
        case Kind::Function:
            return mix(hash_of_constant(node.object),
                       node.has(kIsBody) ? hash_of_defaults(node.object) : of_parts(index));
        case Kind::Namespace:
            return hash_of_constant(node.object);
        case Kind::Variable:
            return of_parts(index);
        default:
            return mix(hash_of_type(node.object), is_holder(node.kind) ? of_parts(index) : 0);
    }
}

uint64_t Hasher::of_parts(int index) const {
    const Node& node = description_.nodes[index];
    // Edges come last first, so the parts are taken in that order too.
    int next_edge = node.last_edge;
    auto hash_at = [&](Py_ssize_t part) {
        for (; next_edge >= 0; next_edge = description_.edges[next_edge].previous) {
            const Edge& edge = description_.edges[next_edge];
            if (edge.part == part) return marks_[edge.node].hash;
            if (edge.part >= 0 && edge.part < part) break;
        }
        return hash_of_constant(node.part_at(part));
    };
    const bool is_set = node.kind == Kind::Custom && PyAnySet_Check(node.object);
    const bool has_pairs =
        node.kind == Kind::Instance || (node.kind != Kind::Variable && PyDict_Check(node.object));
    const Py_ssize_t first_pair = node.kind == Kind::Instance ? node.rule()->slots.size() : 0;
    uint64_t ordered = 0, unordered = 0;
    for (Py_ssize_t i = node.part_count(); i-- > 0;) {
        const bool is_value = has_pairs && i > first_pair && (i - first_pair) % 2;
        if (i && (is_value || node.kind == Kind::Custom) && is_cache(node, node.part_at(i - 1))) {
            --i;
        } else if (is_value) {
            const uint64_t value = hash_at(i--);
            unordered += mix(mix(0, hash_at(i)), value);
        } else if (is_set) {
            unordered += mix(0, hash_at(i));
        } else {
            ordered = mix(ordered, hash_at(i));
        }
    }
    return mix(ordered, unordered);
}

Digested digest(nb::handle value) {
    if (is_scalar(value)) return {hash_of_constant(value), text_bytes(value.ptr())};
    const Survey survey = survey_value(nb::none(), nb::str("a value"), value, nb::none());
    const Description& description = survey->description;
    int64_t size = description.plain_bytes;
    Hasher hasher(description, [&](int index) -> uint64_t {
        const Node& node = description.nodes[index];
        size += node.array() ? PyArray_NBYTES(node.array()) : text_bytes(node.object);
        if (node.array()) return hash_of_elements(node.array());
        if (node.kind == Kind::Text) return hash_of_constant(node.object);
        if (node.kind == Kind::Generator) return hash_by_hook("canonical_generator", node.extra);
        if (node.kind != Kind::Foreign) return 0;
        return hash_of_value(hook("canonical_foreign")(nb::handle(node.object)));
    });
    const int root = description.roots[0].node;
    const uint64_t hash = root < 0 ? hash_of_constant(value) : hasher.of(root);
    return {hash, size};
}

}  // namespace starloom::mpi
