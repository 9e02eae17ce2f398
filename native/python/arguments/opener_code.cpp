// What code reaches by itself: its closure, globals and defaults, and the members of its classes.
#include "python/arguments/holders.hpp"
#include "python/arguments/opener.hpp"

namespace starloom {
namespace {

bool is_namespace(nb::handle object) {
    return PyModule_Check(object.ptr()) || PyType_Check(object.ptr());
}

// What Python makes of this use of such a value, asked once.
nb::object verdict(const Use& use, nb::handle rule, const char* question, nb::handle value) {
    if (PyObject* known = PyDict_GetItem(use.verdicts.ptr(), rule.ptr())) return nb::borrow(known);
    nb::object answer = use.source.attr(question)(value);
    use.verdicts[rule] = answer;
    return answer;
}

// A global that a `def`, `class` or `import` made, as opposed to one that is assigned to.
bool is_definition(const Node& variable) {
    if (PyCell_Check(variable.object)) return false;
    if (!variable.part_count()) return true;
    const nb::handle value = variable.part_at(0);
    if (PyModule_Check(value.ptr())) return true;
    if (!PyCallable_Check(value.ptr())) return false;
    static Name attribute("__name__");
    const nb::object name = nb::steal(PyObject_GetAttr(value.ptr(), attribute.get()));
    PyErr_Clear();
    return name && PyUnicode_Check(name.ptr()) && name.equal(nb::handle(variable.extra));
}

}  // namespace

void Opener::open_function(int node) {
    PyObject* function = into_.nodes[node].object;
    const Code& code = as_code(into_.nodes[node].extra);
    functions_.push_back(node);
    into_.defeats_read_only |= code.defeats_read_only;
    if (code.is_dynamic || !code.is_own) into_.nodes[node].flags |= kPinned;

    // A body's defaults are passed as arguments.
    if (code.is_own && !into_.nodes[node].has(kIsBody)) {
        nb::tuple defaults = nb::make_tuple(or_none(PyFunction_GET_DEFAULTS(function)),
                                            or_none(PyFunction_GET_KW_DEFAULTS(function)));
        into_.nodes[node].parts = defaults.release().ptr();
        for (int i = 0; i < 2; ++i) {
            const nb::handle part = into_.nodes[node].part_at(i);
            if (part.is_none()) continue;
            const nb::object values = i ? checked(PyDict_Values(part.ptr())) : nb::borrow(part);
            bool is_plain = true;
            for (nb::handle value : values) is_plain &= is_scalar(value);
            const int inner = is_plain ? -1 : reach(part.ptr(), node, i);
            if (inner >= 0)
                add_edge(node, {inner, i, -1, 0, nullptr, Edge::Capture, code.changes_defaults});
        }
    }

    const uint32_t flags = code.keeps_futures ? +kKeepsFutures : 0;
    for (const Use& use : code.uses) {
        if (use.cell >= 0) {
            PyObject* cell = PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), use.cell);
            // Of a library's wrapper, only the function that it wraps is of interest.
            PyObject* value = PyCell_GET(cell);
            if (code.is_own) {
                add_use(node, cell, use, flags);
            } else if (value && PyCallable_Check(value)) {
                add_capture(node, nb::borrow(value).ptr(), kPinned);
            }
        } else if (use.cell == Use::kGlobal) {
            add_use(node, PyFunction_GET_GLOBALS(function), use, flags);
        } else {
            add_use(node, PyImport_GetModuleDict(), use, flags | kPinned);
        }
    }
    if (PyObject* attributes = reinterpret_cast<PyFunctionObject*>(function)->func_dict;
        attributes && !code.is_own) {
        static Name of_single_dispatch("registry");
        if (PyObject* registry = PyDict_GetItem(attributes, of_single_dispatch.get()))
            add_capture(node, registry, kPinned);
    }
    for (nb::handle generator : code.draws) add_capture(node, generator.ptr(), kPinned);
}

void Opener::add_capture(int from, PyObject* object, uint32_t flags) {
    const int node = reach(object, from, -1);
    if (node >= 0) add_edge(from, {node, -1, -1, flags, nullptr, Edge::Capture, false});
}

// Its parts are read at once, since what else is reached depends on its value.
int Opener::add_variable(int from, PyObject* container, nb::handle name, uint32_t flags,
                         bool rebinds) {
    int node = into_.find(Node::variable_key(container, name.ptr()));
    if (node < 0) {
        node = add_node(container, Kind::Variable, nb::borrow(name), from, -1);
        PyObject* parts = parts_of(node).release().ptr();
        into_.nodes[node].parts = parts;
        into_.nodes[node].flags |= kOpened;
    }
    add_edge(from, {node, -1, -1, flags, nullptr, Edge::Capture, rebinds});
    return node;
}

