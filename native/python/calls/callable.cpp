#include "python/calls/callable.hpp"

#include <nanobind/stl/tuple.h>

#include "python/calls/job.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

CType to_c_type(nb::handle description) {
    if (description.is_none()) return {};
    auto [passing, kind, size] = nb::cast<std::tuple<nb::str, nb::str, int>>(description);
    return {passing.c_str()[0], kind.c_str()[0], size};
}

std::unique_ptr<Plan> to_plan(nb::handle description) {
    auto plan = std::make_unique<Plan>();
    for (nb::handle slot : description.attr("slots")) {
        Parameter parameter = make_parameter(slot.attr("label"), slot.attr("mode"));
        parameter.inferred = nb::cast<bool>(slot.attr("inferred"));
        parameter.source = nb::cast<int>(slot.attr("source"));
        parameter.in_footprint = !slot.attr("scalar").is_none();
        parameter.default_value = slot.attr("default");
        parameter.c_type = to_c_type(slot.attr("c_type"));
        plan->parameters.push_back(std::move(parameter));
    }
    plan->description = description.attr("outline");
    nb::object keywords = description.attr("keywords");
    if (nb::len(keywords)) plan->keywords = keywords;
    return plan;
}

PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
    return from_python([&] { return dispatch(self, args, kwargs, nullptr); });
}

template <class Visit>
int for_each_reference(PyObject* self, Visit&& visit) {
    if (!nb::inst_ready(self)) return 0;
    Callable& callable = *nb::inst_ptr<Callable>(self);
    if (int stop = visit(callable.body_owner)) return stop;
    if (int stop = visit(callable.after)) return stop;
    if (int stop = visit(callable.functions)) return stop;
    if (Body* body = callable.owned_body.get()) {
        for (nb::object& function : body->functions) {
            if (int stop = visit(function)) return stop;
        }
        for (nb::object* reference : {&body->planner, &body->error_for, &body->on_skip,
                                      &body->interceptor, &body->retries, &body->captures}) {
            if (int stop = visit(*reference)) return stop;
        }
    }
    return 0;
}

int traverse_callable(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return for_each_reference(
        self, [&](nb::object& object) { return object ? visit(object.ptr(), arg) : 0; });
}

int clear_callable(PyObject* self) {
    return for_each_reference(self, [](nb::object& object) { return object.reset(), 0; });
}

Callable& initialised(PyObject* self) {
    if (!nb::inst_ready(self)) throw std::runtime_error("this task was never initialised");
    return *nb::inst_ptr<Callable>(self);
}

}  // namespace

Call::Call(PyObject* self, PyObject* args, PyObject* kwargs)
    : object(self), callable(initialised(self)), plan(collect(args, kwargs)) {}

inline const Plan& Call::collect(PyObject* args, PyObject* kwargs) {
    const size_t positional_count = PyTuple_GET_SIZE(args);
    for (size_t i = 0; i < positional_count; ++i) given_.push_back(PyTuple_GET_ITEM(args, i));
    nb::object keywords;
    if (kwargs && PyDict_GET_SIZE(kwargs)) {
        keywords = checked(PySequence_Tuple(kwargs));
        PyObject* value;
        for (Py_ssize_t at = 0; PyDict_Next(kwargs, &at, nullptr, &value);) {
            given_.push_back(value);
        }
    }
    return callable.body->plan_for(positional_count, keywords);
}

nb::object dispatch(PyObject* self, PyObject* args, PyObject* kwargs, Session* chosen,
                    const Routing& routing) {
    Callable& callable = initialised(self);
    Session* session = chosen ? chosen : Activation::active();
    if (session && !chosen && session->cluster().router) {
        nb::object router = session->cluster().router;
        return router(nb::handle(self), nb::handle(args), nb::handle(kwargs ? kwargs : Py_None));
    }
    // A runtime can close while a call is being prepared for it.
    nb::object keep_alive = nb::borrow(session ? session->object() : nb::handle());
    Call request(self, args, kwargs);
    request.routing = routing;
    while (session) {
        if (nb::object future = session->core().closed() ? nb::object() : session->submit(request))
            return future;
        if (chosen) throw std::runtime_error("this runtime has closed");
        session = Activation::active();
        if (session) keep_alive = nb::borrow(session->object());
    }
    const Kinds kinds = callable.body->kinds & callable.allowed_kinds;
    if (kinds >> std::max(running_kind(), kCpuKind) & 1) return run_inline(request);
    return nb::handle(run_on_device)(nb::handle(self), callable.body->name, kinds, nb::handle(args),
                                     kwargs ? nb::handle(kwargs) : nb::handle(Py_None));
}

Parameter make_parameter(nb::handle label, nb::handle mode) {
    Parameter parameter;
    parameter.label = nb::borrow(label);
    if (mode.is_none()) return parameter;
    parameter.declared = true;
    parameter.mode = static_cast<Mode>(nb::cast<int>(mode.attr("code")));
    if (parameter.mode != Mode::Reduce) return parameter;
    parameter.reduction = nb::borrow(mode);
    parameter.reduction_is_special = !nb::cast<bool>(mode.attr("is_sum"));
    return parameter;
}

