#include "python/arguments/survey.hpp"

#include "python/arguments/holders.hpp"
#include "python/arguments/inspection.hpp"
#include "python/arguments/opener.hpp"

namespace starloom {
namespace {

// `_core.Holder`: a list, object or variable whose parts can be read and put back.
struct Holder {
    nb::object object, extra;
    Kind kind;

    Node node() const {
        Node made{};
        made.object = object.ptr();
        made.extra = extra.ptr();
        made.kind = kind;
        return made;
    }
    nb::object read() const { return read_parts(node(), object); }
    bool holds(nb::tuple parts) const { return same_parts(read(), parts); }
    void restore(nb::tuple parts) const {
        if (!holds(parts)) assign_parts(node(), object, parts);
    }
};

nb::object replace_arrays(nb::handle value, nb::callable replace) {
    Description found;
    Opener opener(found, nullptr, Opener::Purpose::Result);
    opener.add_argument(value, plain_parameter());
    Delivery delivery(found, nullptr, nullptr, nullptr);
    delivery.prepare_with(replace);
    return nb::borrow(delivery.root(0));
}

}  // namespace

nb::list survey(const Description& description, const Delivery* delivery) {
    nb::list nodes;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        const nb::handle given = delivery ? delivery->given(i) : node.object;
        nb::object holder = nb::none(), reduction = nb::none(), label = nb::none();
        if (is_assignable(node))
            holder = nb::cast(Holder{nb::borrow(given), nb::borrow(node.extra), node.kind});
        if (node.mode == Mode::Reduce) reduction = node.parameter->reduction;
        if (node.parent < 0) label = description.roots[node.part].parameter->label;
        nodes.append(nb::make_tuple(description.entry(i), given, holder, reduction, label));
    }
    return nodes;
}

void bind_survey(nb::module_& module) {
    LockedClass<Holder>(module, "Holder")
        .def("read", [](Holder& self) { return self.read(); })
        .def("holds", [](Holder& self, nb::tuple parts) { return self.holds(parts); })
        .def("restore", [](Holder& self, nb::tuple parts) { self.restore(parts); });
    module.def(
        "survey", [](Inspection& self) { return survey(self.description, nullptr); }, locked);
    module.def("replace_arrays", replace_arrays, nb::arg().none(), nb::arg(), locked);
}

}  // namespace starloom