void Opener::link_value(int variable) {
    if (into_.nodes[variable].last_edge >= 0 || !into_.nodes[variable].part_count()) return;
    const int value = reach(into_.nodes[variable].part_at(0).ptr(), variable, 0);
    if (value < 0) return;
    add_edge(variable, {value, 0, -1, 0, nullptr, Edge::Part, false});
    const Node& node = into_.nodes[variable];
    if (node.parameter) arrive(value, route_from(node, into_.edges.back()));
}

void Opener::add_use(int from, PyObject* container, const Use& use, uint32_t flags) {
    // Modules and classes are made to be shared, so of their attributes only arrays are ordered.
    const bool is_shared = into_.nodes[from].kind == Kind::Namespace;
    const int variable = add_variable(from, container, use.name, flags, use.rebinds && !is_shared);
    const size_t edge = into_.edges.size() - 1;
    if (is_shared) attributes_.emplace_back(from, variable);
    if (is_shared && use.rebinds) into_.nodes[variable].flags |= kShared;
    if (!into_.nodes[variable].part_count()) return;
    const nb::handle value = into_.nodes[variable].part_at(0);
    if (is_scalar(value)) return link_value(variable);
    if (is_namespace(value)) return add_attributes(from, variable, value, use);

    link_value(variable);
    if (into_.nodes[variable].last_edge < 0) return;
    const Kind kind = into_.nodes[into_.edges[into_.nodes[variable].last_edge].node].kind;
    const nb::object used = kind == Kind::Local ? value.attr("value") : nb::borrow(value);
    if (verdict(use, rule_of_type(Py_TYPE(used.ptr())), "changes", used).is(Py_True))
        into_.edges[edge].flags |=
            is_shared && !as_array(used) && kind != Kind::Lazy ? kPinned | kShared : kChanges;
    if (use.may_be_pickled && PyFunction_Check(value.ptr()))
        add_capture(from, value.ptr(), kPinned);
    // A function or task that keeps data in attributes of its own.
    if (use.attributes.empty() || !PyCallable_Check(value.ptr())) return;
    const nb::object attributes = hook("attributes_of_function")(value);
    if (attributes.is_none()) return;
    for (const Use& attribute : use.attributes) {
        add_use(from, attributes.ptr(), attribute, kPinned);
        attributes_.emplace_back(
            from, into_.find(Node::variable_key(attributes.ptr(), attribute.name.ptr())));
    }
}

// If code only ever reads attributes of a module or class, it can be given a copy that has
// them as they were at the call.
void Opener::add_attributes(int from, int variable, nb::handle space, const Use& use) {
    const nb::object rule = rule_of_namespace(space);
    if (as_rule(rule).kind != Kind::Namespace) {
        for (nb::handle generator : verdict(use, rule, "generators", space))
            add_capture(from, generator.ptr(), kPinned);
        return;
    }
    link_value(variable);
    const int node = into_.find(space.ptr());
    const bool is_class = PyType_Check(space.ptr());
    PyObject* container = is_class ? space.ptr() : PyModule_GetDict(space.ptr());
    bool escapes = use.escapes || use.attributes.empty();
    for (const Use& attribute : use.attributes) {
        PyObject* value = read_variable(container, attribute.name.ptr());
        escapes |= attribute.rebinds || !value ||
                   (is_class && Py_TYPE(value)->tp_descr_get && !PyFunction_Check(value));
        const size_t edge = into_.edges.size();
        add_use(node, container, attribute, 0);
        escapes |= into_.edges[edge].flags & kPinned;
    }
    if (escapes) add_capture(from, space.ptr(), kPinned);
    // It may have been visited before it had these parts, so it is queued again.
    Node& namespace_node = into_.nodes[node];
    if (namespace_node.parameter && !namespace_node.has(kQueued)) {
        namespace_node.flags |= kQueued;
        queue_.push_back(node);
    }
}

void Opener::note_class(int node, nb::handle type, nb::object rule) {
    if (!opens_code() || !as_rule(rule).has_members) return;
    if (std::ranges::none_of(classes_, [&](const Class& known) { return known.rule.is(rule); }))
        classes_.push_back({node, nb::borrow(type), std::move(rule)});
}

nb::object Opener::classes() const {
    if (classes_.empty()) return {};
    nb::object types = checked(PyTuple_New(classes_.size()));
    for (size_t i = 0; i < classes_.size(); ++i)
        PyTuple_SET_ITEM(types.ptr(), i, Py_NewRef(classes_[i].type.ptr()));
    return types;
}

nb::object Opener::codes() const {
    nb::list codes;
    codes.append(nb::none());
    for (int function : functions_) codes.append(as_code(into_.nodes[function].extra).source);
    return nb::tuple(codes);
}

bool Opener::has_members_for(nb::handle codes) {
    for (const Class& known : classes_) {
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(codes.ptr()); ++i) {
            PyObject* code = PyTuple_GET_ITEM(codes.ptr(), i);
            PyObject* members = PyDict_GetItem(as_rule(known.rule).members.ptr(), code);
            if (!members || PyList_GET_SIZE(members)) return true;
        }
    }
    has_no_members_ = true;
    return false;
}

