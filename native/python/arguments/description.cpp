#include "python/arguments/description.hpp"

#include "python/arguments/holders.hpp"

namespace starloom {

nb::handle Description::resolved(size_t root) const {
    nb::handle object = roots[root].object;
    for (int at = roots[root].node; at >= 0 && is_alias(nodes[at].kind) && nodes[at].parts;) {
        object = nodes[at].part_at(0);
        at = nodes[at].last_edge < 0 ? -1 : edges[nodes[at].last_edge].node;
    }
    return object;
}

nb::object Description::to_python(int index, nb::handle parent, nb::handle given) const {
    const Node node = nodes[index];
    const nb::handle detail = node.rule()                   ? nb::handle(node.rule()->source)
                              : node.kind == Kind::Function ? nb::handle(as_code(node.extra).source)
                              : node.kind == Kind::Variable || node.kind == Kind::Generator
                                  ? nb::handle(node.extra)
                                  : nb::handle(Py_None);
    nb::object label = nb::none(), reduction = nb::none(), holder = nb::none();
    if (node.parent < 0) label = roots[node.part].parameter->label;
    if (node.mode == Mode::Reduce) reduction = node.parameter->reduction;
    if (is_assignable(node))
        holder = nb::cast(Holder{nb::borrow(given), nb::borrow(node.extra), node.kind});
    return hook("Node")(int(node.kind), nb::handle(node.object), given, or_none(node.parts), detail,
                        holder, parent, node.part, label, writes(node.mode), node.mode == Mode::Out,
                        reduction, node.has(kArgument), node.has(kDirect), node.has(kDeclared),
                        node.has(kHostOnly | kPinned), node.has(kFixed));
}

nb::object Description::to_python(int node) const {
    SmallVector<int, 8> trail;
    for (int at = node; at >= 0; at = nodes[at].parent) trail.push_back(at);
    nb::object made = nb::none();
    for (size_t i = trail.size(); i-- > 0;)
        made = to_python(trail[i], made, nodes[trail[i]].object);
    return made;
}

nb::object Description::name_of(int node) const { return to_python(node).attr("name"); }

}  // namespace starloom
