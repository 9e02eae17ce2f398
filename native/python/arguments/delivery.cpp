#include "python/arguments/delivery.hpp"

#include "python/arguments/checksums.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/arguments/reductions.hpp"
#include "python/devices.hpp"
#include "python/references.hpp"

namespace starloom {
namespace {

// Among a copied function's globals: the real ones, and pairs of a copied cell and the real one.
Name real_globals("__real_globals__"), real_cells("__real_cells__");

// What imports, warnings and tracebacks look for among a function's globals.
void copy_module_names(PyObject* from, PyObject* to) {
    if (PyDict_SetItem(to, real_globals.get(), from) < 0) throw nb::python_error();
    static Name names[] = {"__name__",   "__builtins__", "__package__",        "__spec__",
                           "__loader__", "__file__",     "__warningregistry__"};
    for (Name& name : names) {
        PyObject* value = PyDict_GetItem(from, name.get());
        if (value && PyDict_SetItem(to, name.get(), value) < 0) throw nb::python_error();
    }
}

// Free-threaded CPython leaves a function to the garbage collector unless its code is nested, and
// the copy would keep its globals alive until then. So it gets its real code only afterwards.
nb::object new_function(PyObject* code, nb::handle globals, PyObject* name) {
#ifdef Py_GIL_DISABLED
    static PyObject* nested = nullptr;
    if (!nested) {
        PyCodeObject* empty = PyCode_NewEmpty("", "", 0);
        if (!empty) throw nb::python_error();
        empty->co_flags |= CO_NESTED;
        nested = reinterpret_cast<PyObject*>(empty);
    }
    nb::object function = checked(PyFunction_NewWithQualName(nested, globals.ptr(), name));
    Py_SETREF(reinterpret_cast<PyFunctionObject*>(function.ptr())->func_code, Py_NewRef(code));
    return function;
#else
    return checked(PyFunction_NewWithQualName(code, globals.ptr(), name));
#endif
}

nb::object blank_function(PyObject* function, nb::handle globals) {
    auto* original = reinterpret_cast<PyFunctionObject*>(function);
    nb::object copy = new_function(original->func_code, globals, original->func_qualname);
    auto* made = reinterpret_cast<PyFunctionObject*>(copy.ptr());
    auto share = [&](PyObject* PyFunctionObject::* field) {
        Py_XSETREF(made->*field, Py_XNewRef(original->*field));
    };
    for (auto field : {&PyFunctionObject::func_name, &PyFunctionObject::func_doc,
                       &PyFunctionObject::func_module, &PyFunctionObject::func_dict,
                       &PyFunctionObject::func_annotations, &PyFunctionObject::func_defaults,
                       &PyFunctionObject::func_kwdefaults, &PyFunctionObject::func_closure}) {
        share(field);
    }
#if PY_VERSION_HEX >= 0x030E0000
    share(&PyFunctionObject::func_annotate);
#endif
    return copy;
}

// Copied helpers and their globals refer to each other. Left to the collector, such a cycle would
// keep large arrays for hundreds of calls. The caller has one reference.
bool is_kept_only_by_itself(PyObject* names) {
    if (Py_REFCNT(names) == 1) return false;
    Py_ssize_t references = 1;
    auto count = [&](PyObject* value) {
        references += PyFunction_Check(value) && Py_REFCNT(value) == 1 &&
                      PyFunction_GET_GLOBALS(value) == names;
    };
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(names, &at, nullptr, &value);) {
        count(value);
        if (Py_REFCNT(value) > 1 || !nb::isinstance<Callable>(value)) continue;
        const nb::handle functions = nb::inst_ptr<Callable>(value)->functions;
        if (!functions || Py_REFCNT(functions.ptr()) > 1) continue;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(functions.ptr()); ++i)
            count(PyTuple_GET_ITEM(functions.ptr(), i));
    }
    return references == Py_REFCNT(names);
}

}  // namespace

