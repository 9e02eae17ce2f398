#include "mpi/router.hpp"

#include <algorithm>

#include "mpi/wire.hpp"
#include "python/calls/callable.hpp"

namespace starloom::mpi {
namespace {

uint64_t routers = 0;

// Smaller copies are allocated afresh. The window bounds how many of those wait for their readers.
constexpr int64_t kSmallestReused = 8192;

constexpr size_t kMostKnownBodies = 1024;

// Pins a call that runs on every rank to one implementation and one thread. If each rank chose by
// its own timings and free cores, they would round differently.
nb::object pinned_for_all_ranks(nb::handle object, const Description& description) {
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    const Body& body = *callable.body;
    const bool has_choice =
        body.functions.size() > 1 && ((body.kinds & callable.allowed_kinds) >> kCpuKind & 1) &&
        std::ranges::none_of(description.nodes,
                             [](const Node& node) { return node.kind == Kind::Foreign; });
    if (!has_choice && callable.threads < 2) return nb::borrow(object);
    nb::object copy = copy_call_options({nb::inst_ptr<Callable>(object), object});
    Callable& pinned = *nb::inst_ptr<Callable>(copy);
    pinned.threads = 1;
    if (!has_choice) return copy;
    pinned.pinned_implementation = body.first_of_kind[kCpuKind];
    pinned.allowed_places = place_bit(kHost);
    return copy;
}

bool writes_holder(const Description& description) {
    return std::ranges::any_of(
        description.nodes, [](const Node& node) { return node.is_mutable() && node.is_written(); });
}

nb::object id_of(nb::handle object) { return checked(PyLong_FromVoidPtr(object.ptr())); }

}  // namespace

// Lasts for one call, and refuses a second thread's meanwhile. Submitting can release the GIL, and
// calls that interleave would have another order on each rank.
class Router::CallScope {
  public:
    explicit CallScope(Router& router) : router_(router) {
        if (nb::object refusal = router.refusal_) raise(refusal());
        if (router.busy_) raise(hook("concurrent_calls")());
        router.busy_ = true;
    }
    ~CallScope() {
        router_.uses_.clear();
        router_.substitutes_.reset();
        router_.plain_.finish = {};
        router_.busy_ = router_.exposes_copies_ = false;
    }

