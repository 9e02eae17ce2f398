#include "exec/bystanders.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace starloom {
namespace {

// As Linux encodes it. A pthread_t would be unsafe to use once its thread has ended.
clockid_t clock_of(int native_id) { return clockid_t(~unsigned(native_id) << 3 | 6); }

int this_native_id() {
#ifdef __linux__
    return syscall(SYS_gettid);
#else
    return 0;
#endif
}

}  // namespace

clockid_t clock_of_this_thread() { return clock_of(this_native_id()); }

double cpu_seconds(clockid_t clock) {
    timespec time{};
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void Bystanders::add(int native_id) {
    const std::lock_guard guard(mutex_);
    if (threads_.size() == threads_.capacity()) {
        read_all();
        threads_.reserve(2 * threads_.size());
    }
    const clockid_t clock = clock_of(native_id);
    if (!std::ranges::count(threads_, clock, &Thread::clock)) threads_.push_back({clock, 0});
}

void Bystanders::add_this_thread() { add(this_native_id()); }

double Bystanders::seconds() {
    const std::lock_guard guard(mutex_);
    return read_all();
}

// It forgets those that have ended.
double Bystanders::read_all() {
    double living_s = 0;
    size_t living = 0;
    for (const Thread& thread : threads_) {
        if (const double now_s = cpu_seconds(thread.clock)) {
            living_s += now_s;
            threads_[living++] = {thread.clock, now_s};
        } else {
            ended_s_ += thread.seconds;
        }
    }
    threads_.resize(living);
    return ended_s_ + living_s;
}

}  // namespace starloom
