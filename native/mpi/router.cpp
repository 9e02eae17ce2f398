#include "mpi/router.hpp"

#include <algorithm>

#include "bind/callable.hpp"

namespace starloom::mpi {
namespace {

uint64_t routers = 0;

// Smaller copies are allocated afresh. The window bounds how many of those wait for their readers.
constexpr int64_t kSmallestReused = 8192;

// The fields of starloom.mpi.hooks.Form.
enum { kName, kNameHash, kLabels, kModes, kCodes, kSources, kDefaults };

nb::handle item(nb::handle tuple, Py_ssize_t i) { return PyTuple_GET_ITEM(tuple.ptr(), i); }

// How a task's arguments are used when it is called in this way.
nb::object form_of(nb::handle task, nb::handle args, nb::handle kwargs) {
    static Name attribute("_forms");
    nb::object key = nb::int_(PyTuple_GET_SIZE(args.ptr()));
    if (kwargs) key = nb::make_tuple(key, checked(PySequence_Tuple(kwargs.ptr())));
    if (nb::object forms = nb::steal(PyObject_GetAttr(task.ptr(), attribute.get()))) {
        if (PyObject* form = PyDict_GetItem(forms.ptr(), key.ptr())) return nb::borrow(form);
    }
    PyErr_Clear();
    return hook("learn_form")(task, key);
}

}  // namespace

// Submitting can let go of the GIL, and calls that interleave have no order that ranks share.
class Router::Turn {
  public:
    explicit Turn(Router& router) : router_(router) {
        if (nb::object refusal = router.refusal_) raise(refusal());
        if (router.busy_) raise(hook("concurrent_calls")());
        router.busy_ = true;
    }
    ~Turn() {
        router_.uses_.clear();
        router_.stand_ins_.reset();
        router_.busy_ = router_.lending_ = false;
    }

  private:
    Router& router_;
};

Router::Router(int rank, const std::vector<int64_t>& budgets, nb::object mover)
    : rank_(rank),
      ranks_(budgets.size()),
      uses_(++routers, rank, ranks_),
      directory_(budgets),
      mover_(mover),
      submit_(mover.attr("submit")),
      send_(mover.attr("send")),
      receive_(mover.attr("receive")),
      spares_(mover.attr("spares")),
      empty_array_(nb::module_::import_("numpy").attr("empty")),
      not_here_(hook("not_here")),
      elsewhere_(hook("ELSEWHERE")) {}

nb::object Router::route(nb::handle object, nb::handle args, nb::handle given_kwargs) {
    if (local_thread && local_thread == PyThread_get_thread_ident()) {
        return submit_(object, args, given_kwargs);
    }
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    const nb::handle task = callable.body_owner ? nb::handle(callable.body_owner) : object;
    const bool has_keywords = !given_kwargs.is_none() && PyDict_GET_SIZE(given_kwargs.ptr());
    const nb::handle kwargs = has_keywords ? given_kwargs : nb::handle();
    const nb::object form = form_of(task, args, kwargs);
    if (const nb::handle defaults = item(form, kDefaults); !defaults.is_none()) {
        return route(object, args, kwargs ? defaults | kwargs : nb::borrow(defaults));
    }

    Turn turn(*this);
    const uint64_t name_hash = PyLong_AsUnsignedLongLongMask(item(form, kNameHash).ptr());
    uses_.start(name_hash);
    const char* codes = PyBytes_AS_STRING(item(form, kCodes).ptr());
    const nb::object given =
        kwargs ? args + checked(PyList_AsTuple(checked(PyDict_Values(kwargs.ptr())).ptr()))
               : nb::borrow(args);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(given.ptr()); ++i) {
        uses_.add(item(given, PyLong_AsSsize_t(item(item(form, kSources), i).ptr())),
                  {item(item(form, kLabels), i), item(item(form, kModes), i),
                   static_cast<Mode>(codes[i])});
    }
    if (callable.after) {
        for (nb::handle future : callable.after) uses_.add_after(future);
    }
    const int runner = uses_.placement();
    journal.add_call(mix(uses_.commit(), runner), item(form, kName), name_hash);

