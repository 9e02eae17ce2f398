#include "python/arrays/fallback.hpp"

#include "engine/small_vector.hpp"
#include "exec/work.hpp"
#include "pool/host_pool.hpp"
#include "python/arrays/callers.hpp"
#include "python/arrays/ranks/gathering.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/workers.hpp"
#include "python/pooled_arrays.hpp"

namespace starloom::arrays {
namespace {

// Deeper arrays reach NumPy through the buffer protocol.
constexpr int kDeepestList = 6;

bool is_list(PyObject* object) { return PyList_CheckExact(object) || PyTuple_CheckExact(object); }

// Whether an argument that is no sl.Array could ask for so many elements: as a length, a shape, a
// plain array or the name of a file.
bool hints_at(PyObject* object, double many) {
    auto size_of = [&](PyObject* number) {
        int overflow;
        return PyLong_CheckExact(number)
                   ? std::abs(double(PyLong_AsLongLongAndOverflow(number, &overflow)))
               : PyFloat_Check(number)             ? std::abs(PyFloat_AS_DOUBLE(number))
               : PyArray_IsScalar(number, Integer) ? many
                                                   : 1.0;
    };
    if (PyArrayObject* array = as_array(object)) return PyArray_SIZE(array) >= many;
    if (PyUnicode_Check(object) || PySlice_Check(object)) return true;
    static Name path("__fspath__"), file("readinto");
    if (!is_list(object))
        return size_of(object) >= many ||
               (!is_scalar(object) && (_PyType_Lookup(Py_TYPE(object), path.get()) ||
                                       _PyType_Lookup(Py_TYPE(object), file.get())));
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(object);
    double count = length > NPY_MAXDIMS ? length : 1;
    for (Py_ssize_t i = 0; length <= NPY_MAXDIMS && i < length; ++i) {
        PyObject* item = PySequence_Fast_GET_ITEM(object, i);
        count *= PyFloat_Check(item) ? 1 : PySlice_Check(item) ? many : size_of(item);
    }
    return count >= many;
}

thread_local int overrides_running = 0;

class Fallback {
  public:
    Fallback(Arguments arguments, Manner manner, const char* name)
        : arguments_(arguments), manner_(manner), name_(name) {}
    Fallback(const Fallback&) = delete;
    ~Fallback() {
        drop_views();
        close_gathered(true);
        for (const Given& given : given_) Py_DECREF(given.array->object());
    }

    nb::object call(PyObject* function) {
        for (size_t i = 0; i < arguments_.total(); ++i) {
            const bool only_reads = i < arguments_.count && i < 32 && manner_.only_reads >> i & 1;
            nb::object converted = convert(arguments_.values[i], only_reads, 0);
            plain_.push_back(converted ? converted.release().ptr()
                                       : Py_NewRef(arguments_.values[i]));
        }
        is_large_ |= given_.empty() && std::ranges::any_of(plain_, [](PyObject* each) {
                         return hints_at(each, HostPool::kSmallest / 8);
                     });
        // The arrays that NumPy found are where this does not look, and it would find them again.
        nb::object callee = manner_.is_dispatched && given_.empty()
                                ? nb::getattr(function, "_implementation", function)
                                : nb::borrow(function);
        callee = as_from_caller(std::move(callee));
        // Workers can get on while NumPy makes a large array from nothing, as with random numbers.
        if (is_large_ && given_.empty() && !log.operations().empty() && !has_joined_ranks &&
            !is_inside_task() && std::ranges::any_of(plain_, [](PyObject* each) {
                return !PyUnicode_Check(each) && hints_at(each, 4 * array::limits.tile);
            }))
            flush({});
        make_room_for_allocation();
        nb::object result = is_large_ ? run_large(callee) : run(callee);
        if (result && !is_scalar(result)) {
            stays_plain_ = expects_plain(manner_);
            result = wrap(result, 0);
        }
        drop_views();
        if (result) return close_gathered(false), protect_exposed(), result;
        nb::python_error error;
        protect_exposed();
        throw error;
    }

  private:
    struct Given {
        Array* array;
        PyObject* view;  // `plain_` keeps it alive
        bool is_gathered, is_written;
    };

    // Null if nothing in it needs converting.
    nb::object convert(PyObject* object, bool only_reads, int depth) {
        if (Array* array = as_lazy(object)) {
            const bool is_gathered =
                ranks::is_split(*array) && ranks::open_view(*array, !only_reads, name_);
            if (!is_gathered) settle(*array, !only_reads, name_);
            nb::object view = plain_view(*array);
            given_.push_back({array, view.ptr(), is_gathered, !only_reads});
            Py_INCREF(object);
            is_large_ |= array->count * array->item_size >= int64_t(HostPool::kSmallest);
            return view;
        }
        if (!is_list(object) || !manner_.opens_lists || depth == kDeepestList) return {};
        nb::object copy;
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
            PyObject* borrowed = PySequence_Fast_GET_ITEM(object, i);
            if (!as_lazy(borrowed) && !is_list(borrowed)) continue;
            const nb::object item = nb::borrow(borrowed);
            nb::object converted = convert(item.ptr(), only_reads, depth + 1);
            if (!converted) continue;
            if (!copy) copy = checked(PySequence_List(object));
            if (PyList_SetItem(copy.ptr(), i, converted.release().ptr()) < 0)
                throw nb::python_error();
        }
        return copy && PyTuple_CheckExact(object) ? checked(PyList_AsTuple(copy.ptr())) : copy;
    }

