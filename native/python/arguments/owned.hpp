// Reads the fields of an sl.Data, which starloom.data.owned defines.
#pragma once

#include "engine/layout.hpp"
#include "python/python.hpp"
// After Python.h.
#include <structmember.h>

namespace starloom {

// One of the type's `__slots__`. Every call reads some, so this goes straight to the address.
class DataField {
  public:
    constexpr DataField(const char* name) : name_(name) {}

    nb::handle of(nb::handle data) {
        if (!offset_) {
            const nb::object member = nb::handle(data_type).attr(name_);
            offset_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
        }
        return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(data.ptr()) + offset_);
    }
    void set(nb::handle data, nb::handle value) const { nb::setattr(data, name_, value); }

  private:
    const char* name_;
    Py_ssize_t offset_ = 0;
};

namespace data_field {
inline DataField array("_array"), base("_base"), entry("_entry"), offset("_offset"),
    owner("_owner"), shape("_shape"), strides("_strides"), written("_written");
}

// The data that this is a slice of, or itself.
inline nb::handle whole_of(nb::handle data) {
    const nb::handle base = data_field::base.of(data);
    return base.is_none() ? data : base;
}

// Which elements of the whole it covers, counted in C order as if each were one byte.
inline Layout elements_of(nb::handle data) {
    intptr_t shape[NPY_MAXDIMS], strides[NPY_MAXDIMS], size = 1;
    const nb::handle sizes = data_field::shape.of(data), steps = data_field::strides.of(data);
    const int ndim = std::min<int>(nb::len(sizes), NPY_MAXDIMS);
    for (int axis = ndim; axis-- > 0; size *= shape[axis]) {
        shape[axis] = nb::cast<intptr_t>(sizes[axis]);
        strides[axis] = steps.is_none() ? size : nb::cast<intptr_t>(steps[axis]);
    }
    const auto offset = nb::cast<intptr_t>(data_field::offset.of(data));
    return Layout::of({reinterpret_cast<void*>(offset), 1, ndim, shape, strides});
}

}  // namespace starloom