    nb::object future = carry_out(runner, [&] {
        const bool replaces = stand_ins_ || std::ranges::any_of(uses_.data, [](const Use& use) {
                                  return use.local.is_valid();
                              });
        if (!replaces) return submit_(object, args, given_kwargs);
        nb::object ordered = callable.after && stand_ins_
                                 ? mover_.attr("values").attr("after_stand_ins")(object, stand_ins_)
                                 : nb::borrow(object);
        return submit_(ordered, uses_.localised(args, stand_ins_),
                       uses_.localised(given_kwargs, stand_ins_));
    });
    if (!future) future = future_elsewhere();
    as_future(future)->origin = origin_of(journal.count(), runner);
    return future;
}

nb::object Router::perform(nb::str name, nb::str site, int rank, nb::tuple values, nb::tuple modes,
                           nb::handle action) {
    Turn turn(*this);
    uses_.start(hash_of_text(name));
    for (size_t i = 0; i < values.size(); ++i) {
        const nb::handle mode = item(modes, i);
        const auto code = static_cast<Mode>(nb::cast<int>(mode.attr("_code")));
        uses_.add(item(values, i), {name, mode, code}, rank != kNowhere);
    }
    journal.add_step(mix(uses_.commit(), rank), site);
    lending_ = rank == kEverywhere;
    if (rank == kNowhere && !values.size()) {
        for (const auto& [id, data] : reducing_) uses_.add(data, {name, nb::none(), Mode::In});
    }
    nb::object result = carry_out(rank, [&] {
        return action.is_none() ? nb::object() : action(*uses_.localised(values, stand_ins_));
    });
    return result ? result : nb::none();
}

// From here on the other ranks count on this one, so an exception ends the run. The one exception
// is a refused call that every rank runs, and that would have changed no owned data.
template <class Submit>
nb::object Router::carry_out(int runner, Submit&& submit) {
    bool harmless = false;
    try {
        prepare(runner);
        harmless = runner == kEverywhere && !uses_.writes_owned();
        nb::object result = runs_here(runner) ? submit() : nb::object();
        harmless = false;
        conclude(runner);
        return result;
    } catch (nb::python_error& error) {
        if (!harmless) mover_.attr("on_broken")(error.value());
        throw;
    }
}

void Router::prepare(int runner) {
    for (Use& use : uses_.data) {
        Datum& datum = *use.datum;
        if (runner == kEverywhere) use.reduction = {};
        if (!datum.contributors.empty() && !use.reduction.is(datum.reduction)) {
            combine(use.data, datum, use.reads);
        }
    }
    if (runner == kNowhere) {
        for (Use& use : uses_.data) {
            for (CopyList::iterator copy : use.datum->copies) {
                if (copy->rank == rank_) use.local = copy->local;
            }
        }
        return;
    }

    const int first = runner == kEverywhere ? 0 : runner;
    const int last = runner == kEverywhere ? ranks_ - 1 : runner;
    for (int rank = first; rank <= last && !uses_.data.empty(); ++rank) {
        // What the call already has there must not be evicted for what it lacks.
        for (Use& use : uses_.data) directory_.touch(*use.datum, rank, journal.count());
        for (Use& use : uses_.data) {
            if (use.datum->owner == rank) continue;
            use.reduction ? contribute(use, rank) : provide(use, rank);
        }
    }
    if (nb::object futures = future_uses_for(runner)) {
        stand_ins_ = mover_.attr("values").attr("fetch")(futures, runner, journal.stamp());
    }
}

void Router::provide(Use& use, int runner) {
    Datum& datum = *use.datum;
    Copy* copy = directory_.touch(datum, runner, journal.count());
    if (!copy) {
        copy = &directory_.admit(datum, runner, journal.count());
        if (runner == rank_) {
            copy->local = allocate(use);
            if (use.reads) receive(copy->local, key(datum, Leg::Fetch, runner));
        } else if (datum.owner == rank_ && use.reads) {
            send(use.data, runner, key(datum, Leg::Fetch, runner));
        }
    }
    copy->lent |= lending_;
    if (runner == rank_) use.local = copy->local;
}

void Router::contribute(Use& use, int runner) {
    Datum& datum = *use.datum;
    if (std::ranges::find(datum.contributors, runner) == datum.contributors.end()) {
        datum.contributors.push_back(runner);
        datum.reduction = nb::borrow(use.reduction);
        reducing_.try_emplace(datum.id, use.data);
        if (runner == rank_) datum.partial = mover_.attr("start_partial")(use.data, use.reduction);
    }
    if (runner == rank_) use.local = datum.partial;
}