  private:
    Router& router_;
};

Router::Router(int rank, const std::vector<int64_t>& budgets, nb::object transfers)
    : rank_(rank),
      ranks_(budgets.size()),
      uses_(++routers, rank, ranks_),
      directory_(budgets),
      plain_(journal, transfers.attr("hash_later")),
      transfers_(transfers),
      session_(transfers.attr("session")),
      submit_(transfers.attr("submit")),
      send_(transfers.attr("send")),
      receive_(transfers.attr("receive")),
      spares_(transfers.attr("spares")),
      empty_array_(transfers.attr("reserve")),
      not_here_(hook("not_here")),
      elsewhere_(hook("ELSEWHERE")) {}

nb::object Router::route(nb::handle object, nb::handle args, nb::handle kwargs) {
    if (local_thread && local_thread == PyThread_get_thread_ident()) {
        return submit_(object, args, kwargs);
    }
    if (is_pruning) {
        if (nb::object future = route_pruned(object, args, kwargs)) return future;
        nb::object(meet).operator()();
    }
    CallScope scope(*this);
    journal.catch_up();
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    const Survey call = survey_call(object, args, kwargs);
    const Description& description = call->description;
    const Placement placement = uses_.add_call(description);
    const int runner = placement.rank;
    if (callable.after) {
        for (nb::handle future : callable.after) uses_.add_after(future);
    }
    const uint64_t name_hash = hash_of_text(callable.body->name);
    const uint32_t site = journal.site_of_call(callable.body->name, name_hash);
    if (ranks_ > 1) plain_.hash_call(call, callable, name_hash);
    const bool is_shared = runner == kEverywhere && ranks_ > 1;
    const bool shares_result = is_shared && !plain_.has_local && may_return(object);
    journal.add(mix(uses_.commit() + name_hash, runner), site, plain_.hashes,
                std::move(plain_.finish));
    // A body may keep what it is given in a holder that it writes.
    exposes_copies_ = (runner == kEverywhere || plain_.has_local) && writes_holder(description);

    nb::object future = carry_out(runner, [&] {
        if (runner == kEverywhere || plain_.has_local) plain_.note_writes(description);
        nb::object chosen = nb::borrow(object);
        if (shares_result || (is_shared && placement.writes_plain))
            chosen = pinned_for_all_ranks(object, description);
        if (callable.after && substitutes_) chosen = with_substitutes_after(chosen);
        for (size_t i = 0; ranks_ > 1 && !is_shared && i < placement.fixed.size(); ++i)
            add_substitute(description.nodes[placement.fixed[i]].object, nb::none());
        if (!shares_result)
            return submit_(chosen, args, kwargs, substitutes(), nb::none(),
                           ranks_ > 1 && !is_shared);
        return transfers_.attr("results").attr("submit")(chosen, args, kwargs, substitutes(),
                                                         journal.stamp());
    });
    if (!future) future = future_elsewhere();
    as_future(future)->origin = origin_of(calls(), runner);
    as_future(future)->must_run = is_shared;
    if (PyList_GET_SIZE(holds.ptr())) note_if_blocked(call, callable, future);
    return future;
}

Survey Router::survey_call(nb::handle object, nb::handle args, nb::handle kwargs) {
    return checked_survey(surveyor->call(session_.ptr(), object.ptr(), args.ptr(),
                                         kwargs.is_none() ? nullptr : kwargs.ptr(),
                                         plain_.known_captures(*nb::inst_ptr<Callable>(object))));
}

// Null if all ranks must make the call. So they must inside an acquire, to see what that blocks.
nb::object Router::route_pruned(nb::handle object, nb::handle args, nb::handle kwargs) {
    CallScope scope(*this);
    if (PyList_GET_SIZE(holds.ptr())) return {};
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    const Survey call = survey_call(object, args, kwargs);
    const Description& description = call->description;
    auto numbered = [&](nb::object future, int runner) {
        as_future(future)->origin = origin_of(calls() + pruned_calls, runner);
        return future;
    };
    auto count = [&] {
        if (!pruned_calls++) unchecked_from = calls() + 1;
    };
    // Before the first pruned call, the directory is still that of all ranks.
    if (directory_.is_by_pairs() && reducing_.empty() && !callable.after) {
        if (const int runner = uses_.runner_if_foreign(description); runner != kEverywhere)
            return count(), numbered(future_elsewhere(), runner);
    }
    const Placement placement = uses_.add_call(description, true);
    const int runner = placement.rank;
    if (callable.after) {
        for (nb::handle future : callable.after) uses_.add_after(future);
    }
    if (!uses_.can_be_pruned(runner)) return {};
    uses_.require_written(description);

    directory_.set_by_pairs(true);
    const uint64_t fingerprint = uses_.commit(true);
    const bool concerns =
        runner == rank_ || std::ranges::any_of(uses_.data, [&](const DataUse& use) {
            return use.datum->owner == rank_;
        });
    const uint64_t name_hash = hash_of_text(callable.body->name);
    if (concerns || !reducing_.empty())
        pruned_site_ = journal.site_of_call(callable.body->name, name_hash);
    if (concerns) {
        plain_.hash_call(call, callable, name_hash);
        note_for_pairs(mix(fingerprint + name_hash, runner), runner);
        exposes_copies_ = plain_.has_local && writes_holder(description);
    }
    count();

    nb::object future = carry_out(runner, [&] {
        if (plain_.has_local) plain_.note_writes(description);
        wrote_local |=
            plain_.has_local && std::ranges::any_of(description.nodes, [](const Node& node) {
                return node.has(kLocal) && node.is_written();
            });
        for (const int32_t node : placement.fixed)
            add_substitute(description.nodes[node].object, nb::none());
        return submit_(object, args, kwargs, substitutes(), nb::none(), true);
    });
    return numbered(future ? future : future_elsewhere(), runner);
}

// The entry also says which of the owner's data the runner has current copies of. The two differ
// on that if the runner has left out a write.
void Router::note_for_pairs(uint64_t fingerprint, int runner) {
    const auto& uses = uses_.data;
    for (auto first = uses.begin(); first != uses.end(); ++first) {
        const int owner = first->datum->owner;
        auto is_owners = [&](const DataUse& use) { return use.datum->owner == owner; };
        if (owner == runner || !follows(*first, runner) ||
            std::any_of(uses.begin(), first, is_owners))
            continue;
        uint64_t copies = 0;
        for (auto use = first; use != uses.end(); ++use) {
            if (is_owners(*use))
                copies = mix(copies, 1 + directory_.has_current(*use->datum, runner));
        }
        const ValueHash versions{copies, journal.site(0, [] { return hook("VERSIONS"); }), false};
        plain_.hashes.push_back(versions);
        journal.pair(rank_, runner == rank_ ? owner : runner)
            .add(fingerprint, pruned_site_, plain_.hashes, plain_.finish);
        plain_.hashes.pop_back();
    }
}

nb::tuple Router::end_stretch() {
    CallScope scope(*this);
    directory_.set_by_pairs(false);
    directory_.clear();
    recycle_released();
    ++journal.stretch;
    return nb::make_tuple(std::exchange(pruned_calls, 0),
                          std::exchange(first_written_, nb::list()));
}

void Router::pass_stretch(uint64_t calls) {
    skipped += calls;
    unchecked_from = 0;
    wrote_local = false;
}

bool Router::may_return(nb::handle object) {
    const Body& body = *nb::inst_ptr<Callable>(object)->body;
    if (auto known = may_return_.find(body.id); known != may_return_.end()) return known->second;
    const bool answer = body.address ? body.returns.passing && !body.error_for
                                     : nb::cast<bool>(hook("may_return")(object));
    if (may_return_.size() >= kMostKnownBodies) may_return_.clear();
    return may_return_[body.id] = answer;
}

nb::object Router::with_substitutes_after(nb::handle object) const {
    const Callable& callable = *nb::inst_ptr<Callable>(object);
    nb::list after;
    for (nb::handle future : callable.after)
        after.append(substitutes_.attr("get")(id_of(future), future));
    nb::object copy = copy_call_options({nb::inst_ptr<Callable>(object), object});
    nb::inst_ptr<Callable>(copy)->after = nb::tuple(after);
    return copy;
}

void Router::add_substitute(nb::handle object, nb::handle substitute) {
    if (!substitutes_) substitutes_ = nb::dict();
    substitutes_[id_of(object)] = substitute;
}

nb::object Router::substitutes() {
    for (const DataUse& use : uses_.data) {
        if (use.local) add_substitute(use.data, use.local);
    }
    return substitutes_ ? substitutes_ : nb::none();
}

void Router::note_if_blocked(const Survey& call, const Callable& callable, nb::handle future) {
    for (nb::handle each : nb::tuple(holds)) {
        BlockedCalls& hold = *nb::inst_ptr<BlockedCalls>(each);
        bool is_blocked = hold.blocks(call->description);
        if (callable.after) {
            for (nb::handle earlier : callable.after) is_blocked |= hold.blocks_future(earlier);
        }
        if (is_blocked) hold.add_call(call, future);
    }
}

void Router::refuse_if_blocked(const Description& description, bool takes_all) const {
    if (any_own_hold([&](const BlockedCalls& hold) { return hold.blocks(description, takes_all); }))
        raise(hook("deadlock")(false, false));
}

nb::tuple Router::prepare_access(nb::str name, nb::handle value, nb::handle mode) {
    const Survey survey = survey_value(session_, name, value, mode);
    const Description& description = survey->description;
    refuse_if_blocked(description, false);
    plain_.note_writes(description);
    const bool has_owner = std::ranges::any_of(description.nodes, [](const Node& node) {
        return node.has(kArgument) && owner_of(node) != kEverywhere;
    });
    return nb::make_tuple(has_owner,
                          nb::cast(new BlockedCalls(survey), nb::rv_policy::take_ownership));
}

nb::object Router::perform(nb::str name, nb::str site, int rank, nb::handle value, nb::handle mode,
                           nb::handle action) {
    if (is_pruning) nb::object(meet).operator()();
    CallScope scope(*this);
    const Survey survey = survey_value(session_, name, value, mode);
    const Description& description = survey->description;
    refuse_if_blocked(description, rank == kNowhere);
    uses_.add_values(description, rank != kNowhere);
    const uint32_t site_number = journal.site(hash_of_text(site), [&] { return site; });
    journal.add(mix(uses_.commit() + hash_of_text(name), rank), site_number);
    exposes_copies_ = rank == kEverywhere;
    std::vector<nb::object> reduced;
    if (rank == kNowhere) {
        plain_.note_writes(description, true);
        for (const auto& [id, target] : reducing_) {
            if (!value.is_none()) break;
            uses_.data.push_back(
                {reduced.emplace_back(target.first), target.second, Mode::In, {}, {}});
        }
    }
    nb::object result =
        carry_out(rank, [&] { return action.is_none() ? nb::object() : action(substitutes()); });
    return result ? result : nb::none();
}

// Submits this rank's share of a call. The other ranks now count on it, so an error ends the run,
// unless every rank refuses the call alike and it would have changed no owned data.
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
        if (!harmless) transfers_.attr("leave_with")(error.value());
        throw;
    }
}

