#include "python/arguments/captures.hpp"

#include "python/arguments/delivery.hpp"
#include "python/arguments/holders.hpp"

namespace starloom {
namespace {

// The fields of `Body::captures`. Variables are flat tuples of a container, a name and a value.
enum { kFunctions, kVariables, kDefinitions, kClasses, kCodes };

nb::handle field(nb::handle captures, int which) { return PyTuple_GET_ITEM(captures.ptr(), which); }

// The index of the first variable whose value has changed, or -1.
Py_ssize_t first_changed(nb::handle variables) {
    PyObject** items = PySequence_Fast_ITEMS(variables.ptr());
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(variables.ptr()); i += 3) {
        PyObject* value = read_variable(items[i], items[i + 1]);
        if ((value ? value : unset) != items[i + 2]) return i;
    }
    return -1;
}

void add_bodies(Opener& opener, const Callable& callable, Kinds kinds) {
    const Body& body = *callable.body;
    if (body.interceptor) kinds = kAllKinds;  // it may run any of them
    for (size_t i = 0; i < body.functions.size(); ++i) {
        const bool is_python = !(body.address && i == 0) && kinds >> body.kind_of[i] & 1;
        const nb::object function = !is_python           ? nb::none()
                                    : callable.functions ? nb::object(callable.functions[i])
                                                         : body.functions[i];
        opener.add_body(function, body.itself);
    }
}

bool is_constant(const Node& node) {
    if (node.kind == Kind::Variable) {
        const bool is_definition = !node.part_count() || PyCallable_Check(node.part_at(0).ptr()) ||
                                   PyModule_Check(node.part_at(0).ptr());
        return !node.is_written() && (is_definition || !node.has(kWatched));
    }
    return node.kind == Kind::Function || node.kind == Kind::Namespace ||
           node.kind == Kind::Handle || node.kind == Kind::Opaque || node.kind == Kind::Local ||
           (is_holder(node.kind) && !node.is_mutable());
}

// Null if the bodies reach anything that can change in place.
nb::object copy_bodies(const Callable& callable) {
    Description found;
    Opener opener(found, nullptr, Opener::Purpose::Survey);
    add_bodies(opener, callable, kAllKinds);
    opener.finish();
    if (found.defeats_read_only || !std::ranges::all_of(found.nodes, is_constant)) return {};
    Delivery delivery(found, nullptr, nullptr, nullptr);
    delivery.prepare();

    nb::list functions, variables, definitions;
    for (size_t i = 0; i < found.roots.size(); ++i) functions.append(nb::handle(delivery.root(i)));
    for (const Node& node : found.nodes) {
        if (node.kind != Kind::Variable) continue;
        const nb::handle value = node.part_count() ? node.part_at(0) : nb::handle(unset);
        const bool is_watched =
            node.has(kWatched) && node.part_count() && !PyModule_Check(value.ptr());
        for (nb::handle item : {nb::handle(node.object), nb::handle(node.extra), value}) {
            variables.append(item);
            if (is_watched) definitions.append(item);
        }
    }
    callable.body->caller_runs =
        std::ranges::any_of(found.nodes, &Node::is_handle)        ? CallerRuns::Never
        : hook("only_computes")(functions, variables).is(Py_True) ? CallerRuns::Always
                                                                  : CallerRuns::IfAwaited;
    return nb::make_tuple(nb::tuple(functions), nb::tuple(variables), nb::tuple(definitions),
                          opener.classes() ? opener.classes() : nb::none(), opener.codes());
}

// Null unless the shared copy of the bodies can serve this call. The opener must have been given
// the arguments already.
nb::object constant_captures(const Opener& opener, const Callable& callable) {
    Body& body = *callable.body;
    if (body.has_state || opener.has_functions() || callable.functions || body.interceptor)
        return {};
    nb::object captures = nb::borrow(current_captures(body));
    if (!captures) {
        const uint64_t id = body.id;
        body.captured_in = rules_version;
        captures = copy_bodies(callable);
        body.has_state = !captures;
        if (id == body.id) body.captures = captures;
    }
    return captures;
}

void add_arguments(Opener& opener, const Call& call) {
    opener.substitute(call.routing.substitutes);
    for (const Parameter& parameter : call.plan.parameters) {
        opener.add_argument(call.argument_for(parameter), parameter);
    }
}

}  // namespace

nb::handle current_captures(const Body& body) {
    const bool is_current = body.captures && !body.interceptor &&
                            body.captured_in == rules_version &&
                            first_changed(field(body.captures, kVariables)) < 0;
    return is_current ? nb::handle(body.captures) : nb::handle();
}

void open_call(Opener& opener, Job& job, const Call& call, bool variables_are_settled) {
    add_arguments(opener, call);
    if (variables_are_settled) job.captures = constant_captures(opener, call.callable);
    if (job.captures && opener.has_code() &&
        (!field(job.captures, kClasses).is_none() ||
         opener.has_members_for(field(job.captures, kCodes))))
        drop(job.captures);
    if (!job.captures) add_bodies(opener, call.callable, call.callable.allowed_kinds);
    opener.finish();
}

nb::object open_call_unless_known(Opener& opener, const Call& call, nb::handle known,
                                  bool variables_are_settled) {
    add_arguments(opener, call);
    nb::object captures;
    if (variables_are_settled && !opener.has_code())
        captures = constant_captures(opener, call.callable);
    if (!captures || !captures.is(known))
        add_bodies(opener, call.callable, call.callable.allowed_kinds);
    opener.finish();
    return captures;
}

nb::object classes_of(const Opener& opener, const Job& job) {
    return opener.has_code() || !job.captures ? opener.classes() : classes_of(job);
}

nb::object classes_of(const Job& job) {
    const nb::handle classes = field(job.captures, kClasses);
    return classes.is_none() ? nb::object() : nb::borrow(classes);
}

nb::handle copied_function(const Job& job, int implementation) {
    return PyTuple_GET_ITEM(field(job.captures, kFunctions).ptr(), implementation);
}

bool has_its_definitions(const Job& job) {
    return first_changed(field(job.captures, kDefinitions)) < 0;
}

void verify_definitions(const Job& job) {
    if (!job.captures) return;
    const nb::handle definitions = field(job.captures, kDefinitions);
    if (const Py_ssize_t at = first_changed(definitions); at >= 0)
        raise(hook("changed_definition")(job.body->name, definitions[at + 1]));
}

}  // namespace starloom
