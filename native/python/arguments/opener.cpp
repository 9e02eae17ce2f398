#include "python/arguments/opener.hpp"

#include "python/arguments/holders.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/arguments/owned.hpp"
#include "python/arrays/bind.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

constexpr int64_t kBytesOfPart = 32;

bool is_simplest(PyTypeObject* type) {
    return type == &PyFloat_Type || type == &PyLong_Type || type == Py_TYPE(Py_None) ||
           type == &PyBool_Type;
}

bool holds_only_simplest(PyObject* tuple) {
    PyObject** items = PySequence_Fast_ITEMS(tuple);
    return std::all_of(items, items + PyTuple_GET_SIZE(tuple),
                       [](PyObject* item) { return is_simplest(Py_TYPE(item)); });
}

// The items of a list of numbers, or null for any other. The time for a long one goes to fetching
// the items, so it checks and copies them in one pass.
nb::object read_numbers(PyObject* list) {
    const Py_ssize_t size = PyList_GET_SIZE(list);
    if (!size || !is_simplest(Py_TYPE(PyList_GET_ITEM(list, 0)))) return {};
    nb::object parts = checked(PyTuple_New(size));
    if (size != PyList_GET_SIZE(list)) return {};  // a collection has let another thread in
    PyObject **from = PySequence_Fast_ITEMS(list), **to = PySequence_Fast_ITEMS(parts.ptr());
    for (Py_ssize_t i = 0; i < size; ++i) {
        if (!is_simplest(Py_TYPE(from[i]))) return {};
        to[i] = Py_NewRef(from[i]);
    }
    PyObject_GC_UnTrack(parts.ptr());
    return parts;
}

bool has_objects(PyArrayObject* array) {
    return PyDataType_REFCHK(PyArray_DESCR(array)) && PyArray_TYPE(array) != NPY_VSTRING;
}

bool is_self_overlapping(PyArrayObject* array) {
    return !(PyArray_FLAGS(array) & (NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS)) &&
           overlaps_itself(view_of(array));
}

// One mode that covers both ways of reaching an object.
Mode merge(Mode a, const Parameter& a_from, Mode b, const Parameter& b_from) {
    const bool same = a == b && (a != Mode::Reduce || a_from.reduction.is(b_from.reduction));
    return same ? a : Mode::InOut;
}

}  // namespace

bool is_ordinary_array(PyObject* object, Mode mode) {
    if (!PyArray_CheckExact(object) || mode == Mode::Reduce) return false;
    auto* array = reinterpret_cast<PyArrayObject*>(object);
    return !PyDataType_REFCHK(PyArray_DESCR(array)) &&
           (!writes(mode) || (PyArray_ISWRITEABLE(array) && !is_self_overlapping(array)));
}

void Opener::add_argument(nb::handle object, const Parameter& parameter) {
    const uint32_t declared = writes(parameter.mode) && !parameter.inferred ? +kDeclared : 0;
    // Most arguments are an ordinary array that is given once, which needs none of what follows.
    if (is_ordinary_array(object.ptr(), parameter.mode) && !originals_ &&
        into_.find(object.ptr()) < 0) {
        const int32_t root = into_.roots.size();
        into_.roots.push_back({object.ptr(), into_.size(), &parameter});
        into_.add({Py_NewRef(object.ptr()), nullptr, nullptr, &parameter, -1, root, -1,
                   kArgument | kDirect | declared, Kind::Array, parameter.mode});
        return;
    }
    is_ordinary_ &= is_simplest(Py_TYPE(object.ptr()));
    add_root(object, {parameter.mode, kArgument | kDirect | declared, &parameter});
    if (!writes(parameter.mode) || into_.roots.back().node >= 0 || !checks()) return;
    if (PyArray_IsScalar(object.ptr(), Generic)) raise(hook("written_scalar")(parameter.label));
    if (parameter.mode == Mode::Reduce && !object.is_none())
        raise(hook("not_reducible")(parameter.label, object));
}

void Opener::add_body(nb::handle function, const Parameter& parameter) {
    is_ordinary_ = false;
    add_root(function, {Mode::In, kCaptured | kIsBody, &parameter});
}

