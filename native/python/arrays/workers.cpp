#include "python/arrays/workers.hpp"

#include <cmath>
#include <list>
#include <unordered_map>

#include "array/wavefront.hpp"
#include "python/arrays/device.hpp"
#include "python/arrays/sites.hpp"
#include "python/session/session.hpp"

namespace starloom::arrays {
namespace {

using array::limits;

constexpr int kMostTilesPerWorker = 256;
constexpr int kSharesInTile = 50;    // of `shared_ns`, while the arrays fit the cache
constexpr double kSharesToWake = 2;  // likewise; a shorter plan is over before workers could help
constexpr int kTilesInCache = 16;    // of one array of doubles, for each worker
constexpr int kTilesInBudget = 32, kFewestSpilledTiles = 64, kMostSpilledTiles = 8192;
constexpr int kKernelsBeforeOpening = 500;  // of the shortest that are shared
constexpr size_t kMostDescribed = 4096;     // further kinds of kernel go without a name and a model

constexpr int kFewestArraysInBatch = 16;
constexpr size_t kMostInBatch = 256;
constexpr int kSharesInBatch = 8;
constexpr double kArraysInShare = 6;

class TileTask;
using Launches = std::vector<std::unique_ptr<array::Launch>>;

// All are guarded by the GIL, and never destroyed.
auto& unretired = *new std::list<TileTask*>;  // in the order of submission
nb::object& in_use = *new nb::object;         // the session that has them
nb::object& fallback = *new nb::object;       // for when the program has no runtime open

array::Wavefront wavefront;

Session& session_of(nb::handle object) { return *nb::inst_ptr<Session>(object); }

Layout all_of(const array::Memory& memory) {
    return Layout::of({memory.data, int64_t(memory.bytes), 0, nullptr, nullptr});
}

void run_tile(const array::Kernel& kernel, array::Tile tile, device::CpuTime* time) {
    if (!time) return kernel.run(tile);
    const Clock::time_point start = Clock::now();
    kernel.run(tile);
    time->nanoseconds += nanoseconds(Clock::now()) - nanoseconds(start);
}

class TileTask : public NativeWork {
  public:
    TileTask(array::Launch& launch, array::Tile tile, Job& job,
             std::shared_ptr<device::CpuTime> time = {})
        : launch(launch),
          job(job),
          tile_(tile),
          time_(std::move(time)),
          entry_(unretired.insert(unretired.end(), this)) {}
    ~TileTask() override {
        unretired.erase(entry_);
        if (--launch.unretired) return;
        log.retire(std::unique_ptr<array::Launch>(&launch));
        release_unused();
    }
    void run() noexcept override { run_tile(launch.kernel, tile_, time_.get()); }

    array::Launch& launch;
    Job& job;

  private:
    const array::Tile tile_;
    const std::shared_ptr<device::CpuTime> time_;
    const std::list<TileTask*>::iterator entry_;
};

// Kernels that follow each other, each of which is too short to be worth a task.
class BatchTask final : public TileTask {
  public:
    BatchTask(array::Launch& first, Launches others, Job& job)
        : TileTask(first, first.kernel.whole(), job), others_(std::move(others)) {}
    ~BatchTask() override {
        for (auto& other : others_) log.retire(std::move(other));
    }
    void run() noexcept override {
        TileTask::run();
        for (const auto& other : others_) other->kernel.run(other->kernel.whole());
    }

  private:
    Launches others_;
};

class EndOfTasks final : public TileTask {
  public:
    EndOfTasks(array::Launch& launch, Job& job, std::function<void(uint64_t, bool)> on_retire)
        : TileTask(launch, {}, job), on_retire_(std::move(on_retire)) {}
    ~EndOfTasks() override { on_retire_(launch.number, has_run_); }
    void run() noexcept override { has_run_ = true; }