// Completes the reductions that the call depends on, and brings its inputs to where it runs.
void Router::prepare(int runner) {
    for (DataUse& use : uses_.data) {
        if (runner == kEverywhere || use.is_aliased) use.reduction = {};
        if (reducing_.empty()) continue;
        use.datum->for_each_overlapping([&](DataEntry& datum) {
            const bool continues = &datum == use.datum && use.reduction.is(datum.reduction);
            if (!datum.contributors.empty() && !continues) combine(datum);
        });
    }
    if (runner == kNowhere) {
        for (DataUse& use : uses_.data) {
            nb::list here;
            use.datum->for_each_overlapping([&](DataEntry& datum) {
                for (CopyList::iterator copy : datum.copies) {
                    if (copy->rank == rank_) here.append(copy->local);
                }
            });
            if (here.size()) use.local = nb::tuple(here);
        }
        return;
    }

    std::map<DataEntry*, nb::object> wholes;
    const int first = runner == kEverywhere ? 0 : runner;
    const int last = runner == kEverywhere ? ranks_ - 1 : runner;
    for (int rank = first; rank <= last && !uses_.data.empty(); ++rank) {
        // What the call already has there must not be evicted for what it lacks.
        for (DataUse& use : uses_.data) directory_.touch(*use.datum, rank, calls() + pruned_calls);
        for (DataUse& use : uses_.data) {
            if (use.datum->owner == rank || !follows(use, rank)) continue;
            if (use.reduction) {
                contribute(use, rank);
            } else if (use.is_aliased) {
                provide_aliased(use, rank, wholes);
            } else {
                provide(use, rank);
            }
        }
    }
    if (nb::object futures = future_uses_for(runner)) {
        substitutes_ = transfers_.attr("futures").attr("fetch")(futures, runner, journal.stamp());
    }
}