void Opener::add_root(nb::handle object, const Route& route) {
    const int node = reach(object.ptr(), -1, into_.roots.size());
    if (node < 0) object.inc_ref();
    into_.roots.push_back({object.ptr(), node, route.parameter});
    if (node < 0) return;
    const uint32_t pinned = into_.nodes[node].kind == Kind::Namespace ? +kPinned : 0;
    arrive(node, {route.mode, route.flags | pinned, route.parameter});
    if (!queue_.empty()) run();
}

// If so, it is counted and needs no node.
inline bool Opener::is_short_text(PyObject* text) {
    const int64_t bytes = text_bytes(text);
    return bytes < MemoryAllowance::kSmallestCounted && (into_.plain_bytes += bytes, true);
}

int Opener::reach(PyObject* object, int parent, int part) {
    PyTypeObject* type = Py_TYPE(object);
    if (is_simplest(type)) return -1;
    const bool is_text = PyUnicode_Check(object) || PyBytes_Check(object);
    if (is_text) {
        if (is_short_text(object)) return -1;
    } else if (type == &PyTuple_Type && holds_only_simplest(object)) {
        return into_.plain_bytes += kBytesOfPart * PyTuple_GET_SIZE(object), -1;
    }
    if (const int known = into_.find(object); known >= 0) return known;
    auto add = [&](Kind kind, nb::object extra = {}) {
        return add_node(object, kind, std::move(extra), parent, part);
    };

    if (is_text) return add(Kind::Text);
    if (originals_ && originals_->contains(object)) return add(Kind::Known);
    if (type == &PyArray_Type) {
        const Rule* outer = parent < 0 ? nullptr : into_.nodes[parent].rule();
        if (!has_objects(as_array(object)) || (outer && outer->wraps_array && part == 0))
            return add(Kind::Array);
    }
    if (type == &PyTuple_Type) return add(Kind::Tuple);
    if (type == &PyList_Type) return add(Kind::List);
    if (type == &PyDict_Type) return add(Kind::Dict);
    if (type == future_type) return add(Kind::Future);
    if (type == arrays::type()) return add(Kind::Lazy);
    if (type == data_type) return add(Kind::Data);
    if (type == resident_type) return add(Kind::Resident, nb::handle(object).attr("footprint"));
    if (type == &PyFunction_Type) {
        if (!opens_code() && purpose_ != Purpose::Result) return -1;
        nb::object code = code_of(object);
        return as_code(code).is_own || !as_code(code).uses.empty() ? add(Kind::Function, code) : -1;
    }

    if (PyCFunction_Check(object)) {
        PyObject* self = PyCFunction_GET_SELF(object);
        if (!self || PyModule_Check(self) || as_future(self)) return -1;
    }
    const bool is_namespace = PyType_Check(object) || PyModule_Check(object);
    if (is_namespace && !opens_code()) return -1;
    nb::object rule = is_namespace ? rule_of_namespace(object) : rule_of_type(type);
    const Kind kind = as_rule(rule).kind;
    if (kind == Kind::Constant) return -1;
    return add(kind, kind == Kind::Generator ? as_rule(rule).parts(nb::handle(object)) : rule);
}

int Opener::add_node(PyObject* object, Kind kind, nb::object extra, int parent, int part) {
    return into_.add({.object = Py_NewRef(object),
                      .parts = nullptr,
                      .extra = extra.release().ptr(),
                      .parameter = nullptr,
                      .parent = parent,
                      .part = part,
                      .last_edge = -1,
                      .flags = 0,
                      .kind = kind,
                      .mode = Mode::In});
}

void Opener::add_edge(int from, Edge edge) {
    edge.previous = std::exchange(into_.nodes[from].last_edge, into_.edges.size());
    into_.edges.push_back(edge);
}

