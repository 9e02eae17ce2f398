// Preloaded, it plays a file system with no locks, and logs what a power cut would depend on.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((int (*)())dlsym(RTLD_NEXT, #name))

static int refuses_locks(void) {
    const char* number = getenv("LOCK_ERRNO");
    if (number) errno = atoi(number);
    return number != NULL;
}

int fcntl64(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void* argument = va_arg(rest, void*);
    va_end(rest);
    if ((command == F_SETLK || command == F_SETLKW || command == F_GETLK) && refuses_locks())
        return -1;
    return REAL(fcntl64)(file, command, argument);
}
int fcntl(int file, int command, ...) __attribute__((alias("fcntl64")));

int flock(int file, int how) { return refuses_locks() ? -1 : REAL(flock)(file, how); }

// With DIE_AT=n, the process ends just before the nth such step.
static void step(const char* what, const char* path) {
    static int steps;
    const char *home = getenv("STARLOOM_HOME"), *last = getenv("DIE_AT");
    if (strncmp(path, home, strlen(home)) != 0) return;
    if (last && ++steps == atoi(last)) _exit(9);
    if (getenv("LOG_STEPS")) dprintf(1, "%s .%s\n", what, path + strlen(home));
}

static void step_on(const char* what, int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0) step(what, path);
}

ssize_t pwrite64(int file, const void* data, size_t size, off64_t at) {
    return step_on("write", file), REAL(pwrite64)(file, data, size, at);
}
ssize_t write(int file, const void* data, size_t size) {
    return step_on("write", file), REAL(write)(file, data, size);
}
int fsync(int file) { return step_on("flush", file), REAL(fsync)(file); }
int fdatasync(int file) { return step_on("flush", file), REAL(fdatasync)(file); }
int unlink(const char* path) { return step("remove", path), REAL(unlink)(path); }
int rename(const char* from, const char* to) { return step("move", from), REAL(rename)(from, to); }
