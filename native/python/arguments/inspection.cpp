#include "python/arguments/inspection.hpp"

#include "python/arguments/captures.hpp"
#include "python/arguments/results.hpp"
#include "python/session/hold.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

Inspection* describe_call(nb::pointer_and_handle<Callable> task, nb::tuple args, nb::handle kwargs,
                          bool opens_data) {
    const Call call(task.h.ptr(), args.ptr(), PyDict_Check(kwargs.ptr()) ? kwargs.ptr() : nullptr);
    auto made = std::make_unique<Inspection>();
    made->callable = nb::borrow(task.h);
    made->parameter_count = call.plan.parameters.size();
    Opener opener(made->description, nullptr,
                  opens_data ? Opener::Purpose::Inspect : Opener::Purpose::Survey);
    open_whole_call(opener, call);
    return made.release();
}

// Each is a label, a value and a mode or None.
Inspection* describe_values(nb::iterable values, bool opens_data) {
    auto made = std::make_unique<Inspection>();
    Opener opener(made->description, nullptr,
                  opens_data ? Opener::Purpose::Inspect : Opener::Purpose::Survey);
    for (nb::handle each : values) {
        opener.add_argument(each[1], made->description.own(make_parameter(each[0], each[2])));
        ++made->parameter_count;
    }
    opener.finish();
    return made.release();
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

Inspection* survey_values(PyObject* owner, PyObject* values) {
    return survey(owner, [&](Inspection& made, Opener& opener, Session*) {
        for (nb::handle each : nb::handle(values)) {
            opener.add_argument(each[1], made.description.own(make_parameter(each[0], each[2])));
            ++made.parameter_count;
        }
        opener.finish();
    });
}

Surveyor surveyor{survey_call, survey_values, [](const Description& description, int node) {
                      return translate_errors([&] { return description.name_of(node); });
                  }};

int checked_node(const Inspection& self, int node) {
    if (node < 0 || node >= self.description.size()) throw nb::index_error();
    return node;
}

}  // namespace

nb::object sizes_of(const Description& description, size_t parameter_count) {
    nb::list values, arrays;
    bool is_pending = false;
    for (size_t i = 0; i < parameter_count; ++i) values.append(description.resolved(i));
    description.walk(
        [&](int index) {
            const Node& node = description.nodes[index];
            if (!node.has(kArgument)) return;
            is_pending |= node.has(kPending);
            if (node.array()) arrays.append(nb::handle(reinterpret_cast<PyObject*>(node.array())));
            if (node.kind == Kind::Data && !node.parts && node.has(kDirect))
                arrays.append(nb::handle(node.object));
        },
        [](int) {});
    return nb::make_tuple(values, arrays, is_pending);
}

void bind_inspection(nb::module_& module) {
    using namespace nb::literals;
    LockedClass<Inspection>(module, "Description")
        .def("__len__", [](Inspection& self) { return self.description.size(); })
        .def("entry", [](Inspection& self,
                         int node) { return self.description.entry(checked_node(self, node)); })
        .def("name_of", [](Inspection& self,
                           int node) { return self.description.name_of(checked_node(self, node)); })
        .def("sizes",
             [](Inspection& self) { return sizes_of(self.description, self.parameter_count); });
    module.attr("surveyor") = nb::capsule(&surveyor);
    module.def("describe_call", describe_call, "task"_a, "args"_a, "kwargs"_a.none(),
               "opens_data"_a = true, nb::rv_policy::take_ownership, locked);
    module.def("describe_values", describe_values, "values"_a, "opens_data"_a = true,
               nb::rv_policy::take_ownership, locked);
}

}  // namespace starloom