// A node's mode and flags only grow, so it is queued a bounded number of times.
void Opener::arrive(int index, const Route& route) {
    Node& node = into_.nodes[index];
    Mode mode = route.mode;
    // Later tasks have it too, and may have run already, so this one must leave it as it is.
    if (earlier_ && !(route.flags & kMoved) &&
        session_->moved_data().is_read_only(node, sequence_)) {
        const Node* earlier = in_earlier(index);
        if (!earlier || (writes(mode) && !writes(earlier->mode)))
            return arrive(index, {Mode::In, kPinned | kWatched | kMoved, route.parameter});
    }
    if (node.kind == Kind::Generator && purpose_ != Purpose::Order) mode = Mode::InOut;
    if (node.parameter) {
        mode = merge(node.mode, *node.parameter, mode, *route.parameter);
        if (mode == node.mode && !(route.flags & ~node.flags)) return;
    }
    if (!node.parameter || (!writes(node.mode) && writes(mode))) node.parameter = route.parameter;
    node.mode = mode;
    node.flags |= route.flags;
    if (node.kind < Kind::Data || node.has(kQueued)) return;
    node.flags |= kQueued;
    queue_.push_back(index);
}

void Opener::run() {
    for (uint32_t next = 0; next < queue_.size(); ++next) {
        const int node = queue_[next];
        if (!into_.nodes[node].has(kOpened)) open(node);
        into_.nodes[node].flags &= ~kQueued;
        into_.for_each_edge(node, [&](const Edge& edge) {
            arrive(edge.node, route_from(into_.nodes[node], edge));
        });
    }
    queue_.clear();
}

Opener::Route Opener::route_from(const Node& node, const Edge& edge) const {
    if (edge.kind == Edge::Capture) {
        uint32_t flags = kCaptured | (node.flags & (kLocal | kPinned)) | edge.flags;
        if (node.kind == Kind::Function && node.has(kPinned) && !(edge.flags & kPinned))
            flags |= kWatched;
        return {edge.rebinds ? Mode::InOut : Mode::In, flags, node.parameter};
    }
    Route route{node.mode, (node.flags & kInherited) | edge.flags, node.parameter};
    const Rule* rule = node.rule();
    const Kind kind = into_.nodes[edge.node].kind;
    if (node.kind == Kind::Variable) route.mode = node.has(kChanges) ? Mode::InOut : Mode::In;
    if (rule && !rule->is_container) route.flags &= ~kDirect;
    if (rule && rule->host_only) route.flags |= kHostOnly;
    if (rule && rule->is_live) route.flags &= ~kLate;
    if (node.kind == Kind::Foreign && !node.has(kDirect))
        route.flags |= kPinned | kWatched | kHostOnly;
    // Code has modes of its own. Copying it would mean copying the written object that holds it.
    if (kind == Kind::Function || kind == Kind::Namespace) {
        if (node.is_mutable() && node.is_written() && node.kind != Kind::Variable)
            route.flags |= kPinned;
        if (kind == Kind::Namespace && node.kind != Kind::Variable) route.flags |= kPinned;
        route.mode = Mode::In;
    }
    // What it will hold is unknown, so no private copies can be arranged.
    if (route.mode == Mode::Reduce && is_holder(node.kind) && node.has(kLate))
        route.mode = Mode::InOut;
    if (edge.parameter) {
        route.parameter = edge.parameter;
        route.mode = edge.parameter->mode;
        if (!edge.parameter->inferred) {
            route.flags = (route.flags & ~kCaptured) | kArgument | kDirect;
            if (writes(route.mode)) route.flags |= kDeclared;
        }
    }
    return route;
}

void Opener::open(int node) {
    const Kind kind = into_.nodes[node].kind;
    if (kind == Kind::Future) return open_future(node);
    if (kind == Kind::Data) return open_data(node);
    into_.nodes[node].flags |= kOpened;
    const nb::handle object = into_.nodes[node].object;
    if (kind == Kind::Foreign) {
        open_foreign(node);
    } else if (kind == Kind::Lazy) {
        open_lazy(node);
    } else if (kind == Kind::Opaque) {
        into_.nodes[node].parts = nb::make_tuple(object.attr("value")).release().ptr();
    } else if (kind == Kind::Local) {
        stand_for(node, nb::object(object.attr("value")), kLocal);
    } else if (kind == Kind::Function) {
        if (opens_code()) open_function(node);
    } else if (kind == Kind::Namespace) {
        note_class(node, object, nb::borrow(into_.nodes[node].extra));
    } else {
        open_holder(node);
    }
}

