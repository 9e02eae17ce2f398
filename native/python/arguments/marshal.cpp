#include "python/arguments/marshal.hpp"

#include <algorithm>
#include <bit>

namespace starloom {
namespace {

[[noreturn]] void refuse(const Parameter& parameter, nb::handle value) {
    PyErr_Clear();
    const CType& type = parameter.c_type;
    raise(hook("wrong_c_type")(parameter.label, value, nb::str(&type.passing, 1),
                               nb::str(&type.kind, type.kind ? 1 : 0), type.size));
}

uint64_t scalar_bits(nb::handle value, const Parameter& parameter) {
    const CType& type = parameter.c_type;
    if (type.kind == 'f') {
        double number = PyFloat_AsDouble(value.ptr());
        if (number == -1 && PyErr_Occurred()) refuse(parameter, value);
        return type.size == 8 ? std::bit_cast<uint64_t>(number)
                              : std::bit_cast<uint32_t>(static_cast<float>(number));
    }
    if (type.kind == 'b' && PyArray_IsScalar(value.ptr(), Bool)) return value.equal(nb::int_(1));
    nb::object integer = nb::steal(PyNumber_Index(value.ptr()));
    if (!integer || type.kind == 'c') refuse(parameter, value);
    uint64_t bits = type.kind == 'i' ? static_cast<uint64_t>(PyLong_AsLongLong(integer.ptr()))
                                     : PyLong_AsUnsignedLongLong(integer.ptr());
    if (PyErr_Occurred() || (type.size && narrow(bits, type) != bits)) refuse(parameter, value);
    return bits;
}

sl_array describe(PyArrayObject* array, const Parameter& parameter) {
    if (PyArray_NDIM(array) > SL_MAX_DIMS) {
        raise(hook("too_many_dimensions")(parameter.label, SL_MAX_DIMS));
    }
    sl_array described{PyArray_DATA(array), PyArray_ITEMSIZE(array), PyArray_NDIM(array), {}, {}};
    std::copy_n(PyArray_DIMS(array), described.ndim, described.shape);
    std::copy_n(PyArray_STRIDES(array), described.ndim, described.strides);
    return described;
}

bool has_element_type(PyArrayObject* array, const CType& type) {
    PyArray_Descr* dtype = PyArray_DESCR(array);
    if (PyDataType_REFCHK(dtype) || !PyArray_ISNOTSWAPPED(array)) return false;
    if (!type.kind) return true;
    return PyArray_ITEMSIZE(array) == type.size && (dtype->kind == type.kind || type.kind == 'S');
}

// A copy would hide one argument's writes from another that shares its memory.
void check_copy_is_unobservable(const Plan& plan, PyObject* const* values, size_t copied) {
    const Parameter& parameter = plan.parameters[copied];
    const Layout layout = layout_of(as_array(values[copied]));
    for (size_t i = 0; i < plan.parameters.size(); ++i) {
        PyArrayObject* other = as_array(values[i]);
        if (i == copied || !other) continue;
        if ((writes(parameter.mode) || writes(plan.parameters[i].mode)) &&
            overlap(layout, layout_of(other))) {
            raise(hook("overlapping_copy")(parameter.label, plan.parameters[i].label));
        }
    }
}

void pass_pointer(CCall& call, nb::handle value, const Parameter& parameter) {
    const CType& type = parameter.c_type;
    const bool takes_text = type.kind == 'S' || !type.kind;
    if (value.is_none()) {
        call.pass_word(0);
    } else if (type.passing == 'a') {
        refuse(parameter, value);
    } else if (takes_text && (PyBytes_Check(value.ptr()) || PyUnicode_Check(value.ptr()))) {
        const char* text = PyBytes_Check(value.ptr()) ? PyBytes_AS_STRING(value.ptr())
                                                      : PyUnicode_AsUTF8(value.ptr());
        if (!text || writes(parameter.mode)) refuse(parameter, value);
        call.pass_word(reinterpret_cast<uint64_t>(text));
    } else if (!type.kind) {
        call.pass_word(scalar_bits(value, parameter));
    } else {
        if (writes(parameter.mode)) refuse(parameter, value);
        call.pass_by_reference(scalar_bits(value, parameter));
    }
}

}  // namespace

void marshal(const Plan& plan, PyObject* const* values, std::optional<CCall>& call) {
    call.emplace(plan.parameters.size());
    for (size_t i = 0; i < plan.parameters.size(); ++i) {
        const Parameter& parameter = plan.parameters[i];
        const CType& type = parameter.c_type;
        PyArrayObject* array = as_array(values[i]);
        if (type.passing == 'v') {
            // Reading an array's value now would not wait for the tasks that write it.
            if (array) refuse(parameter, values[i]);
            uint64_t bits = scalar_bits(values[i], parameter);
            type.kind == 'f' ? call->pass_float(bits) : call->pass_word(bits);
        } else if (!array) {
            pass_pointer(*call, values[i], parameter);
        } else if (!has_element_type(array, type)) {
            refuse(parameter, values[i]);
        } else if (type.passing == 'a') {
            call->pass_descriptor(describe(array, parameter));
        } else if (PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISALIGNED(array)) {
            call->pass_word(reinterpret_cast<uint64_t>(PyArray_DATA(array)));
        } else {
            check_copy_is_unobservable(plan, values, i);
            call->pass_packed(describe(array, parameter), writes(parameter.mode));
        }
    }
}

uint64_t narrow(uint64_t bits, const CType& type) {
    if (!type.size) return 0;
    const int unused = 64 - 8 * type.size;
    bits <<= unused;
    return type.kind == 'i' ? static_cast<int64_t>(bits) >> unused : bits >> unused;
}

nb::object to_python(uint64_t bits, const CType& type) {
    if (!type.size) return nb::none();
    if (type.kind == 'b') return nb::bool_(bits != 0);
    if (type.kind == 'i') return nb::int_(static_cast<int64_t>(bits));
    if (type.kind != 'f') return nb::int_(bits);
    return nb::float_(type.size == 8 ? std::bit_cast<double>(bits)
                                     : std::bit_cast<float>(static_cast<uint32_t>(bits)));
}

}  // namespace starloom
