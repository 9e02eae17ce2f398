// Arrays of other libraries: CuPy, PyTorch and PyOpenCL.
#pragma once

#include "bind/python.hpp"

namespace starloom {

// What stands for the object: an ndarray if it is in host memory, a Resident if it is on a device,
// and null if it is no array. See starloom.runtime.foreign.
inline nb::object adopt(nb::handle object) {
    if (Py_IS_TYPE(object.ptr(), resident_type)) return nb::borrow(object);
    static Name markers[] = {"__dlpack__", "with_queue"};
    for (Name& marker : markers) {
        if (!_PyType_Lookup(Py_TYPE(object.ptr()), marker.get())) continue;
        nb::object adopted = hook("adopt")(object);
        return adopted.is_none() ? nb::object() : adopted;
    }
    return {};
}

// An array with the resident's addresses, for finding overlaps. Its elements must never be touched.
inline PyArrayObject* footprint_of(nb::handle resident) {
    return as_array(resident.attr("footprint"));
}

}  // namespace starloom
