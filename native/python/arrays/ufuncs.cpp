#include "python/arrays/ufuncs.hpp"

#include <numpy/ufuncobject.h>

#include <unordered_map>

#include "array/exceptions.hpp"
#include "python/arrays/sites.hpp"

namespace starloom::arrays {
namespace {

constexpr float kGainOfMachineCode = 4;

// `found` is a starloom.arrays.loops.Found.
void read_resolution(Resolution& resolution, PyObject* object, int inputs, nb::handle found) {
    array::Loop& loop = resolution.loops[0];
    int count = 0;
    for (nb::handle type : found.attr("types")) {
        resolution.types[count] = nb::cast<int>(type);
        loop.sizes[count] = PyDataType_ELSIZE(dtypes[resolution.types[count]]);
        ++count;
    }
    if (!PyObject_TypeCheck(object, &PyUFunc_Type)) {
        loop = array::where_loop(loop.sizes[1]);
        resolution.is_usable = true;
        return;
    }
    const auto* ufunc = reinterpret_cast<PyUFuncObject*>(object);
    const int index = nb::cast<int>(found.attr("index"));
    loop.name = ufunc->name;
    const std::string signature = nb::str(found.attr("signature")).c_str();
    loop.function = array::faster_function(loop.name, signature);
    loop.vector = array::vector_form(loop.name, signature);
    if (ufunc->functions) loop.numpys_function = ufunc->functions[index];
    loop.numpys_data = ufunc->data ? ufunc->data[index] : nullptr;
    loop.data = loop.function ? &loop : loop.numpys_data;
    if (!loop.function) loop.function = loop.numpys_function;
    loop.needs_packed_output = loop.function == loop.numpys_function ||
                               loop.vector.step.kind == array::Step::Kind::Extreme;
    loop.types = signature;
    loop.inputs = inputs;
    loop.outputs = count - inputs;
    loop.is_exact = nb::cast<bool>(found.attr("is_exact"));
    loop.may_warn = nb::cast<bool>(found.attr("may_warn"));
    loop.nanoseconds = nb::cast<float>(found.attr("nanoseconds"));
    if (loop.vector.width && array::vector_bytes()) loop.nanoseconds /= kGainOfMachineCode;
    loop.id = nb::cast<uint64_t>(found.attr("id"));
    resolution.loops[1] = loop;
    resolution.loops[1].wanted = 1;
    resolution.takes_no_broadcast = loop.name == "power";
    resolution.needs_natural_exponent =
        loop.name == "power" && PyTypeNum_ISSIGNED(resolution.types[1]);
    resolution.is_usable = loop.function;
}

}  // namespace

Ufunc& Ufunc::of(PyObject* object) {
    static auto& all = *new std::unordered_map<PyObject*, Ufunc>;
    Ufunc& ufunc = all[object];
    if (!ufunc.object_) ufunc.object_ = nb::borrow(object);
    return ufunc;
}

void Ufunc::find(uint32_t key, std::span<const int> types) {
    Resolution* resolution = nullptr;
    for (const auto& [each, known] : known_) {
        if (each == key) resolution = known;
    }
    if (!resolution) {
        nb::list given;
        for (int type : types) given.append(type);
        const nb::object found = array_hook("find_loop")(object_, given);
        resolution = new Resolution;
        if (!found.is_none()) read_resolution(*resolution, object(), types.size(), found);
        known_.emplace_back(key, resolution);
        // The check comes back here, and uses it.
        if (resolution->is_usable)
            resolution->is_usable = array_hook("check_loop")(object_, found).is(Py_True);
        clear_float_errors();  // a loop over objects that has led here would report them
    }
    latest_key_ = key;
    latest_ = resolution;
}

const array::Loop* cast_between(int from, int to) {
    static array::Loop* casts[kTypeCount][kTypeCount] = {};
    if (casts[from][to]) return casts[from][to];
    const auto function = array::cast_function(dtypes[from]->type, dtypes[to]->type);
    if (!function) return nullptr;
    const std::string signature = {dtypes[from]->type, '-', '>', dtypes[to]->type};
    return casts[from][to] =
               new array::Loop{.function = function,
                               .sizes = {uint8_t(PyDataType_ELSIZE(dtypes[from])),
                                         uint8_t(PyDataType_ELSIZE(dtypes[to]))},
                               .may_warn = !PyTypeNum_ISINTEGER(from) && !PyTypeNum_ISBOOL(from),
                               .nanoseconds = 0.2f,
                               .name = "cast",
                               .vector = array::vector_form("cast", signature),
                               .id = uint64_t(from << 16 | to << 8),
                               .types = signature};
}

void clear_float_errors() { array::take_exceptions(); }

void give_float_errors(const char* name) {
    if (const int raised = array::take_exceptions()) give_float_errors(name, numpy_flags(raised));
}

void give_float_errors(const char* name, int flags) {
    if (PyUFunc_GiveFloatingpointErrors(name, flags) < 0) throw nb::python_error();
}

void import_ufuncs() {
    if (_import_umath() < 0) throw nb::python_error();
}

}  // namespace starloom::arrays