void Opener::stand_for(int node, nb::handle value, uint32_t flags) {
    into_.nodes[node].parts = checked(PyTuple_Pack(1, value.ptr())).release().ptr();
    into_.nodes[node].flags |= kOpened;
    const int inner = reach(value.ptr(), node, 0);
    if (inner >= 0) add_edge(node, {inner, 0, -1, flags, nullptr, Edge::Part, false});
}

const Node* Opener::in_earlier(int node) const {
    const int index = earlier_ ? earlier_->find(into_.nodes[node].key()) : -1;
    return index < 0 ? nullptr : &earlier_->nodes[index];
}

nb::handle Opener::substitute_for(const Node& node) const {
    if (!substitutes_) return {};
    return PyDict_GetItem(substitutes_.ptr(), checked(PyLong_FromVoidPtr(node.object)).ptr());
}

nb::object Opener::parts_of(int index, bool* only_numbers) {
    Node& node = into_.nodes[index];
    for (const Node& assumed : assumed_) {
        if (assumed.object == node.object) return nb::borrow(assumed.parts);
    }
    const bool is_live = node.rule() && node.rule()->is_live;
    if (purpose_ == Purpose::Start) {
        const Node* earlier = in_earlier(index);
        if (earlier && earlier->parts && !earlier->has(kLate)) return nb::borrow(earlier->parts);
        if (!earlier && snapshots_ && !writes(node.mode)) {
            const nb::object id = checked(PyLong_FromVoidPtr(node.object));
            if (PyObject* snapshot = PyDict_GetItem(snapshots_.ptr(), id.ptr()))
                return nb::borrow(PyTuple_GET_ITEM(snapshot, 1));
        }
    } else if (session_ && node.is_mutable()) {
        // Reading it while a body changes it could miss something.
        if (nb::object parts = session_->pending_writes().last_parts(node.key())) {
            node.flags |= kLate;
            return parts;
        }
        if ((is_live || node.mode == Mode::Commute) && purpose_ != Purpose::Survey)
            node.flags |= kLate;
    }
    if (only_numbers && node.kind == Kind::List && holds_gil()) {
        if (nb::object numbers = read_numbers(node.object)) return *only_numbers = true, numbers;
    }
    return read_parts(node, node.object);
}

void Opener::open_holder(int index) {
    bool only_numbers = false;
    nb::object parts = parts_of(index, &only_numbers);
    Node& node = into_.nodes[index];
    into_.plain_bytes += kBytesOfPart * PyTuple_GET_SIZE(parts.ptr());
    const bool is_empty = PyTuple_GET_SIZE(parts.ptr()) == 0;
    node.parts = parts.release().ptr();
    const Rule* rule = node.rule();
    const Node* earlier = in_earlier(index);
    if (earlier ? earlier->has(kFixed) : bool(substitute_for(node))) node.flags |= kFixed;
    // An object with nothing in it is there for its identity.
    if (rule && (rule->by_reference || (is_empty && node.kind == Kind::Instance)))
        node.flags |= kPinned | kWatched;
    if (rule && rule->has_members) {
        note_class(index, nb::handle(node.object).type(), nb::borrow(node.extra));
    }
    if (!only_numbers) link_parts(index);
}

void Opener::link_parts(int index) {
    const Node node = into_.nodes[index];
    const Rule* rule = node.rule();
    const nb::object modes =
        rule && rule->modes && opens_code() ? rule->modes(nb::handle(node.object)) : nb::object();
    PyObject** parts = PySequence_Fast_ITEMS(node.parts);
    PyTypeObject* number_type = &PyFloat_Type;
    for (Py_ssize_t i = 0, count = node.part_count(); i < count; ++i) {
        if (Py_IS_TYPE(parts[i], number_type)) continue;
        if (PyUnicode_CheckExact(parts[i]) && is_short_text(parts[i])) continue;
        const int inner = reach(parts[i], index, i);
        if (inner < 0) {
            PyTypeObject* type = Py_TYPE(parts[i]);
            if (is_simplest(type) ||
                (!PyUnicode_Check(parts[i]) && is_scalar(parts[i]) && !PyBytes_Check(parts[i])))
                number_type = type;
            continue;
        }
        const Parameter* parameter = nullptr;
        if (modes && !modes[i].is_none()) {
            Parameter own = make_parameter(modes[i][0], modes[i][1]);
            own.inferred = nb::cast<bool>(modes[i][2]);
            parameter = &into_.own(std::move(own));
        }
        add_edge(index, {inner, int32_t(i), -1, 0, parameter, Edge::Part, false});
    }
}

