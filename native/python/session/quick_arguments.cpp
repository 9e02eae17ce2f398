#include "python/session/quick_arguments.hpp"

#include "pool/pages.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/opener.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/calls/digest.hpp"

namespace starloom {
namespace {

// The pool has to hear of the first write to one of its blocks; see FirstWrites.
bool may_be_first_write(PyArrayObject* array, Mode mode) {
    return mode == Mode::Out &&
           reinterpret_cast<uintptr_t>(PyArray_DATA(array)) % pages::kHugePage == 0;
}

std::span<PyObject* const> items_of(PyObject* tuple) {
    return {PySequence_Fast_ITEMS(tuple), size_t(PyTuple_GET_SIZE(tuple))};
}

}  // namespace

QuickArguments::QuickArguments(const Call& call) : call_(call) {}

QuickArguments::~QuickArguments() {
    if (writes_) writes_->remove({records_.begin(), records_.size()});
    for (PyObject* object : owned_) Py_DECREF(object);
}

uint64_t QuickArguments::read() {
    if (call_.callable.body_owner) return 0;  // it has options
    Digest digest;
    digest.add(call_.callable.body->id);
    digest.add(reinterpret_cast<uintptr_t>(&call_.plan));
    auto add = [&](PyObject* object, Mode mode) {
        if (!is_ordinary_array(object, mode)) return false;
        return digest.add(as_array(object)), !may_be_first_write(as_array(object), mode);
    };
    for (const Parameter& parameter : call_.plan.parameters) {
        PyObject* argument = call_.argument_for(parameter);
        if (parameter.in_footprint) return 0;
        if (add(argument, parameter.mode)) continue;
        if (!writes(parameter.mode) && is_builtin_scalar(argument)) {
            digest.add(uint64_t{0});
            continue;
        }
        if (!read_record(argument, parameter.mode)) return 0;
        // Whether the body may use something of the class is known for a rule, once and for all.
        digest.add(records_.back().rule()->number);
        for (PyObject* part : items_of(records_.back().parts)) {
            if (!add(part, parameter.mode) && !is_builtin_scalar(part)) return 0;
        }
    }
    return digest.hash;
}

bool QuickArguments::read_record(PyObject* object, Mode mode) {
    PyTypeObject* type = Py_TYPE(object);
    if ((mode != Mode::In && mode != Mode::InOut) || type->tp_call ||
        !PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) || as_future(object) || is_scalar(object) ||
        std::ranges::count(records_, object, &Node::object))
        return false;
    Node record{};
    record.object = object, record.mode = mode, record.kind = Kind::Instance;
    record.extra = keep(rule_of_type(type));
    const Rule& rule = *record.rule();
    if (rule.kind != Kind::Instance || !rule.has_members || rule.by_reference) return false;
    record.parts = keep(read_parts(record, object));
    records_.push_back(record);
    return record.part_count() > 0;
}

bool QuickArguments::deliver() {
    for (const Parameter& parameter : call_.plan.parameters) {
        PyObject *argument = call_.argument_for(parameter), *given = argument;
        if (PyArray_CheckExact(argument)) {
            given = deliver_array(argument, parameter.mode);
        } else if (holders_.size() < records_.size() &&
                   records_[holders_.size()].object == argument) {
            given = deliver_record(records_[holders_.size()]);
        } else if (parameter.declared && argument != Py_None) {
            accesses_.push_back({Layout::identity(argument), parameter.mode, nullptr});
        }
        if (!given) return false;
        given_.push_back(given);
    }
    return true;
}

inline PyObject* QuickArguments::deliver_array(PyObject* object, Mode mode) {
    for (const Array& earlier : arrays_) {
        if (earlier.original == object)
            return earlier.is_written || writes(mode) ? nullptr : earlier.given;
    }
    auto* array = reinterpret_cast<PyArrayObject*>(object);
    accesses_.push_back({layout_of(array), mode, nullptr});
    if (accesses_.back().layout.empty()) accesses_.pop_back();
    PyObject* given = object;
    if (!writes(mode) && PyArray_ISWRITEABLE(array)) {
        given = keep(checked(PyArray_View(array, nullptr, nullptr)));
        PyArray_CLEARFLAGS(reinterpret_cast<PyArrayObject*>(given), NPY_ARRAY_WRITEABLE);
    }
    arrays_.push_back({object, given, writes(mode)});
    return given;
}

// As in a Delivery, one that is written goes to the body itself, and any other is copied.
PyObject* QuickArguments::deliver_record(const Node& record) {
    accesses_.push_back({Layout::identity(record.object), record.mode, nullptr});
    const bool is_written = writes(record.mode);
    PyObject* parts = is_written ? record.parts : keep(copy_tuple(record.parts));
    for (Py_ssize_t i = 0; i < record.part_count(); ++i) {
        PyObject* part = record.part_at(i).ptr();
        if (!PyArray_CheckExact(part)) continue;
        PyObject* given = deliver_array(part, record.mode);
        if (!given) return nullptr;
        if (given != part) replace_item(parts, i, given);
    }
    PyObject* given = is_written ? record.object : keep(make_blank(record));
    if (!is_written) assign_parts(record, given, parts);
    holders_.push_back({given, parts});
    return given;
}

bool QuickArguments::are_current() const {
    return std::ranges::all_of(records_, [](const Node& record) {
        return surely_has_parts(record, record.object, record.parts);
    });
}

void QuickArguments::count_writes(PendingWrites& writes) {
    if (!records_.empty()) (writes_ = &writes)->add({records_.begin(), records_.size()});
}

bool QuickArguments::are_unchanged() const {
    for (const Array& array : arrays_) {
        if (array.given != array.original &&
            !PyArray_SAMESHAPE(as_array(array.given), as_array(array.original)))
            return false;
    }
    for (uint32_t i = 0; i < records_.size(); ++i) {
        if (!surely_has_parts(records_[i], holders_[i].object, holders_[i].parts)) return false;
    }
    return true;
}

void QuickArguments::describe(Description& into) const {
    Opener opener(into, nullptr, Opener::Purpose::Order);
    opener.assume({records_.begin(), records_.size()});
    for (const Parameter& parameter : call_.plan.parameters)
        opener.add_argument(call_.argument_for(parameter), parameter);
}

}  // namespace starloom
