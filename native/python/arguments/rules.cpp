#include "python/arguments/rules.hpp"

#include <structmember.h>

#include "python/weak_cache.hpp"

namespace starloom {
namespace {

WeakCache& type_rules = *new WeakCache;
WeakCache& namespace_rules = *new WeakCache;
WeakCache& codes = *new WeakCache;

bool flag(nb::handle source, const char* name) { return nb::cast<bool>(source.attr(name)); }

nb::object optional(nb::handle source, const char* name) {
    nb::object value = source.attr(name);
    return value.is_none() ? nb::object() : value;
}

nb::object to_rule(nb::object source, nb::handle type) {
    static uint64_t rules_made = 0;
    Rule rule{.source = source,
              .number = ++rules_made,
              .kind = static_cast<Kind>(nb::cast<int>(source.attr("kind").attr("value"))),
              .is_mutable = flag(source, "is_mutable"),
              .is_container = flag(source, "is_container"),
              .host_only = flag(source, "host_only"),
              .is_live = flag(source, "is_live"),
              .wraps_array = flag(source, "wraps_array"),
              .has_members = flag(source, "has_members"),
              .has_dict = flag(source, "has_dict"),
              .by_reference = flag(source, "by_reference"),
              .parts = optional(source, "parts"),
              .rebuild = optional(source, "rebuild"),
              .blank = optional(source, "blank"),
              .assign = optional(source, "assign"),
              .modes = optional(source, "modes"),
              .is_unchanged = optional(source, "is_unchanged"),
              .slots = {},
              .members = {}};
    if (rule.kind == Kind::Instance) {
        for (nb::handle slot : hook("slots_of")(type)) {
            rule.slots.push_back(
                reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset);
        }
    }
    return nb::cast(std::move(rule));
}

Use to_use(nb::handle source) {
    Use use{.source = nb::borrow(source),
            .name = source.attr("name"),
            .cell = nb::cast<int>(source.attr("cell")),
            .rebinds = flag(source, "rebinds"),
            .escapes = flag(source, "escapes"),
            .may_be_pickled = flag(source, "may_be_pickled"),
            .attributes = {},
            .verdicts = {}};
    for (nb::handle attribute : source.attr("attributes").attr("values")()) {
        use.attributes.push_back(to_use(attribute));
    }
    return use;
}

}  // namespace

nb::object rule_of_type(PyTypeObject* type) {
    const nb::handle key = reinterpret_cast<PyObject*>(type);
    return type_rules.get(key.ptr(), [&] {
        const bool is_buffer = type->tp_as_buffer && type->tp_as_buffer->bf_getbuffer;
        return to_rule(hook("rule_of_type")(key, is_buffer), key);
    });
}

nb::object rule_of_namespace(nb::handle object) {
    return namespace_rules.get(object.ptr(),
                               [&] { return to_rule(hook("rule_of_namespace")(object), object); });
}

nb::object code_of(PyObject* function) {
    const nb::object key = nb::borrow(PyFunction_GET_CODE(function));
    return codes.get(key.ptr(), [&] {
        nb::object source = hook("analyse")(nb::handle(function));
        Code code{.source = source,
                  .is_own = flag(source, "is_own"),
                  .is_dynamic = flag(source, "is_dynamic"),
                  .keeps_futures = flag(source, "keeps_futures"),
                  .changes_defaults = flag(source, "changes_defaults"),
                  .defeats_read_only = flag(source, "defeats_read_only"),
                  .uses = {},
                  .draws = source.attr("draws")};
        for (nb::handle use : source.attr("uses")) code.uses.push_back(to_use(use));
        return nb::cast(std::move(code));
    });
}

void bind_rules(nb::module_& module) {
    nb::class_<Rule>(module, "Rule");
    nb::class_<Code>(module, "Code");
    module.def(
        "forget_rules",
        [] {
            ++rules_version;
            for (WeakCache* cache : {&type_rules, &namespace_rules, &codes}) cache->clear();
        },
        locked);
}

}  // namespace starloom