void Opener::open_future(int index) {
    Node& node = into_.nodes[index];
    Future& future = *as_future(node.object);
    const bool is_handle = !node.has(kArgument) && node.has(kKeepsFutures | kPinned);
    if (purpose_ == Purpose::Result) return;
    const Node* earlier = in_earlier(index);
    if (earlier && earlier->parts) return stand_for(index, earlier->part_at(0));
    if (const nb::handle other = substitute_for(node)) return stand_for(index, other);
    if (is_handle) return;
    if (purpose_ == Purpose::Survey) return void(node.flags |= kPending | kOpened);

    const bool ours = session_ && future.session == session_;
    bool is_pending = false;
    if (future.snapshots && purpose_ == Purpose::Call) future.wait();  // its body has returned
    if (purpose_ == Purpose::Inspect) {
        is_pending = !future.done();
    } else if (purpose_ == Purpose::Call && ours) {
        is_pending =
            !future.done() || (future.used_by_identity && !future.exposed && !future.snapshots &&
                               session_->core().is_in_use(future.object()));
    } else {
        future.wait();
    }
    if (purpose_ == Purpose::Start && future.cause)
        raise(hook("dependency_error")(into_.name_of(index), nb::handle(future.cause)));
    if (is_pending || future.cause) {
        node.flags |= kPending | kOpened;
        // Its value may be of a class that its task knew, whose methods have globals of their own.
        const nb::object classes = is_pending ? nb::borrow(future.classes) : nb::object();
        if (!classes) return;
        for (nb::handle type : classes)
            note_class(index, type, rule_of_type(reinterpret_cast<PyTypeObject*>(type.ptr())));
        return;
    }

    if (purpose_ == Purpose::Start) {
        if (future.snapshots) {
            if (!snapshots_) snapshots_ = nb::dict();
            if (PyDict_Update(snapshots_.ptr(), future.snapshots) < 0) throw nb::python_error();
        }
    } else if (purpose_ != Purpose::Inspect) {
        ours ? session_->expose(future) : future.settle_value();
    }
    stand_for(index, future.value);
}

void Opener::open_data(int index) {
    static Name reserve("_reserve"), select("_select");
    if (purpose_ == Purpose::Survey || purpose_ == Purpose::Result) return;
    const Node node = into_.nodes[index];
    if (const Node* earlier = in_earlier(index)) {
        if (!earlier->parts) return;
        into_.nodes[index].flags |= earlier->flags & kFresh;
        const bool is_fresh =
            earlier_->nodes[earlier_->find(earlier->part_at(0).ptr())].has(kFresh);
        return stand_for(index, earlier->part_at(0), is_fresh ? +kFresh : 0);
    }
    if (const nb::handle other = substitute_for(node)) return stand_for(index, other);
    const nb::handle data = node.object, whole = whole_of(data);
    const bool is_first = data_field::written.of(whole).is(Py_False);
    if (is_first) {
        if (!checks() || reads(node.mode)) return;
        first_writes_.push_back(index);
        into_.nodes[index].flags |= kFresh;
        data.attr(reserve.get())();
    }
    const nb::object array = nb::borrow(data_field::array.of(whole));
    if (whole.is(data)) return stand_for(index, array, is_first ? +kFresh : 0);
    // A slice starts as zeros, which a device has to receive, so its array is never fresh.
    stand_for(index, data.attr(select.get())(array));
}

void Opener::open_foreign(int index) {
    const Node node = into_.nodes[index];
    if (purpose_ == Purpose::Result || purpose_ == Purpose::Survey) return;
    const Node* earlier = in_earlier(index);
    if (earlier && earlier->parts) return stand_for(index, earlier->part_at(0));
    const nb::object adopted =
        hook(node.has(kDirect) ? "adopt" : "adopt_part")(nb::handle(node.object));
    if (!adopted.is_none()) stand_for(index, adopted);
}

