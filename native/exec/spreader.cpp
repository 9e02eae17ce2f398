#include "exec/spreader.hpp"

namespace starloom {

void Spreader::leave(int worker) { note_core(worker, -1); }

void Spreader::note_core(int worker, int core) {
    int& own = workers_[worker].core;
    if (own == core) return;
    if (own >= 0) --occupants_[own];
    if ((own = core) >= 0) ++occupants_[own];
}

#ifdef __linux__

Spreader::Spreader(int workers) : workers_(workers), occupants_(CPU_SETSIZE) {}

void Spreader::arrive(int worker) {
    constexpr Seconds kBetweenMoves{1e-3};
    const int core = sched_getcpu();
    if (core < 0 || core >= CPU_SETSIZE) return;
    note_core(worker, core);
    if (occupants_[core] < 2 || Clock::now() - workers_[worker].tried_at < kBetweenMoves) return;
    workers_[worker].tried_at = Clock::now();

    cpu_set_t allowed, unused;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    CPU_ZERO(&unused);
    for (int other = 0; other < CPU_SETSIZE; ++other) {
        if (CPU_ISSET(other, &allowed) && !occupants_[other]) CPU_SET(other, &unused);
    }
    leave(worker);  // or the other would move too
    if (CPU_COUNT(&unused) && sched_setaffinity(0, sizeof unused, &unused) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
    if (const int now = sched_getcpu(); now < CPU_SETSIZE) note_core(worker, now);
}

StartHere::StartHere() {
    const int core = sched_getcpu();
    if (core < 0 || core >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed_, &allowed_)) return;
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET(core, &here);
    is_bound_ = sched_setaffinity(0, sizeof here, &here) == 0;
}

void StartHere::set_free() const {
    if (is_bound_) sched_setaffinity(0, sizeof allowed_, &allowed_);
}

#else

StartHere::StartHere() {}
void StartHere::set_free() const {}
Spreader::Spreader(int workers) : workers_(workers) {}
void Spreader::arrive(int) {}

#endif

}  // namespace starloom
