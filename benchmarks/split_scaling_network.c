// Plays MPI for one rank of an invented job, in which every other rank keeps pace with this one.
// No values travel. A message or a collective step takes the time that a network would.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

double latency_s, bytes_per_s, ranks;

typedef struct {
    double takes_s, ends_at;
} Request;

static _Thread_local int is_background;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int start(Request** request, double takes_s) {
    *request = malloc(sizeof(Request));
    **request = (Request){takes_s, 0};
    return 0;
}

// A type's handle is its size.
int MPI_Isend(void* data, int count, intptr_t type, int peer, int tag, intptr_t comm, Request** r) {
    return start(r, 0);
}

int MPI_Irecv(void* data, int count, intptr_t type, int peer, int tag, intptr_t comm, Request** r) {
    memset(data, 0, count * type);
    return start(r, latency_s + count * type / bytes_per_s);
}

// Up a binary tree and down again, with all the bytes at each level.
int MPI_Iallreduce(void* own, void* all, int count, intptr_t type, intptr_t op, intptr_t comm,
                   Request** r) {
    memcpy(all, own, count * type);
    return start(r, 2 * ceil(log2(ranks)) * (latency_s + count * type / bytes_per_s));
}

int MPI_Ibcast(void* data, int count, intptr_t type, int root, intptr_t comm, Request** r) {
    return start(r, ceil(log2(ranks)) * (latency_s + count * type / bytes_per_s));
}

// Only the thread that keeps messages moving calls this.
int MPI_Iprobe(int peer, int tag, intptr_t comm, int* found, void* status) {
    is_background = 1;
    return *found = 0;
}

// A peer sends when this rank does, which is when a worker first looks for the message.
int MPI_Test(Request** r, int* has_ended, void* status) {
    Request* request = *r;
    if (!request->ends_at && !(is_background && request->takes_s))
        request->ends_at = now() + request->takes_s;
    if ((*has_ended = request->ends_at && now() >= request->ends_at)) free(request);
    return 0;
}

int MPI_Abort(intptr_t comm, int status) { abort(); }
