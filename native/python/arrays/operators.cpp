#include "python/arrays/operators.hpp"

#include "engine/small_vector.hpp"
#include "python/arrays/callers.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/function.hpp"
#include "python/arrays/recording.hpp"

namespace starloom::arrays {
namespace {

using array::limits;

struct Operator {
    const char* name;  // in Python's `operator`
    const char* ufunc_name;
    int slot, in_place_slot;
    Ufunc* ufunc = nullptr;
    PyObject *plain = nullptr, *plain_in_place = nullptr;
};

// The comparisons come first, in the order of Py_LT to Py_GE.
Operator operators[] = {
    {"lt", "less", 0, 0},
    {"le", "less_equal", 0, 0},
    {"eq", "equal", 0, 0},
    {"ne", "not_equal", 0, 0},
    {"gt", "greater", 0, 0},
    {"ge", "greater_equal", 0, 0},
    {"pow", "power", Py_nb_power, Py_nb_inplace_power},
    {"matmul", "matmul", Py_nb_matrix_multiply, Py_nb_inplace_matrix_multiply},
    {"neg", "negative", Py_nb_negative, 0},
    {"pos", "positive", Py_nb_positive, 0},
    {"abs", "absolute", Py_nb_absolute, 0},
    {"invert", "invert", Py_nb_invert, 0},
    {"divmod", "divmod", Py_nb_divmod, 0},
    {"add", "add", Py_nb_add, Py_nb_inplace_add},
    {"sub", "subtract", Py_nb_subtract, Py_nb_inplace_subtract},
    {"mul", "multiply", Py_nb_multiply, Py_nb_inplace_multiply},
    {"truediv", "divide", Py_nb_true_divide, Py_nb_inplace_true_divide},
    {"floordiv", "floor_divide", Py_nb_floor_divide, Py_nb_inplace_floor_divide},
    {"mod", "remainder", Py_nb_remainder, Py_nb_inplace_remainder},
    {"lshift", "left_shift", Py_nb_lshift, Py_nb_inplace_lshift},
    {"rshift", "right_shift", Py_nb_rshift, Py_nb_inplace_rshift},
    {"and_", "bitwise_and", Py_nb_and, Py_nb_inplace_and},
    {"or_", "bitwise_or", Py_nb_or, Py_nb_inplace_or},
    {"xor", "bitwise_xor", Py_nb_xor, Py_nb_inplace_xor},
};
constexpr int kPower = 6, kMatmul = 7, kFirstUnary = 8, kFirstBinary = 12, kMultiply = 15;
constexpr int64_t kSmallestReused = 256 << 10;  // bytes

PyObject *tiled_ufunc, *tiled_product, *ufunc_for_power, *known_ufuncs, *functions;

[[noreturn]] void refuse(const char* message) {
    PyErr_SetString(PyExc_TypeError, message);
    throw nb::python_error();
}

// NumPy turns `x**2` and a few others into other ufuncs, and which ones depends on its version.
nb::object apply_power(PyObject* base, PyObject* exponent, PyObject* out) {
    PyObject* inputs[] = {base, exponent};
    Argument given;
    if (!as_lazy(base) || !given.read(exponent) || (given.array && !given.array->ndim))
        return as_lazy(base) || as_array(base) ? nb::object()
                                               : apply(*operators[kPower].ufunc, inputs);
    if (given.array) return apply(*operators[kPower].ufunc, inputs, out);
    const nb::object chosen = nb::handle(ufunc_for_power)(lazy(base).type, nb::handle(exponent));
    if (chosen.is_none()) return {};
    return apply(Ufunc::of(chosen.ptr()),
                 {inputs, chosen.is(operators[kPower].ufunc->object()) ? 2u : 1u}, out);
}

nb::object product(PyObject* left, PyObject* right) {
    PyObject* values[] = {left, right};
    if (nb::object result = small_product(left, right, "matmul")) return result;
    return call_tiled(tiled_product, {values, 2}, limits.tile / 2);
}

// Whether NumPy would write the result over this operand.
bool is_reusable(PyObject* operand, PyObject* other) {
    const Array* array = as_lazy(operand);
    if (!array || !PyTypeNum_ISCOMPLEX(array->type) || array->base ||
        array->count * array->item_size < kSmallestReused)
        return false;
#if PY_VERSION_HEX >= 0x030e0000
    if (!PyUnstable_Object_IsUniqueReferencedTemporary(operand)) return false;
#else
    if (Py_REFCNT(operand) > 1) return false;
#endif
    Argument given;
    return given.read(other) &&
           PyArray_CanCastSafely(given.type == kPythonComplex ? NPY_CDOUBLE
                                 : given.type >= kTypeCount   ? NPY_DOUBLE
                                                              : given.type,
                                 array->type) &&
           (!given.array || !given.array->ndim ||
            std::equal(array->shape, array->shape + 2 * array->ndim, given.array->shape,
                       given.array->shape + 2 * given.array->ndim));
}

nb::object operate(int index, PyObject* left, PyObject* right, bool in_place) {
    const Operator& each = operators[index];
    // NumPy turns `a * f(b)` round to reuse the temporary, and a complex product rounds otherwise.
    if (index == kMultiply && !in_place && is_reusable(right, left) && !is_reusable(left, right))
        std::swap(left, right);
    PyObject *values[] = {left, right}, *out = in_place ? left : nullptr;
    const size_t count = right ? 2 : 1;
    nb::object result = index == kPower    ? apply_power(left, right, out)
                        : index != kMatmul ? apply(*each.ufunc, {values, count}, out)
                        : in_place         ? nb::object()
                                           : product(left, right);
    if (result) return result;
    return call_numpy(in_place ? each.plain_in_place : each.plain, {values, count},
                      {.only_reads = in_place ? 0b10u : 0b11u, .opens_lists = false},
                      each.ufunc_name);
}

template <int kIndex, bool kInPlace>
PyObject* binary(PyObject* left, PyObject* right) {
    return for_caller({&left, 1}, [&] { return operate(kIndex, left, right, kInPlace); });
}

template <int kIndex>
PyObject* unary(PyObject* self) {
    return binary<kIndex, false>(self, nullptr);
}

template <bool kInPlace>
PyObject* power(PyObject* base, PyObject* exponent, PyObject* modulus) {
    return modulus == Py_None ? binary<kPower, kInPlace>(base, exponent)
                              : Py_NewRef(Py_NotImplemented);
}

PyObject* compare(PyObject* left, PyObject* right, int comparison) {
    return for_caller({}, [&] { return operate(comparison, left, right, false); });
}

template <int kIndex>
void add_operator(std::vector<PyType_Slot>& slots) {
    auto add = [&](int slot, auto* function) {
        if (slot) slots.push_back({slot, reinterpret_cast<void*>(function)});
    };
    const Operator& each = operators[kIndex];
    if constexpr (kIndex == kPower) {
        add(each.slot, power<false>), add(each.in_place_slot, power<true>);
    } else if constexpr (kIndex >= kFirstUnary && kIndex < kFirstBinary) {
        add(each.slot, unary<kIndex>);
    } else {
        add(each.slot, binary<kIndex, false>), add(each.in_place_slot, binary<kIndex, true>);
    }
    if constexpr (kIndex + 1 < std::size(operators)) add_operator<kIndex + 1>(slots);
}

// In `dt * u`, NumPy's scalar is asked first. Its way to `__array_ufunc__` takes several times as
// long as a small operation, so its slot gets a shorter one to the same call.
template <int kType, int kIndex, binaryfunc PyNumberMethods::* kSlot>
void shorten_from_scalar() {
    static binaryfunc usual;
    usual =
        std::exchange(dtypes[kType]->typeobj->tp_as_number->*kSlot, [](PyObject* a, PyObject* b) {
            if (!as_lazy(b) || !Py_IS_TYPE(a, dtypes[kType]->typeobj)) return usual(a, b);
            return for_caller({}, [&] {
                PyObject* inputs[] = {a, b};
                nb::object result = apply(*operators[kIndex].ufunc, inputs);
                return result ? result : checked(usual(a, b));
            });
        });
}

template <int kType>
void shorten_from_scalars() {
    shorten_from_scalar<kType, kMultiply - 2, &PyNumberMethods::nb_add>();
    shorten_from_scalar<kType, kMultiply - 1, &PyNumberMethods::nb_subtract>();
    shorten_from_scalar<kType, kMultiply, &PyNumberMethods::nb_multiply>();
    shorten_from_scalar<kType, kMultiply + 1, &PyNumberMethods::nb_true_divide>();
}

// For a plain call with no keywords but these.
nb::object apply_with_keywords(PyObject* ufunc, Arguments arguments) {
    PyObject* out = nullptr;
    NPY_CASTING casting = NPY_SAME_KIND_CASTING;
    for (size_t i = 0; i < arguments.keyword_count(); ++i) {
        PyObject *name = arguments.keyword(i), *value = arguments.values[arguments.count + i];
        if (is_text(name, "out") && PyTuple_Check(value) && PyTuple_GET_SIZE(value) == 1) {
            out = PyTuple_GET_ITEM(value, 0);
        } else if (is_text(name, "casting") && is_text(value, "unsafe")) {
            casting = NPY_UNSAFE_CASTING;
        } else if (!(is_text(name, "subok") && PyBool_Check(value))) {
            return {};
        }
    }
    if (ufunc == operators[kMatmul].ufunc->object())
        return out ? nb::object() : product(arguments.values[0], arguments.values[1]);
    return apply(Ufunc::of(ufunc), {arguments.values, arguments.count}, out, casting);
}

}  // namespace

void add_operators(std::vector<PyType_Slot>& slots) {
    slots.push_back({Py_tp_richcompare, reinterpret_cast<void*>(compare)});
    add_operator<kPower>(slots);
}

void find_operators() {
    auto keep = [](nb::object object) { return object.release().ptr(); };
    const nb::object numpy = nb::module_::import_("numpy"),
                     plain = nb::module_::import_("operator");
    for (Operator& each : operators) {
        const std::string name = each.name;
        each.ufunc = &Ufunc::of(numpy.attr(each.ufunc_name).ptr());
        each.plain =
            keep((name == "divmod" ? nb::module_::import_("builtins") : plain).attr(each.name));
        if (each.in_place_slot)
            each.plain_in_place = keep(plain.attr(
                ('i' + name).substr(0, 1 + std::min(name.find('_'), name.size())).c_str()));
    }
    if (!tiled_ufunc) shorten_from_scalars<NPY_DOUBLE>(), shorten_from_scalars<NPY_FLOAT>();
    tiled_ufunc = keep(array_hook("tiled_ufunc"));
    tiled_product = keep(array_hook("tiled_product"));
    ufunc_for_power = keep(array_hook("ufunc_for_power"));
    known_ufuncs = keep(array_hook("UFUNCS"));
    functions = keep(array_hook("FUNCTIONS"));
}

PyObject* array_ufunc(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
    return for_caller({}, [&] {
        if (count < 3 || !PyUnicode_Check(values[1]))
            refuse("__array_ufunc__ takes a ufunc, a method and the inputs");
        PyObject *ufunc = values[0], *method = values[1];
        const Arguments arguments{values + 2, size_t(count - 2), keywords};
        const bool is_call = is_text(method, "__call__");
        const bool is_at = !is_call && is_text(method, "at");
        const bool is_known = PySet_Contains(known_ufuncs, ufunc) > 0;
        if (is_known && is_call && arguments.count <= array::kMostInputs) {
            if (nb::object result = apply_with_keywords(ufunc, arguments)) return result;
        }
        if (is_known && !is_at && (keywords || !is_call)) {
            const bool is_outer = is_text(method, "outer");
            if (nb::object result = call_tiled(tiled_ufunc, {values, size_t(count), keywords},
                                               is_outer ? 128 : limits.smallest_recorded))
                return result;
        }
        const nb::object callee = is_call ? nb::borrow(ufunc) : nb::getattr(ufunc, method);
        const nb::str name(log.times_lines ? nb::handle(ufunc).attr("__name__")
                                           : nb::object(nb::borrow(method)));
        return call_numpy(callee.ptr(), arguments, {.only_reads = is_at ? ~1u : ~0u}, name.c_str());
    });
}

PyObject* array_function(PyObject*, PyObject* const* values, Py_ssize_t count) {
    return for_caller({}, [&] {
        if (count != 4 || !PyTuple_Check(values[2]) || !PyDict_Check(values[3]))
            refuse("__array_function__ takes a function, types, args and kwargs");
        const nb::object names =
            PyDict_GET_SIZE(values[3]) ? checked(PySequence_Tuple(values[3])) : nb::object();
        SmallVector<PyObject*, 8> all;
        for (nb::handle value : nb::borrow<nb::tuple>(values[2])) all.push_back(value.ptr());
        const size_t positional = all.size();
        PyObject* value;
        for (Py_ssize_t at = 0; PyDict_Next(values[3], &at, nullptr, &value);) all.push_back(value);
        PyObject* ours = PyDict_GetItem(functions, values[0]);
        return call_for_dispatcher(ours ? ours : values[0], {all.begin(), positional, names.ptr()});
    });
}

}  // namespace starloom::arrays