nb::object with_real_variables(PyObject* function) {
    PyObject* names = PyFunction_GET_GLOBALS(function);
    const nb::object real = nb::borrow(PyDict_GetItem(names, real_globals.get()));
    if (!real) return {};
    nb::object made = blank_function(function, real);
    const nb::object pairs = nb::borrow(PyDict_GetItem(names, real_cells.get()));
    PyObject* cells = PyFunction_GET_CLOSURE(function);
    if (!pairs || !cells) return made;
    const nb::object closure = copy_tuple(cells);
    for (nb::handle pair : pairs) {
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(cells); ++i) {
            if (pair[0].ptr() == PyTuple_GET_ITEM(cells, i)) replace_item(closure, i, pair[1]);
        }
    }
    if (PyFunction_SetClosure(made.ptr(), closure.ptr()) < 0) throw nb::python_error();
    return made;
}

Delivery::Delivery(const Description& description, const Job* job, Reductions* reductions,
                   const Devices* devices)
    : description(description), job_(job), reductions_(reductions), devices_(devices) {
    for (int i = 0; i < description.size(); ++i) given_.push_back(nullptr);
}

Delivery::~Delivery() {
    for (const auto& [real, names] : private_names_) Py_INCREF(names);
    for (PyObject* object : owned_) Py_DECREF(object);
    for (size_t i = private_names_.size(); i-- > 0;) {
        PyObject* names = private_names_[i].second;
        if (is_kept_only_by_itself(names)) PyDict_Clear(names);
        Py_DECREF(names);
    }
}

PyObject* Delivery::keep(nb::object object) {
    owned_.push_back(object.ptr());
    return object.release().ptr();
}

void Delivery::set(int node, nb::object object) {
    if (object.ptr() != description.nodes[node].object) given_[node] = keep(std::move(object));
}

nb::object Delivery::private_copy_or_self(int index, int place) {
    const Node& node = description.nodes[index];
    if (node.mode == Mode::Reduce && reductions_ && PyArray_SIZE(node.array()))
        return reductions_->private_copy(*job_, description, index, place);
    return nb::borrow(node.object);
}

std::span<Delivery::Placed> Delivery::place_on(nb::handle worker, int place) {
    worker_ = worker;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        if (node.kind != Kind::Array || !node.has(kArgument)) continue;
        PyObject* host = keep(private_copy_or_self(i, place));
        placed_.push_back({i, as_array(host), node.mode, node.has(kFresh), nullptr});
    }
    return {placed_.begin(), placed_.size()};
}

void Delivery::deliver_array(int index) {
    const Node& node = description.nodes[index];
    PyArrayObject* array = node.array();
    // A slice made for this call alone can be locked as it is, which saves making a view.
    const bool ours_alone = description.is_flat && has_one_reference(node.object) &&
                            !reinterpret_cast<PyArrayObject_fields*>(array)->weakreflist;
    if (node.mode == Mode::Reduce) set(index, private_copy_or_self(index, kHost));
    if (devices_ && !given_[index]) devices_->fetch(array, node.mode, node.has(kFresh));
    if (writes(node.mode) || node.has(kDeclared) || !PyArray_ISWRITEABLE(array)) return;
    if (!ours_alone) given_[index] = keep(checked(PyArray_View(array, nullptr, nullptr)));
    PyArray_CLEARFLAGS(as_array(given(index)), NPY_ARRAY_WRITEABLE);
}

void Delivery::borrow_resident(int index) {
    const Node& node = description.nodes[index];
    const nb::handle resident = node.object;
    if (!job_ || !node.has(kDirect)) return set(index, resident.attr("original"));
    auto loan = std::ranges::find_if(loans_, [&](const Loan& other) {
        return same_view(description.nodes[other.node].array(), node.array());
    });
    if (loan == loans_.end()) {
        const nb::handle coherence = or_none(devices_ ? devices_->coherence() : nb::handle());
        nb::object lent =
            resident.attr("lend")(worker_ ? worker_.attr("device") : nb::none(), coherence);
        loan = loans_.insert(loan, {index, lent, false});
    }
    loan->written |= writes(node.mode);
    set(index, loan->lent);
    if (writes(node.mode) || !as_array(loan->lent)) return;
    set(index, checked(PyArray_View(as_array(loan->lent), nullptr, nullptr)));
    PyArray_CLEARFLAGS(as_array(given(index)), NPY_ARRAY_WRITEABLE);
}

