// Preloaded by lock_time.py, to time each hold of the mutexes that all workers share. No others
// in the process are taken with pthread_mutex_trylock, which is how they are recognised.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <sys/resource.h>
#include <time.h>

// Before glibc 2.36, dlsym gives an obsolete version of pthread_cond_wait.
static void* find(const char* name) {
    void* found = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2");
    return found ? found : dlsym(RTLD_NEXT, name);
}

#define REAL(name)                          \
    ({                                      \
        static __typeof__(name)* real;      \
        real ? real : (real = find(#name)); \
    })

enum { kMostMutexes = 2, kMostHolds = 1 << 22, kMostNested = 64 };
// In nanoseconds; negative if the thread was preempted since its last hold. The executor's mutex is
// the first that is taken, and that of the ready queues is the first within it.
int32_t holds[kMostMutexes][kMostHolds];
// The counts have a cache line to themselves, or reading the rest would miss within each hold.
_Alignas(64) int32_t hold_counts[16];
_Alignas(64) pthread_mutex_t* watched[kMostMutexes];
int32_t timing;

static __thread int64_t since[kMostMutexes];
static __thread int32_t* unchecked[kMostNested];
static __thread int unchecked_count;
static __thread long preemptions;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static int taken(pthread_mutex_t* mutex, int status) {
    for (int i = 0; timing && i < kMostMutexes; ++i) {
        if (mutex == watched[i]) since[i] = now();
    }
    return status;
}

// Under the mutex, which guards its count too.
static void record(pthread_mutex_t* mutex) {
    for (int i = 0; i < kMostMutexes; ++i) {
        if (mutex != watched[i] || !since[i]) continue;
        const int64_t held = now() - since[i];
        since[i] = 0;
        if (hold_counts[i] == kMostHolds) return;
        holds[i][hold_counts[i]] = held;
        if (unchecked_count < kMostNested) unchecked[unchecked_count++] = &holds[i][hold_counts[i]];
        ++hold_counts[i];
    }
}

// The system call waits until this thread holds none of them.
static void mark_if_preempted(void) {
    struct rusage usage;
    if (!unchecked_count || since[0] || since[1] || getrusage(RUSAGE_THREAD, &usage)) return;
    for (; unchecked_count; --unchecked_count) {
        if (usage.ru_nivcsw != preemptions) *unchecked[unchecked_count - 1] = -1;
    }
    preemptions = usage.ru_nivcsw;
}

int pthread_mutex_trylock(pthread_mutex_t* mutex) {
    const int status = REAL(pthread_mutex_trylock)(mutex);
    if (status) return status;
    if (timing && !watched[0]) watched[0] = mutex;
    if (timing && !watched[1] && since[0]) watched[1] = mutex;
    return taken(mutex, 0);
}

int pthread_mutex_lock(pthread_mutex_t* mutex) {
    return taken(mutex, REAL(pthread_mutex_lock)(mutex));
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) {
    record(mutex);
    const int status = REAL(pthread_mutex_unlock)(mutex);
    mark_if_preempted();
    return status;
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
    record(mutex);
    mark_if_preempted();
    return taken(mutex, REAL(pthread_cond_wait)(condition, mutex));
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const struct timespec* until) {
    record(mutex);
    mark_if_preempted();
    return taken(mutex, REAL(pthread_cond_clockwait)(condition, mutex, clock, until));
}

// A hold with nothing in it shows what the timing itself adds.
void hold_for_nothing(int times) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    while (times-- && !pthread_mutex_trylock(&mutex)) pthread_mutex_unlock(&mutex);
}

// Keeps the workers occupied while a backlog is submitted.
static sem_t gate;
void close_gate(void) { sem_init(&gate, 0, 0); }
void wait_at_gate(void) { sem_wait(&gate); }
void open_gate(int workers) {
    while (workers--) sem_post(&gate);
}

// The tasks' bodies. A worker that spins stays on its core from task to task, as if it had its own.
void spin(long microseconds, void* a, void* b, void* c) {
    for (const int64_t end = now() + 1000 * microseconds; now() < end;) continue;
}

void nap(long microseconds, void* a, void* b, void* c) {
    nanosleep(&(struct timespec){.tv_nsec = 1000 * microseconds}, NULL);
}
