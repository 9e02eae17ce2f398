#include "python/arrays/workers.hpp"

#include <cmath>
#include <unordered_map>

#include "python/arrays/device.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/tiles.hpp"
#include "python/session/session.hpp"

namespace starloom::arrays {
namespace {

using array::limits;

constexpr double kSharesToWake =
    2;  // of `shared_ns`; a shorter plan is over before workers could help
constexpr int kKernelsBeforeOpening = 500;  // of the shortest that are shared
constexpr size_t kMostDescribed = 4096;     // further kinds of kernel go without a name and a model

// Both are guarded by the GIL, and never destroyed.
nb::object& in_use = *new nb::object;    // the session that has the tiles
nb::object& fallback = *new nb::object;  // for when the program has no runtime open

Session& session_of(nb::handle object) { return *nb::inst_ptr<Session>(object); }

bool is_trace_asked_for() {
    static const bool is_asked = std::getenv("STARLOOM_TRACE") && *std::getenv("STARLOOM_TRACE");
    return is_asked;
}

// Opening a runtime takes tens of milliseconds, which a short program would never get back. But
// only tasks announce the spilled pages that they use.
bool is_worth_opening(double nanoseconds) {
    static double so_far = 0;
    return (so_far += nanoseconds) >= kKernelsBeforeOpening * limits.shared_ns ||
           HostPool::shared().spill().is_in_use();
}

// Null if it is better to run on this thread. It may run Python.
nb::object choose_session(double nanoseconds) {
    if (is_inside_task()) return {};
    if (Session* active = Activation::active()) {
        const bool is_usable = active->core().is_usable() && active->core().platform().cpus &&
                               !active->simulation() && !active->cluster().router &&
                               !active->core().executor().this_thread_holds();
        return is_usable ? nb::borrow(active->object()) : nb::object();
    }
    if (!fallback && !is_trace_asked_for() && !always_shares && !is_worth_opening(nanoseconds))
        return {};
    start_default_workers();
    return fallback.is_none() ? nb::object() : fallback;
}

// What the session `in_use` knows each kind of kernel by.
class Kinds {
  public:
    void forget() { known_.clear(); }
    KnownKernel of(const array::Fusion& fusion, int cpus) const {
        const auto found = known_.find(Kind(fusion, cpus).key());
        return found == known_.end() ? KnownKernel() : found->second;
    }

    // It runs Python only if it returns true.
    bool describe_new(const array::Plan& plan, nb::handle session) {
        std::vector<Kind> kinds;
        for (const array::Fusion& fusion : plan.fusions()) {
            const Kind kind(fusion, session_of(session).core().platform().cpus);
            // Looking a model up takes longer than many short kernels do.
            const bool matters =
                fusion.nanoseconds >= limits.shared_ns || session_of(session).core().recorder();
            if (matters && known_.size() < kMostDescribed && !known_.contains(kind.key()))
                kinds.push_back(kind);
        }
        for (const Kind& kind : kinds) {
            if (known_.contains(kind.key())) continue;
            const Line& line = *kind.line;
            const nb::object number =
                array_hook("describe_kernel")(session, kind.id, int64_t(std::exp2(kind.size / 4.0)),
                                              kind.count, or_none(line.code), line.instruction);
            KnownKernel known{nullptr, session_of(session).recording().number_of_site(
                                           line.code, line.instruction)};
            if (!number.is_none())
                known.profile = &session_of(session).profiles().at(nb::cast<size_t>(number));
            if (in_use.is(session)) known_[kind.key()] = known;
        }
        return !kinds.empty();
    }

  private:
    struct Kind {
        Kind(const array::Fusion& fusion, int cpus)
            : id(fusion.id),
              line(static_cast<Line*>(log.operations()[fusion.operations.back()].site)),
              size(std::lround(4 * std::log2(double(fusion.count) / tiles_for(fusion, cpus)))),
              count(fusion.count) {}
        uint64_t key() const {
            return (id ^ reinterpret_cast<uintptr_t>(line)) * 0x9e3779b97f4a7c15 + size;
        }

