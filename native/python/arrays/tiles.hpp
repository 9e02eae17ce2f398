// Launches as tasks of the engine: a kernel in tiles, or several short ones in a batch.
#pragma once

#include "python/arrays/device.hpp"
#include "python/session/session.hpp"

namespace starloom::arrays {

// What a session knows a kind of kernel by.
struct KnownKernel {
    Profile* profile = nullptr;
    uint32_t site = 0;
};
using Launches = std::vector<std::unique_ptr<array::Launch>>;

// Call it before `tiles_for`. It may run Python.
void find_cache_size();
// Under one, it is not worth cutting into tiles.
double shares_in(const array::Fusion& fusion);
int tiles_for(const array::Fusion& fusion, int cpus);

void run_tile(const array::Kernel& kernel, array::Tile tile, device::CpuTime* time);
// `is_default` says that the session is not one that the program has opened.
void submit_tiles(Session& session, std::unique_ptr<array::Launch> launch, KnownKernel known,
                  int tiles, bool is_default, const std::shared_ptr<device::CpuTime>& time);
// See `follow_tasks`.
void submit_end(Executor& executor, std::unique_ptr<array::Launch> launch,
                std::function<void(uint64_t, bool)> on_retire);

// Gathers short kernels that follow each other, for the default session. A few stay tasks of their
// own, whose exact bytes let the tiles on either side of them overlap.
class Batcher {
  public:
    explicit Batcher(Session& session) : session_(session) {}
    void add(std::unique_ptr<array::Launch> launch, KnownKernel known, const array::Fusion& fusion);
    void submit_all();

  private:
    static constexpr int kFewestArrays = 16;

    Session& session_;
    Launches launches_;
    KnownKernel known_[kFewestArrays];
    int arrays_ = 0;
    double nanoseconds_ = 0;
};

// Whether some launch is not known to have finished.
bool is_running();
// The latest unfinished task of the launches up to that number, or null.
Job* latest_running(uint64_t launch);

}  // namespace starloom::arrays
