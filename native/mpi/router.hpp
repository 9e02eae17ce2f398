// Gets every call of one rank's program, and turns it into that rank's share: sends, receives, the
// task itself, or nothing. All ranks take the same decisions in the same order, without talking.
//
// While `is_pruning`, a call on named data concerns only its runner and the owners of that data.
// Each owner compares it with the runner, and other ranks may leave it out. Before any other step,
// all ranks meet; see starloom.mpi.meetings.
//
// Whatever it submits goes through the Python object `transfers`; see starloom.mpi.transfers.
#pragma once

#include <map>

#include "mpi/blocked_calls.hpp"
#include "mpi/plain_data.hpp"
#include "mpi/uses.hpp"

namespace starloom::mpi {

class Router {
  public:
    Router(int rank, const std::vector<int64_t>& budgets, nb::object transfers);

    nb::object route(nb::handle callable, nb::handle args, nb::handle kwargs);
    // A step of the program that is no task. It uses `value` as a task on `rank` would, and on that
    // rank returns `action(substitutes)`. With kNowhere it fetches nothing, and every rank acts on
    // what it has. That completes its reductions, or all if the value is None.
    nb::object perform(nb::str name, nb::str site, int rank, nb::handle value, nb::handle mode,
                       nb::handle action);
    // For the program's own access, which one rank may make alone. Returns whether something in the
    // value has an owner, and what to put into `holds` while the access lasts.
    nb::tuple prepare_access(nb::str name, nb::handle value, nb::handle mode);
    // Whether an acquire that this thread has open blocks any call, or that of this future.
    bool blocks_own_calls() const {
        return any_own_hold([](const BlockedCalls& hold) { return hold.blocks_calls(); });
    }
    bool blocks_own_future(nb::handle future) const {
        return any_own_hold([&](const BlockedCalls& hold) { return hold.blocks_future(future); });
    }
    // Ends the stretch of pruned calls. Returns how many this rank has made, and the families and
    // places of its data that they were the first to write.
    nb::tuple end_stretch();
    // The ranks have met, and this is the most calls that any made in the stretch.
    void pass_stretch(uint64_t calls);
    // The number of the latest call that all ranks make. It is above those of all earlier ones.
    uint64_t calls() const { return journal.count() + skipped; }
    uint64_t serial() const { return uses_.router(); }
    int64_t pair_shares() const { return directory_.pair_shares(); }
    int rank() const { return rank_; }
    int ranks() const { return ranks_; }
    void forget_hashes(bool is_settled) { plain_.forget(is_settled); }
    void drop_copies();
    // From now on each call raises `make_error()`.
    void stop(nb::object make_error) { refusal_ = std::move(make_error); }
    void close();

    Journal journal;
    nb::list holds;                  // a BlockedCalls for each open acquire
    unsigned long local_thread = 0;  // this thread's calls bypass the router
    bool is_pruning = false;
    nb::object meet;              // it is called before a step that all ranks take, while pruning
    uint64_t skipped = 0;         // the numbers that went to pruned calls
    uint64_t pruned_calls = 0;    // in this stretch
    uint64_t unchecked_from = 0;  // the first of those, until the ranks have met; or zero
    bool wrote_local = false;     // one of those may have written what only this rank has

  private:
    class CallScope;
    enum class Phase { Fetch, Return, Combine };

    template <class Test>
    bool any_own_hold(Test&& test) const {
        for (nb::handle each : holds) {
            const BlockedCalls& hold = *nb::inst_ptr<BlockedCalls>(each);
            if (hold.thread == PyThread_get_thread_ident() && test(hold)) return true;
        }
        return false;
    }
    nb::object route_pruned(nb::handle callable, nb::handle args, nb::handle kwargs);
    void note_for_pairs(uint64_t fingerprint, int runner);
    Survey survey_call(nb::handle callable, nb::handle args, nb::handle kwargs);
    // While calls are pruned, a rank knows nothing of what passes between two others.
    bool follows(const DataUse& use, int runner) const {
        return !directory_.is_by_pairs() || runner == rank_ || use.datum->owner == rank_;
    }
    template <class Submit>
    nb::object carry_out(int runner, Submit&& submit);
    bool may_return(nb::handle callable);
    nb::object with_substitutes_after(nb::handle callable) const;
    void add_substitute(nb::handle object, nb::handle substitute);
    nb::object substitutes();
    void note_if_blocked(const Survey& call, const Callable& callable, nb::handle future);
    void refuse_if_blocked(const Description& description, bool takes_all) const;
    void prepare(int runner);
    void provide(DataUse& use, int runner);
    void provide_aliased(DataUse& use, int runner, std::map<DataEntry*, nb::object>& wholes);
    void fetch(const DataUse& use, int runner);
    void contribute(DataUse& use, int runner);
    void conclude(int runner);
    void combine(DataEntry& datum);
    void send(nb::handle source, int peer, uint64_t key);
    void receive(nb::handle target, uint64_t key);
    nb::object allocate(const DataUse& use);
    void recycle_released();
    nb::object future_elsewhere() const;
    nb::object future_uses_for(int runner) const;
    uint64_t key(const DataEntry& datum, uint64_t position, Phase phase, int peer);
    uint64_t position_of(const DataUse& use) const { return &use - uses_.data.data(); }
    bool runs_here(int runner) const { return runner == rank_ || runner < 0; }

    const int rank_;
    const int ranks_;
    Uses uses_;
    Directory directory_;
    std::map<uint64_t, std::pair<nb::object, DataEntry*>> reducing_;  // with contributors, by id
    PlainData plain_;
    std::unordered_map<uint64_t, bool> may_return_;  // by the body's id
    nb::object transfers_, session_, submit_, send_, receive_, spares_;
    nb::object empty_array_, not_here_, elsewhere_;
    nb::object refusal_;
    nb::object substitutes_;    // for this call; see Opener::substitute
    nb::list first_written_;    // in this stretch
    uint32_t pruned_site_ = 0;  // of this call
    bool busy_ = false;
    bool exposes_copies_ = false;  // the program may keep the copies that this call gets
};

}  // namespace starloom::mpi