        uint64_t id;
        Line* line;
        int size;  // of a tile, in four steps for each doubling
        int64_t count;
    };

    std::unordered_map<uint64_t, KnownKernel> known_;
};

Kinds& kinds = *new Kinds;

// A trace should show all the work.
bool is_traced() {
    Session* active = Activation::active();
    if (!active && fallback && !fallback.is_none()) active = &session_of(fallback);
    return active ? active->core().recorder() != nullptr : !fallback && is_trace_asked_for();
}

// The program's own tasks, a device and the disk all need to know the exact bytes of a kernel.
bool may_batch() {
    return !Activation::active() && !device::is_open && !HostPool::shared().spill().is_in_use() &&
           !is_traced();
}

// With no session, the calling thread runs the kernels.
void commit(const array::Plan& plan, nb::handle session) {
    const int cpus = session ? session_of(session).core().platform().cpus : 1;
    std::optional<Batcher> batcher;
    if (session && session_of(session).core().is_usable() && may_batch())
        batcher.emplace(session_of(session));
    log.commit([&](std::unique_ptr<array::Launch> launch, const array::Fusion& fusion) {
        const KnownKernel known = session ? kinds.of(fusion, cpus) : KnownKernel();
        const int tiles =
            session ? launch->kernel.cut(tiles_for(fusion, cpus), cpus, fusion.fixes_blocks) : 1;
        device::work_to_go_ns -= fusion.nanoseconds;
        // Providing its memory may have begun to spill.
        if (batcher && shares_in(fusion) < 1 && !launch->kernel.message &&
            !HostPool::shared().spill().is_in_use())
            return batcher->add(std::move(launch), known, fusion);
        if (batcher) batcher->submit_all();
        auto start = [known, tiles, session = nb::borrow(session)](
                         std::unique_ptr<array::Launch> launch,
                         std::shared_ptr<device::CpuTime> time) {
            if (session && session_of(session).core().is_usable())
                return submit_tiles(session_of(session), std::move(launch), known, tiles,
                                    fallback.is(session), time);
            run_tile(launch->kernel, launch->kernel.whole(), time.get());
            log.retire(std::move(launch));
        };
        if (!device::is_open) return start(std::move(launch), {});
        const bool is_traced = session && session_of(session).core().recorder();
        device::hold(std::move(launch), fusion, plan,
                     {start, tiles, std::min(tiles, cpus), known.profile != nullptr,
                      is_traced ? nb::borrow(session) : nb::object()});
    });
    if (batcher) batcher->submit_all();
    if (device::is_open) device::start_held();
}

void commit_and_help(const array::Plan& plan, nb::handle session,
                     std::span<const array::Demand> demands) {
    Executor& executor = session_of(session).core().usable_executor();
    StandIn stand_in(executor);
    commit(plan, session);
    if (!stand_in || !may_batch()) return;
    const uint64_t launch = demands.empty() ? log.last_launch() : awaited_launch(demands);
    while (Job* latest = latest_running(launch)) {
        Wait finish(executor, Wait::For::Finish, latest);
        if (!session_of(session).runner().run_for_caller(stand_in, finish)) return;
    }
}

// Only one session at a time has launches, since none sees the order of another's.
void switch_to(nb::handle session) {
    if (session) find_cache_size();
    while (!session.is(in_use) && (is_running() || device::has_held()))
        wait_through(log.last_launch());
    if (session.is(in_use)) return;
    kinds.forget();
    in_use = nb::borrow(session);
}

}  // namespace

nb::object session_for_tasks() {
    nb::object session = choose_session(INFINITY);
    if (session) switch_to(session);
    return session;
}

uint64_t follow_tasks(nb::handle session, std::unique_ptr<array::Launch> owned,
                      std::function<void(uint64_t, bool)> on_retire) {
    switch_to(session);
    submit_end(session_of(session).core().usable_executor(), std::move(owned),
               std::move(on_retire));
    return log.last_launch();
}

void start_default_workers() {
    if (!fallback || (!fallback.is_none() && !session_of(fallback).core().is_usable()))
        fallback = array_hook("default_session")();
}

uint64_t awaited_launch(std::span<const array::Demand> demands) {
    uint64_t launch = 0;
    for (const auto& [buffer, for_writing] : demands) {
        const array::Memory* memory = buffer->memory;
        if (memory && (for_writing ? memory->is_being_used() : memory->is_being_written()))
            launch = std::max(launch, for_writing ? memory->used_in : memory->written_in);
    }
    return launch;
}

void flush(const array::Request& request, bool is_awaited) {
    if (is_running() && !session_of(in_use).core().inherited())
        session_of(in_use).retirement().retire_finished();
    if (device::work_to_go_ns <= 0) device::follow_runtime();
    nb::object session;
    for (bool has_chosen = false;;) {
        while (device::is_open && device::has_held()) device::start_held();
        const array::Plan& plan = log.plan(request);
        double nanoseconds = 0, longest_ns = 0;
        for (const array::Fusion& fusion : plan.fusions())
            nanoseconds += fusion.nanoseconds,
                longest_ns = std::max(longest_ns, fusion.nanoseconds);
        // While the program goes on recording, even short kernels gain from a worker.
        const bool is_shared =
            !plan.fusions().empty() &&
            (is_running() || is_traced() || always_shares ||
             ((longest_ns >= limits.shared_ns || (request.look_ahead && may_batch())) &&
              nanoseconds >= kSharesToWake * limits.shared_ns));
        if (!is_shared) {
            commit(plan, {});
            break;
        }
        if (!has_chosen || (session && !session_of(session).core().is_usable())) {
            const uint64_t version = log.version();
            session = choose_session(nanoseconds);
            has_chosen = true;
            if (version != log.version()) continue;
        }
        if (!session.is(in_use) && is_running()) {
            wait_through(log.last_launch());
        } else if (!session) {
            commit(plan, {});
            break;
        } else if (!session.is(in_use)) {
            switch_to(session);
        } else if (!kinds.describe_new(plan, session)) {
            is_awaited&& may_batch() ? commit_and_help(plan, session, request.demands)
                                     : commit(plan, session);
            break;
        }
    }
    release_unused();
}

bool has_running_tiles() { return latest_running(UINT64_MAX); }

// Tiles mostly finish in order, so waiting for the latest first wakes this thread least often.
void wait_for_tiles(uint64_t launch) {
    const nb::object keep_alive = in_use;
    while (Job* latest = latest_running(launch)) {
        Session& session = session_of(keep_alive);
        Wait finish(session.core().usable_executor(), Wait::For::Finish, latest);
        session.waiter().block(finish);
    }
}

void wait_through(uint64_t launch) {
    if (device::is_open) device::finish_through(launch);
    if (launch <= array::Memory::finished_through) return;
    const nb::object keep_alive = in_use;
    wait_for_tiles(launch);
    array::Memory::finished_through = std::max(array::Memory::finished_through, launch);
    if (!keep_alive || !session_of(keep_alive).core().is_usable()) return;
    Session& session = session_of(keep_alive);
    session.retirement().retire_finished();
    if (launch == log.last_launch() && session.core().recorder() &&
        !session.core().executor().pending_weight()) {
        session.recording().record_request(
            [](Recorder& recorder, Engine&) { recorder.requested(Recorder::Request::Drain); });
    }
}

bool is_inside_task() { return in_task() || Activation::starter_of_this_thread(); }

bool holds_some_data(Array& array) {
    if (!array.storage->lent_to) return false;
    const Core& core = session_of(array.storage->lent_to).core();
    return core.is_usable() && core.executor().this_thread_holds();
}

bool is_routed(Array& array) {
    Session& session = session_of(array.storage->lent_to);
    return session.core().is_usable() && session.cluster().router;
}

bool must_wait_for_tasks(Array& array) {
    const Core& core = session_of(array.storage->lent_to).core();
    return core.is_usable() &&
           !core.executor().this_thread_holds(array.layout(array.storage->buffer.memory->data));
}

}  // namespace starloom::arrays