void Delivery::prepare() {
    const int size = description.size();
    for (int i = 0; i < size; ++i) {
        const Node& node = description.nodes[i];
        if (node.kind == Kind::Resident) borrow_resident(i);
        if (node.kind != Kind::Array) continue;
        if (!worker_ || !node.has(kArgument)) {
            deliver_array(i);
        } else if (node.has(kCaptured)) {
            devices_->fetch(node.array(), Mode::In, false);
        }
    }
    for (const Placed& array : placed_) given_[array.node] = array.on_device;
    if (description.is_flat) return;

    for (int i = 0; i < size; ++i) {
        given_parts_.push_back(nullptr);
        is_made_.push_back(description.nodes[i].kind < Kind::Data);
    }
    for (int i = 0; i < size; ++i) {
        const Node& node = description.nodes[i];
        if (node.has(kWatched) && node.is_mutable() && !node.is_written()) verify_holder(i);
        if (node.kind == Kind::Namespace && !node.has(kPinned)) make(i);
    }
    for (int i = 0; job_ && i < size; ++i) {
        const Node& node = description.nodes[i];
        if (needs_checksum(node, description.defeats_read_only && !worker_, job_->body->id))
            checksums_.emplace_back(i, checksum(node.array()));
    }
    copies_written_ = replaces_part_of_written();
    // The order of a walk matters only between things that have to be made.
    auto is_to_make = [&](const Node& node) {
        return node.kind >= Kind::Data &&
               (node.kind == Kind::Variable || !is_assignable(node) || is_copied(node));
    };
    const auto first = std::ranges::find_if(description.nodes, is_to_make);
    if (first == description.nodes.end()) return;
    if (std::none_of(first + 1, description.nodes.end(), is_to_make))
        return fill(first - description.nodes.begin());
    description.walk([](int) {}, [&](int node) { fill(node); });
}

void Delivery::adopt(PyObject* const* roots) {
    for (size_t i = 0; i < description.roots.size(); ++i) {
        if (const int node = description.roots[i].node; node >= 0) set(node, nb::borrow(roots[i]));
    }
}

void Delivery::adopt_parts(PyObject* holder, PyObject* parts) {
    for (const Description::Root& root : description.roots) {
        if (root.node < 0 || given(root.node) != holder) continue;
        given_parts_[root.node] = parts;
        description.for_each_edge(root.node, [&](const Edge& edge) {
            set(edge.node, nb::borrow(PyTuple_GET_ITEM(parts, edge.part)));
        });
    }
}

void Delivery::prepare_with(nb::handle replace) {
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        const bool is_data =
            node.kind == Kind::Array || (is_alias(node.kind) && node.kind != Kind::Local);
        if (is_data && !node.has(kPinned)) set(i, replace(nb::handle(node.object)));
        given_parts_.push_back(nullptr);
        is_made_.push_back(is_data || node.kind < Kind::Data || node.kind == Kind::Function);
    }
    description.walk([](int) {}, [&](int node) { fill(node); });
}

// A written holder normally goes to the body itself. If its future, say, has to give way to a
// value, the body gets a copy, and its changes are put into the original afterwards.
bool Delivery::replaces_part_of_written() const {
    bool found = false;
    for (int i = 0; i < description.size() && !found; ++i) {
        const Node& node = description.nodes[i];
        if (!is_holder(node.kind) || node.kind == Kind::Variable || !node.is_written()) continue;
        description.for_each_edge(i, [&](const Edge& edge) {
            const Node& inner = description.nodes[edge.node];
            const bool stays = inner.kind == Kind::Foreign && !inner.has(kDirect);
            found |= edge.kind == Edge::Part && !inner.has(kPinned) &&
                     (given_[edge.node] || (is_alias(inner.kind) && inner.parts && !stays));
        });
    }
    return found;
}

bool Delivery::is_copied(const Node& node) const {
    if (node.has(kPinned) || !node.parts) return false;
    return !node.is_written() || (copies_written_ && node.last_edge >= 0);
}

