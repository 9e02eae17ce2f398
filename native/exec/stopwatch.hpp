// Measures a body on the CPU worker that runs it.
#pragma once

#include <sys/resource.h>
#include <time.h>

#include "exec/work.hpp"

namespace starloom {

// Reads something around each body, on the worker's own thread and perhaps without the
// interpreter's lock. `after` follows `before` even if the body raised.
class Probe {
  public:
    virtual ~Probe() = default;
    virtual void before(int worker) noexcept = 0;
    virtual void after(int worker, uint64_t task, uint32_t entry) noexcept = 0;
};

// Constant from the first task on.
struct Instruments {
    Probe* probe = nullptr;
    bool thread_times = false;

    static inline thread_local const Instruments* of_this_thread = nullptr;
};

// Lives on the worker's stack.
class Stopwatch {
  public:
    // Does nothing for work that is not on a CPU worker, such as a call inside another task.
    explicit Stopwatch(Work* work) : work_(work && work->option ? work : nullptr) {
        if (!work_) return;
        instruments_ = Instruments::of_this_thread;
        if (reads_thread_times()) used_ = Usage::now();
        if (instruments_->probe) instruments_->probe->before(work_->worker);
        work_->start_ns = nanoseconds(Clock::now());
    }

    ~Stopwatch() {
        if (!work_) return;
        work_->end_ns = nanoseconds(Clock::now());
        work_->seconds = (work_->end_ns - work_->start_ns) * 1e-9f;
        if (instruments_->probe) {
            instruments_->probe->after(work_->worker, work_->sequence, work_->option->id);
        }
        if (!reads_thread_times()) return;
        const Usage used = Usage::now();
        work_->cpu_s = static_cast<float>(used.cpu_s - used_.cpu_s);
        if (work_->interpreted && used.sleeps >= 0) work_->sleeps = 1 + used.sleeps - used_.sleeps;
    }

  private:
    struct Usage {
        double cpu_s = 0;
        long sleeps = -1;

        static Usage now() {
            timespec time;
            clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
            Usage usage{time.tv_sec + time.tv_nsec * 1e-9};
#ifdef RUSAGE_THREAD
            if (rusage all; getrusage(RUSAGE_THREAD, &all) == 0) usage.sleeps = all.ru_nvcsw;
#endif
            return usage;
        }
    };

    bool reads_thread_times() const {
        if (work_->reads_usage || !instruments_->thread_times) return work_->reads_usage;
        // A few short Python bodies are read too, which shows whether they fight for the GIL.
        return !(work_->predicted_s < Contention::kLongS) ||
               (work_->interpreted && !work_->serial && work_->predicted_s > kShortestSampledS &&
                work_->sequence * 0x9e3779b97f4a7c15 >> 60 == 0);
    }

    static constexpr double kShortestSampledS = 10e-6;

    Work* const work_;
    const Instruments* instruments_ = nullptr;
    Usage used_;
};

}  // namespace starloom
