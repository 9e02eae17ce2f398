// Preloaded by lock_time.py, to time each hold of the executor's mutex. No other mutex of the
// process is taken with pthread_mutex_trylock, which is how it is recognised.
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

enum { kMostHolds = 1 << 23 };
// In nanoseconds; negative if the thread was preempted since its last hold.
int32_t holds[kMostHolds];
int32_t hold_count;
int32_t timing;

static pthread_mutex_t* watched;
static __thread int64_t since;
static __thread long preemptions;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static int taken(pthread_mutex_t* mutex, int status) {
    if (timing && mutex == watched) since = now();
    return status;
}

// Under the mutex, which guards the count too.
static int32_t* record(pthread_mutex_t* mutex) {
    if (mutex != watched || !since || hold_count == kMostHolds) return NULL;
    const int64_t held = now() - since;
    since = 0;
    holds[hold_count] = held;
    return &holds[hold_count++];
}

static void mark_if_preempted(int32_t* hold) {
    struct rusage usage;
    if (!hold || getrusage(RUSAGE_THREAD, &usage)) return;
    if (usage.ru_nivcsw != preemptions) *hold = -1;
    preemptions = usage.ru_nivcsw;
}

int pthread_mutex_trylock(pthread_mutex_t* mutex) {
    const int status = REAL(pthread_mutex_trylock)(mutex);
    if (status) return status;
    if (timing && watched != mutex) watched = mutex;
    return taken(mutex, 0);
}

int pthread_mutex_lock(pthread_mutex_t* mutex) {
    return taken(mutex, REAL(pthread_mutex_lock)(mutex));
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) {
    int32_t* hold = record(mutex);
    const int status = REAL(pthread_mutex_unlock)(mutex);
    mark_if_preempted(hold);
    return status;
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
    mark_if_preempted(record(mutex));
    return taken(mutex, REAL(pthread_cond_wait)(condition, mutex));
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const struct timespec* until) {
    mark_if_preempted(record(mutex));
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