// Gives the runner a cached copy. An Out needs one too: what its body leaves alone keeps its
// values.
void Router::provide(DataUse& use, int runner) {
    DataEntry& datum = *use.datum;
    Copy* copy = directory_.touch(datum, runner, calls() + pruned_calls);
    const bool is_new = !copy || std::exchange(copy->is_outdated, false);
    if (!copy) copy = &directory_.admit(datum, runner, calls() + pruned_calls);
    if (is_new && runner == rank_) copy->local = allocate(use);
    copy->exposed |= exposes_copies_;
    if (runner == rank_) use.local = copy->local;
    if (is_new) fetch(use, runner);
}

// The body must see its writes to one slice in the other, so both go into one uncached whole.
void Router::provide_aliased(DataUse& use, int runner, std::map<DataEntry*, nb::object>& wholes) {
    if (runner == rank_) {
        const DataEntry& datum = *use.datum->whole;
        nb::object& whole = wholes[use.datum->whole];
        if (!whole) whole = transfers_.attr("zeros")(datum.shape, datum.dtype);
        use.local = use.data.attr("_select")(whole);
    }
    fetch(use, runner);
}

// The runner of a pruned call can't tell whether there are values yet, so it always gets some.
void Router::fetch(const DataUse& use, int runner) {
    const bool is_written = use.datum->whole->written;
    if (!is_written && !directory_.is_by_pairs()) return;
    const uint64_t message = key(*use.datum, position_of(use), Phase::Fetch, runner);
    if (runner == rank_) receive(use.local, message);
    if (use.datum->owner != rank_) return;
    send(is_written ? nb::borrow(use.data)
                    : transfers_.attr("zeros")(use.data.attr("shape"), use.data.attr("dtype")),
         runner, message);
}

// Gives the runner an array for its own share of a reduction.
void Router::contribute(DataUse& use, int runner) {
    DataEntry& datum = *use.datum;
    if (std::ranges::find(datum.contributors, runner) == datum.contributors.end()) {
        datum.contributors.push_back(runner);
        datum.reduction = nb::borrow(use.reduction);
        reducing_.try_emplace(datum.id, nb::borrow(use.data), &datum);
        if (runner == rank_)
            datum.partial = transfers_.attr("start_partial")(use.data, use.reduction);
    }
    if (runner == rank_) use.local = datum.partial;
}