// A holder that can be assigned to is only made here, and gets its parts in `fill`.
PyObject* Delivery::make(int index) {
    if (std::exchange(is_made_[index], true)) return given(index);
    const Node& node = description.nodes[index];
    if (node.kind == Kind::Variable) {
        make_variable(index);
    } else if (is_alias(node.kind)) {
        if (!node.parts || (node.kind == Kind::Foreign && !node.has(kDirect))) return node.object;
        given_[index] = node.last_edge < 0 ? node.part_at(0).ptr()
                                           : make(description.edges[node.last_edge].node);
    } else if (node.has(kPinned)) {
        return node.object;
    } else if (node.kind == Kind::Function) {
        set(index, blank_function(node.object, private_names(PyFunction_GET_GLOBALS(node.object))));
    } else if (node.kind == Kind::Namespace) {
        const nb::handle space = node.object;
        set(index, checked(PyModule_NewObject(nb::object(space.attr("__name__")).ptr())));
        PyObject* names = PyModule_GetDict(given(index));
        PyObject* real = PyType_Check(space.ptr()) ? space.ptr() : PyModule_GetDict(space.ptr());
        private_names_.emplace_back(real, names);
        if (PyDict_Check(real)) copy_module_names(real, names);
    } else if (is_assignable(node)) {
        if (is_copied(node)) set(index, make_blank(node));
    } else if (node.parts) {
        const nb::object parts = make_parts(index);
        if (parts.ptr() == node.parts && !(node.is_mutable() && !node.is_written()))
            return node.object;
        set(index, rebuild(node, parts));
        const bool is_read_back = node.is_mutable() && !node.rule()->is_unchanged;
        given_parts_[index] = keep(is_read_back ? read_parts(node, given(index)) : parts);
    }
    return given(index);
}

nb::object Delivery::make_parts(int index) {
    if (Py_EnterRecursiveCall(" while copying a task's arguments")) throw nb::python_error();
    struct Leave {
        ~Leave() { Py_LeaveRecursiveCall(); }
    } leave;
    const Node& node = description.nodes[index];
    nb::object parts = nb::borrow(node.parts);
    description.for_each_edge(index, [&](const Edge& edge) {
        if (edge.part < 0) return;
        const Node& inner = description.nodes[edge.node];
        // A closure's arrays stay on the host, also when the same one is an argument.
        const bool stays = worker_ && inner.kind == Kind::Array && inner.has(kArgument) &&
                           !node.has(kArgument) && !edge.parameter;
        PyObject* given = stays ? inner.object : make(edge.node);
        if (given == node.part_at(edge.part).ptr()) return;
        if (parts.ptr() == node.parts) parts = copy_tuple(node.parts);
        replace_item(parts, edge.part, given);
    });
    return parts;
}

// Only a copied function or a copied module asks for this.
void Delivery::make_variable(int index) {
    const Node& node = description.nodes[index];
    const nb::object parts = make_parts(index);
    if (!PyCell_Check(node.object)) {
        given_[index] = private_names(node.object).ptr();
    } else if (node.is_written() && (parts.ptr() == node.parts || node.has(kPinned))) {
        return;
    } else {
        set(index, checked(PyCell_New(nullptr)));
    }
    assign_parts(node, given(index), parts);
    given_parts_[index] = keep(parts);
}

nb::handle Delivery::private_names(PyObject* container) {
    for (const auto& [real, names] : private_names_) {
        if (real == container) return names;
    }
    PyObject* names = keep(nb::dict());
    private_names_.emplace_back(container, names);
    copy_module_names(container, names);
    return names;
}

void Delivery::fill(int index) {
    const Node& node = description.nodes[index];
    if (node.kind == Kind::Variable || make(index) == node.object) return;
    if (node.kind == Kind::Function || node.kind == Kind::Namespace) return fill_function(index);
    if (!is_assignable(node)) return;
    given_parts_[index] = keep(make_parts(index));
    assign_parts(node, given(index), given_parts_[index]);
}