// Unless they are `wanted`, the contributions are about to be overwritten.
void Router::combine(nb::handle data, Datum& datum, bool wanted) {
    const nb::object partial = std::move(datum.partial), reduction = std::move(datum.reduction);
    const std::vector<int> contributors = std::exchange(datum.contributors, {});
    reducing_.erase(datum.id);
    if (!wanted) return;
    if (partial) send(partial, datum.owner, key(datum, Leg::Combine, rank_));
    if (datum.owner != rank_) return;
    nb::list keys;
    for (int rank : contributors) keys.append(key(datum, Leg::Combine, rank));
    mover_.attr("combine")(data, reduction, keys);
}

void Router::conclude(int runner) {
    for (Use& use : uses_.data) {
        if (!use.writes) continue;
        Datum& datum = *use.datum;
        datum.written = true;
        const bool goes_back = runner != kEverywhere && runner != datum.owner && !use.reduction;
        directory_.invalidate(datum, goes_back ? runner : kNowhere);
        if (!goes_back) continue;
        if (runner == rank_) send(use.local, datum.owner, key(datum, Leg::Return, runner));
        if (datum.owner == rank_) receive(use.data, key(datum, Leg::Return, runner));
    }
    if (std::ranges::any_of(uses_.futures, &FutureUse::writes)) {
        mover_.attr("values").attr("write_back")(future_uses_for(runner), runner, journal.stamp());
    }
    hand_over_released();
}

// Null if they don't concern this rank.
nb::object Router::future_uses_for(int runner) const {
    auto concerns = [&](const FutureUse& use) {
        return use.writes || (use.home != runner && (use.home == rank_ || runs_here(runner)));
    };
    if (std::ranges::none_of(uses_.futures, concerns)) return {};
    nb::list described;
    for (const FutureUse& use : uses_.futures) {
        described.append(nb::make_tuple(use.future, use.home, use.writes, use.signal_only));
    }
    return described;
}

void Router::post(nb::handle sending, nb::handle arguments) {
    nb::object future = submit_(sending, arguments);
    if (!sends.is_none()) sends.attr("append")(future);
}

void Router::send(nb::handle source, int peer, uint64_t key) {
    post(send_, nb::make_tuple(source, peer, key));
}

void Router::receive(nb::handle target, uint64_t key) {
    submit_(receive_, nb::make_tuple(target, key));
}

nb::object Router::allocate(const Use& use) {
    if (use.datum->bytes < kSmallestReused) return empty_array_(use.datum->shape, use.datum->dtype);
    hand_over_released();
    return spares_.attr("take")(use.data, use.datum->id);
}

void Router::hand_over_released() {
    if (directory_.released.empty()) return;
    for (const Directory::Released& released : std::exchange(directory_.released, {})) {
        const bool large = PyArray_NBYTES(as_array(released.local)) >= kSmallestReused;
        if (large && released.id != Datum::kUnnumbered) {
            spares_.attr("give")(released.local, released.id);
        }
    }
}

// What `settled_future(not_here, ELSEWHERE)` gives, but unknown to the garbage collector. Making it
// is most of what a rank pays for a call that it drops.
nb::object Router::future_elsewhere() const {
    Future* future = PyObject_GC_New(Future, future_type);
    if (!future) throw nb::python_error();
    const PyObject header = future->ob_base;
    *future = {};
    future->ob_base = header;
    future->state = Future::State::Skipped;
    future->value = Py_NewRef(not_here_.ptr());
    future->cause = Py_NewRef(elsewhere_.ptr());
    return nb::steal(future->object());
}

// Names one message. Ranks whose programs have differed get different keys, so no rank ever takes
// data that was meant for another call.
uint64_t Router::key(const Datum& datum, Leg leg, int peer) const {
    return mix(mix(journal.stamp(), datum.id), uint64_t{1} * peer << 2 | static_cast<int>(leg)) >>
           1;
}

void Router::drop_copies() {
    Turn turn(*this);
    directory_.clear();
    hand_over_released();
}

void Router::close() {
    if (busy_) return;  // another thread is still leaving a call; the destructor will do it
    directory_.clear();
    for (const auto& [id, data] : std::exchange(reducing_, {})) {
        nb::inst_ptr<Datum>(nb::getattr(data, "_state"))->partial.reset();
    }
    std::ignore = std::exchange(directory_.released, {});
    for (nb::object* held : {&mover_, &send_, &receive_, &spares_}) drop(*held);
    stop(hook("closed"));
}

}  // namespace starloom::mpi