// Sends all shares of a reduction to the owner, which adds them in.
void Router::combine(DataEntry& datum) {
    const nb::object partial = std::move(datum.partial), reduction = std::move(datum.reduction);
    const std::vector<int> contributors = std::exchange(datum.contributors, {});
    const nb::object data = reducing_.extract(datum.id).mapped().first;
    auto key_for = [&](int rank) {
        if (directory_.is_by_pairs())
            journal.pair(rank_, rank == rank_ ? datum.owner : rank).add(datum.id, pruned_site_);
        return key(datum, 0, Phase::Combine, rank);
    };
    if (partial) send(partial, datum.owner, key_for(rank_));
    if (datum.owner != rank_) return;
    nb::list keys;
    for (int rank : contributors) keys.append(key_for(rank));
    transfers_.attr("combine")(data, reduction, keys);
}

// After the call: drops the copies that its writes outdate, and returns those writes to the owners.
void Router::conclude(int runner) {
    for (DataUse& use : uses_.data) {
        if (!writes(use.mode)) continue;
        DataEntry& datum = *use.datum;
        if (!directory_.is_by_pairs()) {
            datum.whole->written = true;
        } else if (datum.owner == rank_ && !std::exchange(datum.whole->written, true)) {
            first_written_.append(member_field.of(whole_of(use.data)));
        }
        const bool goes_back = runner != kEverywhere && runner != datum.owner && !use.reduction;
        for (CopyList::iterator copy : datum.copies) {
            copy->is_spent = std::ranges::any_of(uses_.data, [&](const DataUse& other) {
                return other.datum->last_written == copy->last_call;
            });
        }
        datum.last_written = calls() + pruned_calls;
        directory_.invalidate(datum, goes_back && !use.is_aliased ? runner : kNowhere);
        if (!goes_back || !follows(use, runner)) continue;
        const uint64_t message = key(datum, position_of(use), Phase::Return, runner);
        if (runner == rank_) send(use.local, datum.owner, message);
        if (datum.owner == rank_) receive(use.data, message);
    }
    if (std::ranges::any_of(uses_.futures, &FutureUse::writes)) {
        transfers_.attr("futures").attr("write_back")(future_uses_for(runner), runner,
                                                      journal.stamp());
    }
    recycle_released();
}

// The call's futures, as starloom.mpi.futures takes them, or null if this rank has no part in them.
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
    const DataEntry& datum = *use.datum;
    // The readers of an old copy may be waiting for an acquire to end.
    const bool reuses = datum.bytes >= kSmallestReused && !holds.size();
    if (reuses) recycle_released();
    if (datum.is_slice())
        return transfers_.attr("allocate_slice")(use.data, datum.id, reuses, datum.whole->written);
    return reuses ? spares_.attr("take")(use.data, datum.id)
                  : empty_array_(datum.shape, datum.dtype);
}

void Router::recycle_released() {
    if (directory_.released.empty()) return;
    for (const Directory::Released& released : std::exchange(directory_.released, {})) {
        const nb::handle memory = owner_of_memory(as_array(released.local));
        const bool large = PyArray_NBYTES(as_array(memory)) >= kSmallestReused;
        if (large && released.id != DataEntry::kUnnumbered) {
            spares_.attr("give")(memory, released.id, released.is_spent);
        }
    }
}

// The future of a call that runs on another rank. Making it is most of what such a call costs here,
// so this avoids `settled_future` and does not register it with the garbage collector.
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

// Names one message between a datum's owner and `peer`, by the datum and its version. That is a
// hash of the calls so far that both must see. So ranks whose programs have differed get different
// keys, and no rank ever takes data that was meant for another call.
uint64_t Router::key(const DataEntry& datum, uint64_t position, Phase phase, int peer) {
    const bool is_pruned = directory_.is_by_pairs();
    const uint64_t version = is_pruned
                                 ? journal.pair(rank_, peer == rank_ ? datum.owner : peer).stamp()
                                 : journal.stamp();
    const uint64_t subject = mix(mix(version, datum.id), position);
    return mix(subject, uint64_t{1} * peer << 2 | static_cast<int>(phase)) >> 2 |
           (is_pruned ? kPrunedKey : 0);
}

void Router::drop_copies() {
    CallScope scope(*this);
    directory_.clear();
    recycle_released();
}

void Router::close() {
    if (busy_) return;  // another thread is still leaving a call; the destructor will do it
    directory_.clear();
    for (const auto& [id, target] : std::exchange(reducing_, {})) target.second->partial.reset();
    std::ignore = std::exchange(directory_.released, {});
    plain_.close();
    journal.close();
    is_pruning = false;
    for (nb::object* held : {&meet, &transfers_, &session_, &send_, &receive_, &spares_})
        drop(*held);
    stop(hook("closed"));
}

}  // namespace starloom::mpi