  private:
    const std::function<void(uint64_t, bool)> on_retire_;
    bool has_run_ = false;
};

bool is_trace_asked_for() {
    static const bool is_asked = std::getenv("STARLOOM_TRACE") && *std::getenv("STARLOOM_TRACE");
    return is_asked;
}

// Opening a runtime takes tens of milliseconds, which a short program would never get back.
bool is_worth_opening(double nanoseconds) {
    static double so_far = 0;
    return (so_far += nanoseconds) >= kKernelsBeforeOpening * limits.shared_ns;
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

// Under one, it is not worth cutting into tiles. The engine pays for each array of each tile.
double shares_in(const array::Fusion& fusion) {
    return fusion.nanoseconds / (limits.shared_ns * std::max(fusion.arrays / kArraysInShare, 1.0));
}

// What the session `in_use` knows each kind of kernel by.
class Kinds {
  public:
    struct Known {
        Profile* profile = nullptr;
        uint32_t site = 0;
    };

    void forget() { known_.clear(); }
    Known of(const array::Fusion& fusion, int cpus) const {
        const auto found = known_.find(Kind(fusion, cpus).key());
        return found == known_.end() ? Known() : found->second;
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
            Known known{nullptr, session_of(session).recording().number_of_site(line.code,
                                                                                line.instruction)};
            if (!number.is_none())
                known.profile = &session_of(session).profiles().at(nb::cast<size_t>(number));
            if (in_use.is(session)) known_[kind.key()] = known;
        }
        return !kinds.empty();
    }

    static int tiles_for(const array::Fusion& fusion, int cpus) {
        const double worth_sharing = shares_in(fusion);
        if (worth_sharing < 1) return 1;
        // While data is spilled, the budget must hold many tiles for each worker.
        HostPool& pool = HostPool::shared();
        const int64_t most =
            pool.spill().is_in_use()
                ? std::clamp<double>(8.0 * fusion.count / pool.budget() * kTilesInBudget,
                                     kFewestSpilledTiles,
                                     kMostSpilledTiles / cpus + kFewestSpilledTiles)
                : kMostTilesPerWorker;
        const int64_t cached = wavefront.cache_bytes / sizeof(double);
        double tiles = fusion.count / limits.tile;
        // A task costs far more than usual when kernels push the engine's data out of the cache.
        if (!pool.spill().is_in_use()) {
            const int64_t tile =
                std::clamp(cached / cpus / kTilesInCache, limits.tile / 2 + 1, 2 * limits.tile);
            tiles = 2 * fusion.count > cached ? fusion.count / tile
                                              : std::min(tiles, worth_sharing / kSharesInTile);
        }
        const int64_t rounds = std::clamp<int64_t>(tiles / cpus, 1, most);
        return std::min<double>(rounds * cpus, 2 * worth_sharing);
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

    std::unordered_map<uint64_t, Known> known_;
};

Kinds& kinds = *new Kinds;

void submit(Session& session, std::unique_ptr<array::Launch> owned, Kinds::Known known, int tiles,
            const std::shared_ptr<device::CpuTime>& time) {
    array::Launch& launch = *owned.release();
    launch.unretired = tiles;
    std::vector<array::Kernel::Touch> touches;
    std::vector<Access> accesses;
    // In the program's own runtime, priorities are its to give. Spilled data has its own order.
    const bool is_in_band = fallback.is(session.object()) && !launch.kernel.message &&
                            !HostPool::shared().spill().is_in_use();
    if (is_in_band) wavefront.add(launch.kernel, tiles, session.core().platform().cpus);
    for (int i = 0; i < tiles; ++i) {
        const array::Tile tile = launch.kernel.tile(i, tiles);
        launch.kernel.find_touches(tile, is_in_band, touches);
        accesses.clear();
        for (const auto& [layout, writes] : touches)
            accesses.push_back({layout, writes ? Mode::InOut : Mode::In, nullptr});
        Job::Owner job = Job::make();
        job->native = std::make_unique<TileTask>(launch, tile, *job, time);
        job->is_cancellable = false;
        job->priority = launch.kernel.priority;
        if (is_in_band) wavefront.place(*job, i);
        job->profile = known.profile;
        job->counted = known.profile;
        job->site_number = known.site;
        session.core().executor().submit(*job.release(), accesses);
    }
}

// The task counts as using all the memory of its kernels' arrays.
void submit_batch(Session& session, Launches launches) {
    std::vector<Access> accesses;
    for (const auto& launch : launches) {
        for (const array::Stream& stream : launch->kernel.streams) {
            const Layout all = all_of(*stream.memory);
            auto known = std::ranges::find(accesses, all, &Access::layout);
            if (known == accesses.end()) known = accesses.insert(known, {all, Mode::In, nullptr});
            if (stream.is_written) known->mode = Mode::InOut;
        }
    }
    array::Launch& first = *launches.front().release();
    launches.erase(launches.begin());
    first.unretired = 1;
    Job::Owner job = Job::make();
    job->native = std::make_unique<BatchTask>(first, std::move(launches), *job);
    job->is_cancellable = job->counted = false;
    wavefront.place_whole(*job);
    session.core().executor().submit(*job.release(), accesses);
}

// Gathers short kernels that follow each other. A few stay tasks of their own, whose exact bytes
// let the tiles on either side of them overlap.
class Batcher {
  public:
    explicit Batcher(Session& session) : session_(session) {}

    void add(std::unique_ptr<array::Launch> launch, Kinds::Known known,
             const array::Fusion& fusion) {
        launches_.push_back(std::move(launch));
        if ((arrays_ += std::max(fusion.arrays, 1)) < kFewestArraysInBatch)
            known_[launches_.size() - 1] = known;
        if ((nanoseconds_ += fusion.nanoseconds) >= kSharesInBatch * limits.shared_ns ||
            launches_.size() >= kMostInBatch)
            submit_all();
    }
    void submit_all() {
        Launches launches = std::exchange(launches_, {});
        nanoseconds_ = 0;
        if (std::exchange(arrays_, 0) >= kFewestArraysInBatch)
            return submit_batch(session_, std::move(launches));
        for (size_t i = 0; i < launches.size(); ++i)
            submit(session_, std::move(launches[i]), known_[i], 1, {});
    }

  private:
    Session& session_;
    Launches launches_;
    Kinds::Known known_[kFewestArraysInBatch];
    int arrays_ = 0;
    double nanoseconds_ = 0;
};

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
        const Kinds::Known known = session ? kinds.of(fusion, cpus) : Kinds::Known();
        const int tiles =
            session ? launch->kernel.cut(Kinds::tiles_for(fusion, cpus), cpus, fusion.fixes_blocks)
                    : 1;
        device::work_to_go_ns -= fusion.nanoseconds;
        if (batcher && shares_in(fusion) < 1 && !launch->kernel.message)
            return batcher->add(std::move(launch), known, fusion);
        if (batcher) batcher->submit_all();
        auto start = [known, tiles, session = nb::borrow(session)](
                         std::unique_ptr<array::Launch> launch,
                         std::shared_ptr<device::CpuTime> time) {
            if (session && session_of(session).core().is_usable())
                return submit(session_of(session), std::move(launch), known, tiles, time);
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

bool is_running() {
    return !unretired.empty() && unretired.back()->launch.number > array::Memory::finished_through;
}

// Only one session at a time has launches, since none sees the order of another's.
void switch_to(nb::handle session) {
    if (session && !wavefront.cache_bytes)
        wavefront.cache_bytes = nb::cast<int64_t>(array_hook("cache_bytes")());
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
    Executor& executor = session_of(session).core().usable_executor();
    array::Launch& launch = *owned.release();
    log.number(launch);
    launch.unretired = 1;
    std::vector<Access> accesses;
    for (const array::Stream& stream : launch.kernel.streams) {
        const array::Memory& memory = *stream.memory;
        if (stream.is_written && memory.bytes)
            accesses.push_back({all_of(memory), Mode::In, nullptr});
    }
    Job::Owner job = Job::make();
    job->native = std::make_unique<EndOfTasks>(launch, *job, std::move(on_retire));
    job->is_cancellable = job->counted = job->touches_data = false;
    executor.submit(*job.release(), accesses);
    return log.last_launch();
}

void start_default_workers() {
    if (!fallback || (!fallback.is_none() && !session_of(fallback).core().is_usable()))
        fallback = array_hook("default_session")();
}

void flush(const array::Request& request) {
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
        // A full log is flushed while the program goes on, so even short kernels gain from a
        // worker.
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
            commit(plan, session);
            break;
        }
    }
    release_unused();
}

bool has_running_tiles() {
    return std::any_of(unretired.rbegin(), unretired.rend(),
                       [](TileTask* tile) { return !tile->job.finished.load(); });
}

// Tiles mostly finish in order, so waiting for the latest first wakes this thread least often.
void wait_for_tiles(uint64_t launch) {
    const nb::object keep_alive = in_use;
    for (;;) {
        const auto latest = std::find_if(unretired.rbegin(), unretired.rend(), [&](TileTask* tile) {
            return tile->launch.number <= launch && !tile->job.finished.load();
        });
        if (latest == unretired.rend()) return;
        Session& session = session_of(keep_alive);
        Wait finish(session.core().usable_executor(), Wait::For::Finish, &(*latest)->job);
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
