#include "python/arguments/description.hpp"

namespace starloom {
namespace {

nb::handle or_none(PyObject* object) { return object ? object : Py_None; }

}  // namespace

nb::handle Description::resolved(size_t root) const {
    nb::handle object = roots[root].object;
    for (int at = roots[root].node; at >= 0 && is_alias(nodes[at].kind) && nodes[at].parts;) {
        object = nodes[at].part_at(0);
        at = nodes[at].last_edge < 0 ? -1 : edges[nodes[at].last_edge].node;
    }
    return object;
}

nb::object Description::entry(int index) const {
    const Node node = nodes[index];
    const nb::handle detail = node.rule()                   ? nb::handle(node.rule()->source)
                              : node.kind == Kind::Function ? nb::handle(as_code(node.extra).source)
                              : node.kind == Kind::Variable || node.kind == Kind::Generator
                                  ? nb::handle(node.extra)
                                  : nb::handle(Py_None);
    return nb::make_tuple(int(node.kind), nb::handle(node.object), or_none(node.parts), detail,
                          int(node.mode), node.flags, node.parent, node.part,
                          node.parameter ? or_none(node.parameter->label.ptr()) : or_none(nullptr));
}

nb::object Description::name_of(int node) const {
    nb::list trail;
    int root = 0;
    for (int at = node; at >= 0; at = nodes[at].parent) {
        trail.append(entry(at));
        root = nodes[at].part;
    }
    return hook("name_of")(roots[root].parameter->label, trail);
}

}  // namespace starloom