const Parameter& plain_parameter() {
    static const Parameter* parameter = new Parameter;
    return *parameter;
}

// The planner runs Python, so another thread may fill the same entry meanwhile. Jobs point into
// plans, so an entry is never replaced.
const Plan& Body::plan_for(size_t positional_count, nb::handle keywords) {
    if (!keywords) {
        if (positional_count < positional_plans_.size() && positional_plans_[positional_count]) {
            return *positional_plans_[positional_count];
        }
        auto plan = to_plan(planner(positional_count, nb::tuple()));
        if (positional_count >= positional_plans_.size()) {
            positional_plans_.resize(positional_count + 1);
        }
        auto& entry = positional_plans_[positional_count];
        if (!entry) entry = std::move(plan);
        return *entry;
    }
    nb::object key = nb::make_tuple(positional_count, keywords);
    if (PyObject* index = PyDict_GetItem(keyword_plan_index_.ptr(), key.ptr())) {
        return *keyword_plans_[PyLong_AsSize_t(index)];
    }
    auto plan = to_plan(planner(positional_count, keywords));
    const Plan& result = *keyword_plans_.emplace_back(std::move(plan));
    keyword_plan_index_[key] = keyword_plans_.size() - 1;
    return result;
}

void bind_callable(nb::module_& module) {
    static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call)},
                                  {Py_tp_traverse, reinterpret_cast<void*>(traverse_callable)},
                                  {Py_tp_clear, reinterpret_cast<void*>(clear_callable)},
                                  {0, nullptr}};
    using namespace nb::literals;
    LockedClass<Callable>(module, "Callable", nb::type_slots(slots))
        .def(
            "__init__",
            [](Callable* self, nb::str name, nb::object planner, uintptr_t address,
               nb::object returns, nb::object error_for) {
                auto body = std::make_unique<Body>();
                body->name = name;
                body->itself.label = nb::str("{}()").format(name);
                body->planner = planner;
                body->address = reinterpret_cast<void*>(address);
                body->returns = to_c_type(returns);
                if (!error_for.is_none()) body->error_for = error_for;
                new (self) Callable;
                self->body = body.get();
                self->owned_body = std::move(body);
            },
            "name"_a, "planner"_a, "address"_a = 0, "returns"_a = nb::none(),
            "error_for"_a = nb::none())
        .def(
            "__init__",
            [](Callable* self, nb::pointer_and_handle<Callable> original, nb::tuple functions) {
                new (self) Callable;
                self->body = original.p->body;
                self->body_owner =
                    original.p->body_owner ? original.p->body_owner : nb::borrow(original.h);
                self->functions = functions;
                self->threads = original.p->threads;
            },
            "original"_a, "functions"_a);

    module.def("task_of", task_of, locked);
    module.def(
        "functions_of",
        [](Callable& self) {
            if (self.functions) return self.functions;
            nb::list functions;
            for (const nb::object& each : std::vector(self.body->functions)) functions.append(each);
            return nb::object(nb::tuple(functions));
        },
        locked);
    module.def(
        "options_of",
        [](Callable& self) {
            return nb::make_tuple(self.priority, self.after ? self.after : nb::tuple(),
                                  self.allowed_kinds, self.threads);
        },
        locked);
    module.def(
        "with_options",
        [](nb::pointer_and_handle<Callable> self, int64_t priority, nb::tuple after, Kinds kinds,
           int threads) {
            nb::object made = copy_call_options(self);
            Callable& copy = *nb::inst_ptr<Callable>(made);
            copy.priority = priority;
            copy.allowed_kinds = kinds;
            if (threads) copy.threads = threads;
            copy.after = after.size() ? nb::object(after) : nb::object();
            return made;
        },
        "task"_a, "priority"_a, "after"_a, "kinds"_a = kAllKinds, "threads"_a = 0, locked);
    module.def("set_threads", [](Callable& self, int threads) { self.threads = threads; }, locked);
    module.def(
        "make_internal",
        [](Callable& self, nb::object on_skip) {
            self.body->internal = true;
            if (!on_skip.is_none()) self.body->on_skip = on_skip;
        },
        "task"_a, "on_skip"_a = nb::none(), locked);
    module.def(
        "intercept", [](Callable& self, nb::callable with) { self.body->interceptor = with; },
        locked);
    module.def(
        "set_retries", [](Callable& self, nb::object retries) { self.body->retries = retries; },
        locked);
    module.def(
        "implement",
        [](Callable& self, int kind, nb::object function) {
            if (kind < 0 || kind >= kKindCount) throw nb::index_error();
            static uint64_t last_id = 0;
            Body& body = *self.body;
            const bool is_first = !(body.kinds >> kind & 1);
            if (is_first) body.first_of_kind[kind] = body.functions.size();
            body.has_cpu_choice |= kind == kCpuKind && !is_first;
            body.functions.push_back(function);
            body.kind_of.push_back(kind);
            body.has_state = false;
            body.kinds |= 1 << kind;
            body.id = ++last_id;
            drop(body.captures);
        },
        locked);
}

}  // namespace starloom
