#include "python/arguments/inspection.hpp"

#include "python/arguments/captures.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/results.hpp"
#include "python/session/hold.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

template <auto read>
nb::object inspect_call(nb::pointer_and_handle<Callable> task, nb::tuple args, nb::handle kwargs) {
    const Call call(task.h.ptr(), args.ptr(), PyDict_Check(kwargs.ptr()) ? kwargs.ptr() : nullptr);
    Description found;
    Opener opener(found, nullptr, Opener::Purpose::Inspect);
    open_call_unless_known(opener, call, {}, false);
    return read(found, call.plan.parameters.size());
}

nb::object all_nodes(const Description& found, size_t) { return nodes_of(found); }

nb::list describe_value(nb::handle value, bool opens_data) {
    Description found;
    Opener opener(found, nullptr, opens_data ? Opener::Purpose::Inspect : Opener::Purpose::Survey);
    opener.add_argument(value, found.own(make_parameter(nb::str("a value"), nb::none())));
    opener.finish();
    return nodes_of(found);
}

nb::object replace_arrays(nb::handle value, nb::callable replace) {
    Description found;
    Opener opener(found, nullptr, Opener::Purpose::Result);
    opener.add_argument(value, plain_parameter());
    Delivery delivery(found, nullptr, nullptr, nullptr);
    delivery.prepare_with(replace);
    return nb::borrow(delivery.root(0));
}

template <class Open>
Inspection* survey(PyObject* owner, Open&& open) {
    Session* session = owner == Py_None ? nullptr : nb::inst_ptr<Session>(owner);
    std::unique_ptr<Inspection> made;
    PyObject* status = translate_errors([&] {
        for (bool is_first = true;; is_first = false) {
            made = std::make_unique<Inspection>();
            Opener opener(made->description, session, Opener::Purpose::Survey);
            open(*made, opener, session);
            if (session && opener.met_moved_data()) {
                session->wait_for_submitted();
                is_first = true;
            } else if (!session || !wait_for_holders(*session, made->description, is_first)) {
                return nb::none();
            }
        }
    });
    Py_XDECREF(status);
    return status ? made.release() : nullptr;
}

Inspection* survey_call(PyObject* owner, PyObject* task, PyObject* args, PyObject* kwargs,
                        PyObject* known) {
    return survey(owner, [&](Inspection& made, Opener& opener, Session* session) {
        const Call call(task, args, kwargs);
        made.callable = nb::borrow(task);
        made.parameter_count = call.plan.parameters.size();
        made.captures = open_call_unless_known(
            opener, call, known, !session || !session->pending_writes().has_variables());
    });
}

Inspection* survey_value(PyObject* owner, PyObject* label, PyObject* value, PyObject* mode) {
    return survey(owner, [&](Inspection& made, Opener& opener, Session*) {
        opener.add_argument(value, made.description.own(make_parameter(label, mode)));
        opener.finish();
    });
}

Surveyor surveyor{survey_call, survey_value, [](const Description& description, int node) {
                      return translate_errors([&] { return description.name_of(node); });
                  }};

}  // namespace

nb::list nodes_of(const Description& description, const Delivery* delivery) {
    nb::list made;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        const nb::object parent = node.parent < 0 ? nb::none() : nb::object(made[node.parent]);
        made.append(description.to_python(i, parent, delivery ? delivery->given(i) : node.object));
    }
    return made;
}

nb::object sizes_of(const Description& description, size_t parameter_count) {
    nb::list values, arrays;
    bool is_pending = false;
    for (size_t i = 0; i < parameter_count; ++i) values.append(description.resolved(i));
    description.walk(
        [&](int index) {
            const Node& node = description.nodes[index];
            if (!node.has(kArgument)) return;
            is_pending |= node.has(kPending);
            if (node.array()) arrays.append(as_object(node.array()));
            if (node.kind == Kind::Data && !node.parts && node.has(kDirect))
                arrays.append(nb::handle(node.object));
        },
        [](int) {});
    return nb::make_tuple(values, arrays, is_pending);
}

void bind_inspection(nb::module_& module) {
    using namespace nb::literals;
    LockedClass<Holder>(module, "Holder")
        .def("read", &Holder::read)
        .def("holds", &Holder::holds)
        .def("restore", &Holder::restore);
    module.attr("surveyor") = nb::capsule(&surveyor);
    module.def("describe_call", inspect_call<all_nodes>, "task"_a, "args"_a, "kwargs"_a.none(),
               locked);
    module.def("sizes_of_call", inspect_call<sizes_of>, "task"_a, "args"_a, "kwargs"_a.none(),
               locked);
    module.def("describe_value", describe_value, "value"_a.none(), "opens_data"_a = true, locked);
    module.def("replace_arrays", replace_arrays, nb::arg().none(), nb::arg(), locked);
}

}  // namespace starloom