// A method or class attribute counts once some code that was reached mentions its name.
void Opener::add_members() {
    for (bool is_done = false; !std::exchange(is_done, true);) {
        for (size_t i = 0; i < classes_.size(); ++i) {
            // A copy of a class has just the attributes that the code takes from it by name.
            const bool is_class = into_.nodes[classes_[i].node].kind == Kind::Namespace;
            if (is_class && !into_.nodes[classes_[i].node].has(kPinned)) continue;
            // One round is for the methods that need no mention.
            while (classes_[i].functions_done <= functions_.size()) {
                const size_t turn = classes_[i].functions_done++;
                const Class known = classes_[i];
                const nb::handle code =
                    turn ? as_code(into_.nodes[functions_[turn - 1]].extra).source : nb::none();
                nb::dict& cache = as_rule(known.rule).members;
                nb::object members = nb::borrow(PyDict_GetItem(cache.ptr(), code.ptr()));
                if (!members) {
                    members = hook("members")(known.type, code, is_class);
                    if (cache.size() > 1024) cache.clear();
                    cache[code] = members;
                }
                for (nb::handle member : members) {
                    PyObject* value = read_variable(known.type.ptr(), member[0].ptr());
                    uint32_t flags = kPinned | (member[2].is(Py_True) ? +kShared : 0);
                    if (member[1].is(Py_True))
                        flags |= !is_class || (value && as_array(value)) ? kChanges : kShared;
                    const int variable =
                        add_variable(known.node, known.type.ptr(), member[0], flags, false);
                    attributes_.emplace_back(known.node, variable);
                    const Route route = route_from(into_.nodes[known.node], into_.edges.back());
                    link_value(variable);
                    arrive(variable, route);
                    is_done = false;
                }
                run();
            }
        }
    }
}

// A copy of a function can be told from the original, as by pickle. So one that refers to nothing
// but definitions stays itself, and is only watched.
void Opener::decide_on_copies() {
    bool pins_all = false;
    for (bool is_done = false; !std::exchange(is_done, true);) {
        for (int function : functions_) {
            Node& node = into_.nodes[function];
            if (node.has(kVaries)) continue;
            into_.for_each_edge(function, [&](const Edge& edge) {
                const Node& inner = into_.nodes[edge.node];
                if (inner.kind != Kind::Variable) {
                    if (edge.part >= 0) node.flags |= kVaries;
                    return;
                }
                // A copy keeps such a global to itself until the body ends.
                pins_all |= inner.is_written() && inner.has(kPinned) && !(edge.flags & kPinned) &&
                            !PyCell_Check(inner.object);
                if (edge.flags & kPinned) return;
                const Node* value =
                    inner.last_edge < 0 ? nullptr : &into_.nodes[into_.edges[inner.last_edge].node];
                const bool is_import =
                    !inner.part_count() || PyModule_Check(inner.part_at(0).ptr());
                const bool value_varies = value && !value->has(kPinned) &&
                                          (value->kind != Kind::Function || value->has(kVaries));
                if (inner.is_written() || value_varies || !is_definition(inner) ||
                    (node.has(kIsBody) && !is_import))
                    node.flags |= kVaries;
            });
            is_done &= !node.has(kVaries);
        }
    }
    for (int function : functions_) {
        const Node& node = into_.nodes[function];
        if (pins_all || !node.has(kVaries)) arrive(function, {Mode::In, kPinned, node.parameter});
    }
    run();
}

// A body reads these attributes from the real module, class or function, and so when it runs and
// not at its call. A change in between must be an error, unless it is the code's own.
void Opener::watch_attributes() {
    auto has_copy = [&](int owner) {
        return into_.nodes[owner].kind == Kind::Namespace && !into_.nodes[owner].has(kPinned);
    };
    std::vector<int> copied;
    for (const auto& [owner, variable] : attributes_) {
        if (has_copy(owner)) copied.push_back(variable);
    }
    for (const auto& [owner, variable] : attributes_) {
        const Node& node = into_.nodes[variable];
        const bool is_handle =
            into_.nodes[owner].kind == Kind::Namespace && into_.nodes[owner].has(kArgument);
        if (is_handle || has_copy(owner) || node.has(kShared) || !node.part_count()) continue;
        // Properties and slots are left out, since they would keep a body off the fast path.
        PyObject* value = node.part_at(0).ptr();
        if (Py_TYPE(value)->tp_descr_get && !PyCallable_Check(value)) continue;
        // If a copied module or class has it too, the program may assign to it, but not change its
        // value.
        const bool is_copied = std::ranges::count(copied, variable);
        if (is_copied && node.last_edge < 0) continue;
        arrive(is_copied ? into_.edges[node.last_edge].node : variable,
               {Mode::In, kPinned | kWatched, node.parameter});
    }
    run();
}

}  // namespace starloom
