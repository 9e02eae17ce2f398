#include "python/arrays/ranks/file_calls.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <optional>

#include "split/imports.hpp"

namespace starloom::arrays::ranks {
namespace {
namespace file_calls {

split::Imports* imports = nullptr;
PyObject* handler = nullptr;  // it is never released, since any thread may be about to call it
std::atomic<bool> is_on = false, sees_reads = false;
thread_local bool is_inside = false;

// The handler gives a result, the negative of an error's number, or None to let the call be.
std::optional<int> ask(const char* name, const char* path, const char* other = nullptr,
                       int flags = 0, int mode = 0) {
    if (!is_on || is_inside || !path || !PyGILState_GetThisThreadState()) return {};
    // A child that has yet to call `exec` may open one of these, and must run no Python.
    for (const std::string_view system : {"/dev/", "/proc/", "/sys/"}) {
        if (std::string_view(path).starts_with(system)) return {};
    }
    const int error_before = errno;
    std::optional<int> result;
    is_inside = true;
    {
        const nb::gil_scoped_acquire gil;
        const nb::error_scope pending;
        const nb::object answer =
            nb::steal(PyObject_CallFunction(handler, "syyii", name, path, other, flags, mode));
        if (!answer) {
            PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) ? (PyErr_Clear(), PyErr_SetInterrupt())
                                                            : PyErr_WriteUnraisable(handler);
            result = -EIO;
        } else if (!answer.is_none()) {
            result = PyLong_AsLong(answer.ptr());
        }
    }
    is_inside = false;
    errno = result && *result < 0 ? -*result : error_before;
    return result && *result < 0 ? -1 : result;
}

std::optional<int> ask_to_open(const char* path, int flags, int mode) {
    const bool changes = flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC);
    return (changes || sees_reads) && !(flags & O_DIRECTORY)
               ? ask("open", path, nullptr, flags, mode)
               : std::nullopt;
}

int open_in(int folder, const char* path, int flags, int mode) {
    const bool is_plain = folder == AT_FDCWD || (path && *path == '/');
    const std::optional<int> file = is_plain ? ask_to_open(path, flags, mode) : std::nullopt;
    return file ? *file : openat(folder, path, flags, mode);
}

int mode_in(va_list rest, int flags) {
#ifdef O_TMPFILE
    if ((flags & O_TMPFILE) == O_TMPFILE) return va_arg(rest, int);
#endif
    return flags & O_CREAT ? va_arg(rest, int) : 0;
}

int on_open(const char* path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const int mode = mode_in(rest, flags);
    va_end(rest);
    return open_in(AT_FDCWD, path, flags, mode);
}

int on_openat(int folder, const char* path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const int mode = mode_in(rest, flags);
    va_end(rest);
    return open_in(folder, path, flags, mode);
}

int on_creat(const char* path, mode_t mode) {
    return open_in(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

FILE* on_fopen(const char* path, const char* mode) {
    const std::string_view letters(mode, std::strcspn(mode, ","));
    auto has = [&](char letter) { return letters.find(letter) != letters.npos; };
    const int flags = (has('+')       ? O_RDWR
                       : *mode == 'r' ? O_RDONLY
                                      : O_WRONLY) |
                      (*mode == 'w'   ? O_CREAT | O_TRUNC
                       : *mode == 'a' ? O_CREAT | O_APPEND
                                      : 0) |
                      (has('x') ? O_EXCL : 0) | (has('e') ? O_CLOEXEC : 0);
    const std::optional<int> file = ask_to_open(path, flags, 0666);
    return !file ? std::fopen(path, mode) : *file < 0 ? nullptr : fdopen(*file, mode);
}

// The handler's result is a file that stands in for this one.
template <int flags>
int on_stat(const char* path, struct stat* status) {
    const std::optional<int> file = sees_reads ? ask("stat", path) : std::nullopt;
    return !file ? fstatat(AT_FDCWD, path, status, flags) : *file < 0 ? -1 : fstat(*file, status);
}

// Libraries that were built for glibc before 2.33 call these.
template <int flags>
int on_versioned_stat(int, const char* path, struct stat* status) {
    return on_stat<flags>(path, status);
}

int on_mkdir(const char* path, mode_t mode) {
    const std::optional<int> result = ask("mkdir", path, nullptr, 0, mode);
    return result ? *result : mkdirat(AT_FDCWD, path, mode);
}

template <int flags>
int on_unlink(const char* path) {
    const std::optional<int> result = ask(flags ? "rmdir" : "unlink", path);
    return result ? *result : unlinkat(AT_FDCWD, path, flags);
}

int on_remove(const char* path) {
    const int result = on_unlink<0>(path);
    return result && errno == EISDIR ? on_unlink<AT_REMOVEDIR>(path) : result;
}

int on_rename(const char* from, const char* to) {
    const std::optional<int> result = ask("rename", from, to);
    return result ? *result : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int on_link(const char* target, const char* path) {
    const std::optional<int> result = ask("link", path, target);
    return result ? *result : linkat(AT_FDCWD, target, AT_FDCWD, path, 0);
}

int on_symlink(const char* target, const char* path) {
    const std::optional<int> result = ask("symlink", path, target);
    return result ? *result : symlinkat(target, AT_FDCWD, path);
}

std::map<std::string_view, void*> replacements() {
    std::map<std::string_view, void*> all;
    auto add = [&](auto* function, auto... names) {
        ((all[names] = reinterpret_cast<void*>(function)), ...);
    };
    add(on_open, "open", "open64", "__open_2", "__open64_2");
    add(on_openat, "openat", "openat64", "__openat_2", "__openat64_2");
    add(on_creat, "creat", "creat64");
    add(on_fopen, "fopen", "fopen64");
    add(on_stat<0>, "stat", "stat64");
    add(on_stat<AT_SYMLINK_NOFOLLOW>, "lstat", "lstat64");
    add(on_versioned_stat<0>, "__xstat", "__xstat64");
    add(on_versioned_stat<AT_SYMLINK_NOFOLLOW>, "__lxstat", "__lxstat64");
    add(on_mkdir, "mkdir");
    add(on_unlink<0>, "unlink");
    add(on_unlink<AT_REMOVEDIR>, "rmdir");
    add(on_remove, "remove");
    add(on_rename, "rename");
    add(on_link, "link");
    add(on_symlink, "symlink");
    return all;
}

}  // namespace file_calls
}  // namespace

void bind_file_calls(nb::module_& module) {
    using namespace file_calls;
    module.def(
        "watch_new_libraries",
        [](bool watches) {
            if (!imports) imports = new split::Imports(replacements());
            watches ? imports->replace_in_new() : imports->leave_new_alone();
        },
        locked);
    module.def(
        "set_file_handler",
        [](nb::object function, bool with_reads) {
            if (!function.is_none() && function.ptr() != handler)
                handler = function.inc_ref().ptr();
            sees_reads = with_reads, is_on = !function.is_none();
        },
        nb::arg().none(), nb::arg(), locked);
}

}  // namespace starloom::arrays::ranks