    nb::object run(nb::handle function) {
        if (manner_.overrides) ++overrides_running;
        PyObject* result = stop_here_at_shutdown([&] {
            return PyObject_Vectorcall(function.ptr(), plain_.begin(), arguments_.count,
                                       arguments_.keywords);
        });
        if (manner_.overrides) --overrides_running;
        return nb::steal(result);
    }

    // Its results and temporaries come from the pool, so that both share one peak.
    nb::object run_large(nb::handle function) {
        Line* line = log.times_lines ? &current_line() : nullptr;
        const Clock::time_point start = line ? Clock::now() : Clock::time_point();
        const PoolForNumpy pool;
        nb::object result = [&] {
            Unlocked parallel;
            return run(function);
        }();
        if (line) line->delays[name_].numpy_ns += nanoseconds(Clock::now()) - nanoseconds(start);
        return result;
    }

    nb::object wrap(nb::handle result, int depth) {
        if (PyArray_CheckExact(result.ptr())) return wrap_array(result);
        const bool is_named = PyTuple_Check(result.ptr()) && !is_list(result.ptr());
        if (depth > 1 || !(is_list(result.ptr()) || (is_named && nb::hasattr(result, "_make"))))
            return nb::borrow(result);
        // A long list, as from `tolist`, holds one kind of thing.
        const Py_ssize_t size = PySequence_Fast_GET_SIZE(result.ptr());
        if (PyList_Check(result.ptr()) && !(size && as_array(PyList_GET_ITEM(result.ptr(), 0))))
            return nb::borrow(result);
        nb::list items;
        for (nb::handle item : result) items.append(wrap(item, depth + 1));
        if (is_named) return result.attr("_make")(items);
        return PyList_Check(result.ptr()) ? nb::object(items) : nb::tuple(items);
    }

    nb::object wrap_array(nb::handle result) {
        for (const Given& given : given_) {
            if (given.view == result.ptr()) return nb::borrow(given.array->object());
        }
        const bool was_given =
            Py_REFCNT(result.ptr()) > 1 && !manner_.adopts &&
            std::ranges::any_of(plain_, [&](PyObject* argument) {
                return argument == result.ptr() ||
                       (PyTuple_Check(argument) &&
                        std::count(PySequence_Fast_ITEMS(argument),
                                   PySequence_Fast_ITEMS(argument) + PyTuple_GET_SIZE(argument),
                                   result.ptr()));
            });
        nb::object adopted = was_given || stays_plain_ ? nb::object() : adopt(as_array(result));
        if (!adopted) return nb::borrow(result);
        for (const Given& given : given_) {
            Array* array = given.array;
            if (array->storage != lazy(adopted).storage) continue;
            lazy(adopted).base = Py_NewRef(array->base ? array->base : array->object());
            break;
        }
        return adopted;
    }

    void drop_views() {
        for (PyObject* value : plain_) Py_DECREF(value);
        plain_.clear();
    }

    void close_gathered(bool has_failed) {
        for (Given& given : given_) {
            if (std::exchange(given.is_gathered, false))
                ranks::close_view(*given.array, given.is_written, name_, has_failed);
        }
    }

    // A view that outlives the call can be written, so what was waiting to read must do so now.
    void protect_exposed() {
        for (const Given& given : given_) {
            Storage& storage = *given.array->storage;
            const array::Demand demand{&storage.buffer, true};
            if (storage.buffer.is_in_use() && storage.is_exposed())
                settle_without_fail({&demand, 1}, name_);
        }
    }

    const Arguments arguments_;
    const Manner manner_;
    const char* const name_;
    SmallVector<PyObject*, 8> plain_;
    SmallVector<Given, 8> given_;
    bool is_large_ = false, stays_plain_ = false;
};

struct Survey {
    int64_t smallest;
    bool is_worthwhile = false, is_foreign = false;

    void look_at(PyObject* object, int depth) {
        static Name array_method("__array__");
        if (const Array* array = as_lazy(object)) {
            is_worthwhile |=
                array->ndim && (array->count >= smallest || ranks::counts_as_pending(*array));
        } else if (is_list(object) && depth < 2) {
            for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
                look_at(PySequence_Fast_GET_ITEM(object, i), depth + 1);
        } else if (PyArray_CheckExact(object)) {
            is_foreign |= type_number(PyArray_DESCR(as_array(object))) < 0;
        } else if (!is_scalar(object) && !PyType_Check(object)) {
            is_foreign |= _PyType_Lookup(Py_TYPE(object), array_method.get()) != nullptr;
        }
    }
};

}  // namespace

bool expects_plain(const Manner& manner) {
    return manner.gives_plain || is_inside_task() ||
           (manner.overrides && (overrides_running || is_called_by_library()));
}

nb::object call_numpy(PyObject* function, Arguments arguments, Manner manner, const char* name) {
    return Fallback(arguments, manner, name).call(function);
}

nb::object call_tiled(PyObject* function, Arguments arguments, int64_t smallest) {
    Survey survey{std::min(smallest, array::limits.tile)};
    for (size_t i = 0; i < arguments.total(); ++i) survey.look_at(arguments.values[i], 0);
    if (!survey.is_worthwhile || survey.is_foreign || is_inside_task()) return {};
    const OnBehalfOfCaller caller;
    nb::object result = checked(
        PyObject_Vectorcall(function, arguments.values, arguments.count, arguments.keywords));
    return result.is(Py_NotImplemented) ? nb::object() : result;
}

}  // namespace starloom::arrays
