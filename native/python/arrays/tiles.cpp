#include "python/arrays/tiles.hpp"

#include <list>

#include "array/wavefront.hpp"

namespace starloom::arrays {
namespace {

using array::limits;

constexpr int kMostTilesPerWorker = 256;
constexpr int kSharesInTile = 50;  // of `shared_ns`, while the arrays fit the cache
constexpr int kSharesInBatch = 8;
constexpr int kTilesInCache = 16;  // of one array of doubles, for each worker
constexpr int kTilesInBudget = 32, kFewestSpilledTiles = 64, kMostSpilledTiles = 8192;
constexpr size_t kMostInBatch = 256;
constexpr double kArraysInShare = 6;  // the engine pays for each array of each tile

class TileTask;

// Both are guarded by the GIL, and never destroyed.
auto& unretired = *new std::list<TileTask*>;  // in the order of submission
array::Wavefront wavefront;

Layout all_of(const array::Memory& memory) {
    return Layout::of({memory.data, int64_t(memory.bytes), 0, nullptr, nullptr});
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

// Kernels that follow each other, each of which is too short to be worth a task. It has the
// first one's number, so that a wait for any of them includes it.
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
    job->suits_stand_in = true;
    wavefront.place_whole(*job);
    session.core().executor().submit(*job.release(), accesses);
}

}  // namespace

void find_cache_size() {
    if (!wavefront.cache_bytes)
        wavefront.cache_bytes = nb::cast<int64_t>(array_hook("cache_bytes")());
}

double shares_in(const array::Fusion& fusion) {
    return fusion.nanoseconds / (limits.shared_ns * std::max(fusion.arrays / kArraysInShare, 1.0));
}

int tiles_for(const array::Fusion& fusion, int cpus) {
    const double worth_sharing = shares_in(fusion);
    if (worth_sharing < 1 || fusion.first->is_message()) return 1;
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

void run_tile(const array::Kernel& kernel, array::Tile tile, device::CpuTime* time) {
    if (!time) return kernel.run(tile);
    const Clock::time_point start = Clock::now();
    kernel.run(tile);
    time->nanoseconds += nanoseconds(Clock::now()) - nanoseconds(start);
}

void submit_tiles(Session& session, std::unique_ptr<array::Launch> owned, KnownKernel known,
                  int tiles, bool is_default, const std::shared_ptr<device::CpuTime>& time) {
    array::Launch& launch = *owned.release();
    launch.unretired = tiles;
    std::vector<array::Kernel::Touch> touches;
    std::vector<Access> accesses;
    // In the program's own runtime, priorities are its to give. Spilled data has its own order.
    const bool has_bands = is_default && !HostPool::shared().spill().is_in_use();
    const bool is_in_band = has_bands && !launch.kernel.message;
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
        job->suits_stand_in = !launch.kernel.message;
        job->priority = launch.kernel.priority;
        if (is_in_band) wavefront.place(*job, i);
        if (has_bands && launch.kernel.priority < 0) wavefront.place_last(*job);
        job->profile = known.profile;
        job->counted = known.profile;
        job->site_number = known.site;
        session.core().executor().submit(*job.release(), accesses);
    }
}

void submit_end(Executor& executor, std::unique_ptr<array::Launch> owned,
                std::function<void(uint64_t, bool)> on_retire) {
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
}

void Batcher::add(std::unique_ptr<array::Launch> launch, KnownKernel known,
                  const array::Fusion& fusion) {
    launches_.push_back(std::move(launch));
    if ((arrays_ += std::max(fusion.arrays, 1)) < kFewestArrays)
        known_[launches_.size() - 1] = known;
    if ((nanoseconds_ += fusion.nanoseconds) >= kSharesInBatch * limits.shared_ns ||
        launches_.size() >= kMostInBatch)
        submit_all();
}

void Batcher::submit_all() {
    Launches launches = std::exchange(launches_, {});
    nanoseconds_ = 0;
    if (std::exchange(arrays_, 0) >= kFewestArrays)
        return submit_batch(session_, std::move(launches));
    for (size_t i = 0; i < launches.size(); ++i)
        submit_tiles(session_, std::move(launches[i]), known_[i], 1, true, {});
}

bool is_running() {
    return !unretired.empty() && unretired.back()->launch.number > array::Memory::finished_through;
}

Job* latest_running(uint64_t launch) {
    const auto latest = std::find_if(unretired.rbegin(), unretired.rend(), [&](TileTask* tile) {
        return tile->launch.number <= launch && !tile->job.finished.load();
    });
    return latest == unretired.rend() ? nullptr : &(*latest)->job;
}

}  // namespace starloom::arrays
