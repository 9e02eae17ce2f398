#include "mpi/router.hpp"

#include <algorithm>

#include "python/calls/callable.hpp"

namespace starloom::mpi {
namespace {

uint64_t routers = 0;

// Smaller copies are allocated afresh. The window bounds how many of those wait for their readers.
constexpr int64_t kSmallestReused = 8192;

constexpr size_t kMostKnownBodies = 1024;

// Ranks that chose among a task's implementations, each by its own timings, would round
// differently.
nb::object on_first_cpu_body(nb::handle object, const Description& description) {
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    const Body& body = *callable.body;
    if (body.functions.size() < 2 || !((body.kinds & callable.allowed_kinds) >> kCpuKind & 1) ||
        std::ranges::any_of(description.nodes,
                            [](const Node& node) { return node.kind == Kind::Foreign; }))
        return nb::borrow(object);
    nb::object copy = copy_call_options({nb::inst_ptr<Callable>(object), object});
    Callable& pinned = *nb::inst_ptr<Callable>(copy);
    pinned.pinned_implementation = body.first_of_kind[kCpuKind];
    pinned.allowed_places = place_bit(kHost);
    return copy;
}

nb::object id_of(nb::handle object) { return checked(PyLong_FromVoidPtr(object.ptr())); }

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
        router_.plain_.finish = {};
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
      plain_(journal, mover.attr("hash_later")),
      mover_(mover),
      session_(mover.attr("session")),
      submit_(mover.attr("submit")),
      send_(mover.attr("send")),
      receive_(mover.attr("receive")),
      spares_(mover.attr("spares")),
      empty_array_(mover.attr("reserve")),
      not_here_(hook("not_here")),
      elsewhere_(hook("ELSEWHERE")) {}

nb::object Router::route(nb::handle object, nb::handle args, nb::handle kwargs) {
    if (local_thread && local_thread == PyThread_get_thread_ident()) {
        return submit_(object, args, kwargs);
    }
    Turn turn(*this);
    journal.catch_up();
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    const Survey call = checked_survey(surveyor->call(session_.ptr(), object.ptr(), args.ptr(),
                                                      kwargs.is_none() ? nullptr : kwargs.ptr(),
                                                      plain_.known_captures(callable)));
    const Description& description = call->description;
    const Placement placement = uses_.add_call(description);
    const int runner = placement.rank;
    if (callable.after) {
        for (nb::handle future : callable.after) uses_.add_after(future);
    }
    const uint64_t name_hash = hash_of_text(callable.body->name);
    const uint32_t site = journal.site_of_call(callable.body->name, name_hash);
    if (ranks_ > 1) plain_.look_at(call, callable, name_hash);
    const bool is_shared = runner == kEverywhere && ranks_ > 1;
    const bool shares_result = is_shared && !plain_.has_local && may_return(object);
    journal.add(mix(uses_.commit() + name_hash, runner), site, plain_.facts,
                std::move(plain_.finish));
    // A body may keep what it is given in a holder that it writes.
    lending_ = (runner == kEverywhere || plain_.has_local) &&
               std::ranges::any_of(description.nodes, [](const Node& node) {
                   return node.is_mutable() && node.is_written();
               });

    nb::object future = carry_out(runner, [&] {
        if (runner == kEverywhere || plain_.has_local) plain_.note_writes(description);
        nb::object chosen = nb::borrow(object);
        if (shares_result || (is_shared && placement.writes_plain))
            chosen = on_first_cpu_body(object, description);
        if (callable.after && stand_ins_) chosen = with_stand_ins_after(chosen);
        for (size_t i = 0; ranks_ > 1 && !is_shared && i < placement.fixed.size(); ++i)
            add_stand_in(description.nodes[placement.fixed[i]].object, nb::none());
        if (!shares_result)
            return submit_(chosen, args, kwargs, stand_ins(), nb::none(), ranks_ > 1 && !is_shared);
        return mover_.attr("results").attr("submit")(chosen, args, kwargs, stand_ins(),
                                                     journal.stamp());
    });
    if (!future) future = future_elsewhere();
    as_future(future)->origin = origin_of(journal.count(), runner);
    as_future(future)->must_run = is_shared;
    if (PyList_GET_SIZE(holds.ptr())) note_if_held_up(call, callable, future);
    return future;
}

bool Router::may_return(nb::handle object) {
    const Body& body = *nb::inst_ptr<Callable>(object)->body;
    if (auto known = may_return_.find(body.id); known != may_return_.end()) return known->second;
    const bool answer = body.address ? body.returns.passing && !body.error_for
                                     : nb::cast<bool>(hook("may_return")(object));
    if (may_return_.size() >= kMostKnownBodies) may_return_.clear();
    return may_return_[body.id] = answer;
}

nb::object Router::with_stand_ins_after(nb::handle object) const {
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    nb::list after;
    for (nb::handle future : callable.after)
        after.append(stand_ins_.attr("get")(id_of(future), future));
    nb::object copy = copy_call_options({nb::inst_ptr<Callable>(object), object});
    nb::inst_ptr<Callable>(copy)->after = nb::tuple(after);
    return copy;
}

void Router::add_stand_in(nb::handle object, nb::handle stand_in) {
    if (!stand_ins_) stand_ins_ = nb::dict();
    stand_ins_[id_of(object)] = stand_in;
}

nb::object Router::stand_ins() {
    for (const DataUse& use : uses_.data) {
        if (use.local) add_stand_in(use.data, use.local);
    }
    return stand_ins_ ? stand_ins_ : nb::none();
}

void Router::note_if_held_up(const Survey& call, const Callable& callable, nb::handle future) {
    for (nb::handle each : nb::tuple(holds)) {
        HeldUp& hold = *nb::inst_ptr<HeldUp>(each);
        bool is_blocked = hold.blocks(call->description);
        if (callable.after) {
            for (nb::handle earlier : callable.after) is_blocked |= hold.blocks_future(earlier);
        }
        if (is_blocked) hold.add_call(call, future);
    }
}

void Router::refuse_if_held_up(const Description& description, bool takes_all) const {
    for (nb::handle each : holds) {
        const HeldUp& hold = *nb::inst_ptr<HeldUp>(each);
        if (hold.thread == PyThread_get_thread_ident() && hold.blocks(description, takes_all))
            raise(hook("deadlock")(false, false));
    }
}

nb::tuple Router::prepare_access(nb::str name, nb::handle value, nb::handle mode) {
    const Survey survey = survey_value(session_, name, value, mode);
    const Description& description = survey->description;
    refuse_if_held_up(description, false);
    plain_.note_writes(description);
    const bool has_owner = std::ranges::any_of(description.nodes, [](const Node& node) {
        return node.has(kArgument) && owner_of(node) != kEverywhere;
    });
    return nb::make_tuple(has_owner, nb::cast(new HeldUp(survey), nb::rv_policy::take_ownership));
}

nb::object Router::perform(nb::str name, nb::str site, int rank, nb::handle value, nb::handle mode,
                           nb::handle action) {
    Turn turn(*this);
    const Survey survey = survey_value(session_, name, value, mode);
    const Description& description = survey->description;
    refuse_if_held_up(description, rank == kNowhere);
    uses_.add_values(description, rank != kNowhere);
    const uint32_t site_number = journal.site(hash_of_text(site), [&] { return site; });
    journal.add(mix(uses_.commit() + hash_of_text(name), rank), site_number);
    lending_ = rank == kEverywhere;
    std::vector<nb::object> reduced;
    if (rank == kNowhere) {
        plain_.note_writes(description, true);
        for (const auto& [id, data] : reducing_) {
            if (value.is_none()) uses_.add_reduced(reduced.emplace_back(data));
        }
    }
    nb::object result =
        carry_out(rank, [&] { return action.is_none() ? nb::object() : action(stand_ins()); });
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
    for (DataUse& use : uses_.data) {
        Datum& datum = *use.datum;
        if (runner == kEverywhere) use.reduction = {};
        if (!datum.contributors.empty() && !use.reduction.is(datum.reduction)) {
            combine(use.data, datum);
        }
    }
    if (runner == kNowhere) {
        for (DataUse& use : uses_.data) {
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
        for (DataUse& use : uses_.data) directory_.touch(*use.datum, rank, journal.count());
        for (DataUse& use : uses_.data) {
            if (use.datum->owner == rank) continue;
            use.reduction ? contribute(use, rank) : provide(use, rank);
        }
    }
    if (nb::object futures = future_uses_for(runner)) {
        stand_ins_ = mover_.attr("values").attr("fetch")(futures, runner, journal.stamp());
    }
}

// Also for an Out, since the part that its body leaves alone keeps its values.
void Router::provide(DataUse& use, int runner) {
    Datum& datum = *use.datum;
    Copy* copy = directory_.touch(datum, runner, journal.count());
    if (!copy) {
        copy = &directory_.admit(datum, runner, journal.count());
        if (runner == rank_) {
            copy->local = allocate(use);
            if (datum.written) receive(copy->local, key(datum, Leg::Fetch, runner));
        } else if (datum.owner == rank_ && datum.written) {
            send(use.data, runner, key(datum, Leg::Fetch, runner));
        }
    }
    copy->lent |= lending_;
    if (runner == rank_) use.local = copy->local;
}

void Router::contribute(DataUse& use, int runner) {
    Datum& datum = *use.datum;
    if (std::ranges::find(datum.contributors, runner) == datum.contributors.end()) {
        datum.contributors.push_back(runner);
        datum.reduction = nb::borrow(use.reduction);
        reducing_.try_emplace(datum.id, nb::borrow(use.data));
        if (runner == rank_) datum.partial = mover_.attr("start_partial")(use.data, use.reduction);
    }
    if (runner == rank_) use.local = datum.partial;
}

void Router::combine(nb::handle data, Datum& datum) {
    const nb::object partial = std::move(datum.partial), reduction = std::move(datum.reduction);
    const std::vector<int> contributors = std::exchange(datum.contributors, {});
    reducing_.erase(datum.id);
    if (partial) send(partial, datum.owner, key(datum, Leg::Combine, rank_));
    if (datum.owner != rank_) return;
    nb::list keys;
    for (int rank : contributors) keys.append(key(datum, Leg::Combine, rank));
    mover_.attr("combine")(data, reduction, keys);
}

void Router::conclude(int runner) {
    for (DataUse& use : uses_.data) {
        if (!writes(use.mode)) continue;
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

void Router::send(nb::handle source, int peer, uint64_t key) {
    submit_(send_, nb::make_tuple(source, peer, key));
}

void Router::receive(nb::handle target, uint64_t key) {
    submit_(receive_, nb::make_tuple(target, key));
}

nb::object Router::allocate(const DataUse& use) {
    // The readers of an old copy may be waiting for an acquire to end.
    if (use.datum->bytes < kSmallestReused || holds.size())
        return empty_array_(use.datum->shape, use.datum->dtype);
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
    plain_.close();
    journal.drop_unfinished();
    for (nb::object* held : {&mover_, &session_, &send_, &receive_, &spares_}) drop(*held);
    stop(hook("closed"));
}

}  // namespace starloom::mpi