void Opener::open_lazy(int index) {
    if (purpose_ == Purpose::Result) return;
    const Node* earlier = in_earlier(index);
    if (earlier && earlier->parts) return stand_for(index, earlier->part_at(0));
    const Session* session = session_ ? session_ : Activation::active();
    stand_for(index, arrays::view_for_task(into_.nodes[index].object,
                                           session ? session->object() : nb::handle()));
}

void Opener::finish() {
    const bool has_moved_data = session_ && !session_->moved_data().empty();
    if (is_ordinary_ && !has_moved_data) return;
    if (has_functions() || (!classes_.empty() && !has_no_members_)) {
        add_members();
        decide_on_copies();
        watch_attributes();
    }
    bool reduces = false;
    for (int i = 0; i < into_.size(); ++i) {
        const Node& node = into_.nodes[i];
        into_.binds_late |= node.has(kPending) || (node.has(kLate) && node.is_mutable());
        if (has_moved_data && purpose_ != Purpose::Start)
            met_moved_data_ |= session_->moved_data().is_unordered(node, into_);
        check(i);
        reduces |= node.mode == Mode::Reduce;
    }
    if (reduces) update_some_in_place();
}

// A private copy would hide a body's updates from another argument that shares their memory, and a
// resident is updated where it lives. Such tasks run one at a time.
void Opener::update_some_in_place() {
    for (int i = 0; i < into_.size(); ++i) {
        Node& node = into_.nodes[i];
        if (node.mode != Mode::Reduce || !node.array()) continue;
        const Node* earlier = in_earlier(i);
        if (earlier) node.mode = earlier->mode;
        if (earlier || node.kind != Kind::Resident) continue;
        if (earlier_) raise(hook("not_reducible")(into_.name_of(i), nb::handle(node.object)));
        node.mode = Mode::InOut;
    }
    if (earlier_) return;
    for_each_overlap(
        into_, [](const Node& node) { return node.mode == Mode::Reduce; },
        [&](int reduced, int) { return into_.nodes[reduced].mode = Mode::InOut, false; });
}

void Opener::check(int index) {
    Node& node = into_.nodes[index];
    auto refuse = [&](const char* error) { raise(hook(error)(into_.name_of(index))); };
    const bool is_strict = checks() && node.has(kDirect);
    if (PyArrayObject* array = node.array()) {
        if (!writes(node.mode) || purpose_ == Purpose::Order) return;
        // In an object that is written, these are simply the parts that stay as they are.
        if (is_self_overlapping(array)) {
            if (is_strict) refuse("self_overlapping");
            node.mode = Mode::In;
        } else if (!PyArray_ISWRITEABLE(array)) {
            if (is_strict && !node.has(kLate) &&
                (purpose_ != Purpose::Start || in_earlier(index) ||
                 into_.nodes[node.parent].kind == Kind::Future))
                refuse("read_only");
            node.mode = Mode::In;
        }
    }
    if (!checks()) return;
    if (node.kind == Kind::Data && is_strict && reads(node.mode) &&
        (!node.parts || node.has(kFresh)))
        refuse("never_written");
    if (is_alias(node.kind) && node.kind != Kind::Foreign && node.kind != Kind::Lazy &&
        node.has(kOpened) && node.has(kArgument) && !node.has(kCaptured) && node.has(kPinned) &&
        !node.has(kMoved))
        raise(hook("cannot_replace")(into_.name_of(index), nb::handle(node.object)));
    if (node.mode == Mode::Reduce && !node.has(kPending) && node.kind != Kind::Resident) {
        const bool is_usual = node.kind == Kind::Array && !node.parameter->reduction_is_special &&
                              PyArray_ISNUMBER(node.array());
        if (!is_usual && node.kind != Kind::Data) hook("check_reducible")(into_.to_python(index));
    }
}

void Opener::commit() {
    for (int index : first_writes_)
        data_field::written.set(whole_of(into_.nodes[index].object), Py_True);
}

}  // namespace starloom
