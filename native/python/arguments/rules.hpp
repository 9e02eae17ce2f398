// How each type is opened, and what each function's code refers to. Python works both out once;
// see starloom.data.arguments. The GIL guards the caches, and each Rule, Use and Code.
#pragma once

#include <vector>

#include "python/python.hpp"

namespace starloom {

// In the order of starloom.data.arguments.kinds.Kind.
enum class Kind : uint8_t {
    Constant,   // immutable, or Starloom's own; it gets no node
    Handle,     // made to be shared
    Text,       // a large string, which matters only for its size
    Array,      // an ndarray, with nothing but its elements
    Resident,   // an array on a device
    Generator,  // any use changes it
    Known,      // in a result: something that the body was given
    // These stand for their one part.
    Data,
    Future,
    Foreign,  // another library's array
    Lazy,     // an sl.Array
    Opaque,
    Local,
    // These hold parts that can change.
    Tuple,
    List,
    Dict,
    Instance,
    Custom,    // its rule's functions open it
    Variable,  // a global, a cell, or an attribute of a module or class
    // These lead to variables.
    Function,
    Namespace,  // a module or class of the program's
};

constexpr bool is_alias(Kind kind) { return kind >= Kind::Data && kind <= Kind::Local; }
constexpr bool is_holder(Kind kind) { return kind >= Kind::Tuple && kind <= Kind::Variable; }

// The fields are described in starloom.data.arguments.kinds.Rule.
struct Rule {
    nb::object source;
    uint64_t number;  // no other rule has had it
    Kind kind;
    bool is_mutable, is_container, host_only, is_live, wraps_array, has_members, has_dict;
    bool by_reference;
    nb::object parts, rebuild, blank, assign, modes, is_unchanged;
    std::vector<Py_ssize_t> slots;  // offsets
    nb::dict members;               // by the `source` of the code that may mention them
};

// How some code uses a variable; see starloom.data.arguments.code.Use.
struct Use {
    static constexpr int kGlobal = -1, kImport = -2;

    nb::object source;
    nb::object name;
    int cell;
    bool rebinds, escapes, may_be_pickled;
    std::vector<Use> attributes;
    nb::dict verdicts;  // by the value's rule
};

struct Code {
    nb::object source;
    bool is_own, is_dynamic, keeps_futures, changes_defaults, defeats_read_only;
    std::vector<Use> uses;
    nb::object draws;  // a tuple of generators
};

// Each returns an object that holds the struct.
nb::object rule_of_type(PyTypeObject* type);
nb::object rule_of_namespace(nb::handle module_or_class);
nb::object code_of(PyObject* function);
// Counts the times that all rules were forgotten.
inline uint64_t rules_version = 0;

inline Rule& as_rule(nb::handle object) { return *nb::inst_ptr<Rule>(object); }
inline Code& as_code(nb::handle object) { return *nb::inst_ptr<Code>(object); }

void bind_rules(nb::module_& module);

}  // namespace starloom