void Delivery::fill_function(int index) {
    const Node& node = description.nodes[index];
    description.for_each_edge(index, [&](const Edge& edge) {
        if (!(edge.flags & kPinned)) make(edge.node);
    });
    if (node.kind != Kind::Function) return;
    PyObject* copy = given(index);
    if (PyObject* cells = PyFunction_GET_CLOSURE(node.object)) {
        const nb::object closure = copy_tuple(cells);
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(cells); ++i) {
            const int variable = description.find(PyTuple_GET_ITEM(cells, i));
            if (variable < 0 || !given_[variable]) continue;
            replace_item(closure, i, given(variable));
            const nb::handle pairs =
                PyDict_SetDefault(PyFunction_GET_GLOBALS(copy), real_cells.get(), nb::list().ptr());
            if (!pairs) throw nb::python_error();
            nb::borrow<nb::list>(pairs).append(nb::make_tuple(
                nb::handle(given(variable)), nb::handle(PyTuple_GET_ITEM(cells, i))));
        }
        if (PyFunction_SetClosure(copy, closure.ptr()) < 0) throw nb::python_error();
    }
    if (!node.parts) return;
    const nb::object defaults = make_parts(index);
    if (PyFunction_SetDefaults(copy, PyTuple_GET_ITEM(defaults.ptr(), 0)) < 0 ||
        PyFunction_SetKwDefaults(copy, PyTuple_GET_ITEM(defaults.ptr(), 1)) < 0)
        throw nb::python_error();
}

std::vector<Delivery::Change> Delivery::finish() const {
    std::vector<Change> changes;
    for (const Loan& loan : loans_) {
        if (loan.written)
            nb::handle(description.nodes[loan.node].object).attr("take_back")(loan.lent);
    }
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        if (!node.is_mutable() || !node.is_written() || !node.parts) continue;
        if (given_[i] && !is_assignable(node)) continue;
        if (surely_has_parts(node, given(i), given_parts(i))) continue;
        nb::object parts = read_parts(node, given(i));
        if (!same_parts(parts, given_parts(i))) changes.push_back({i, std::move(parts)});
    }
    return changes;
}

void Delivery::verify() const {
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        if (!node.is_mutable() || !node.parts) continue;
        const bool is_copy = given_[i] && node.kind != Kind::Variable;
        if (node.is_written() ? is_copy && !is_assignable(node) : is_copy || node.has(kWatched))
            verify_holder(i);
    }
    for (const auto& [node, before] : checksums_) {
        PyArrayObject* array = description.nodes[node].array();
        auto writes_it = [&](const Node& other) {
            return other.array() && writes(other.mode) &&
                   overlap(layout_of(other.array()), layout_of(array));
        };
        if (checksum(array) != before && std::ranges::none_of(description.nodes, writes_it))
            raise(hook("changed_array")(description.name_of(node)));
    }
}

void Delivery::verify_shapes() const {
    for (int i = 0; !worker_ && i < description.size(); ++i) {
        if (!given_[i] || description.nodes[i].kind != Kind::Array) continue;
        if (!PyArray_SAMESHAPE(description.nodes[i].array(), as_array(given_[i])))
            raise(hook("changed_array")(description.name_of(i)));
    }
}

void Delivery::verify_holder(int index) const {
    const Node& node = description.nodes[index];
    if (node.rule() && node.rule()->is_live) return;  // its array can't be written
    const bool is_copy = given_[index] && node.kind != Kind::Variable;
    const nb::handle holder = is_copy ? given_[index] : node.object;
    const nb::handle before = is_copy ? given_parts(index) : node.parts;
    const bool has_own_test = is_copy && node.rule() && node.rule()->is_unchanged;
    if (has_own_test && node.rule()->is_unchanged(holder, before).is(Py_True)) return;
    if (surely_has_parts(node, holder, before)) return;
    const nb::object after = read_parts(node, holder);
    if (!has_own_test && same_parts(before, after)) return;
    hook("check_change")(description.to_python(index), is_copy, before, after);
}

nb::object Delivery::explain(nb::handle exception) const {
    if (!hook("is_about_read_only")(exception).is(Py_True)) return {};
    constexpr size_t kMostSuspects = 64;
    nb::list suspects;
    for (int i = 0; i < description.size() && suspects.size() < kMostSuspects; ++i) {
        const Node& node = description.nodes[i];
        if (node.array() && !writes(node.mode) && as_array(given(i)))
            suspects.append(nb::make_tuple(description.name_of(i), nb::handle(given(i))));
    }
    return suspects.size() ? hook("wrote_read_only")(exception, suspects) : nb::object();
}

}  // namespace starloom
