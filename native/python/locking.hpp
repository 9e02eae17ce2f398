// The state lock: what guards the bindings' own state where CPython has no GIL.
//
// It is one of CPython's critical sections, so it behaves as the GIL does: a thread lets go of it
// whenever it blocks or is `WithoutGil`, and has it again afterwards. So it can't be part of a
// deadlock. The price is that any call into CPython may let another thread in, even one that runs
// no Python, such as getting an attribute or dropping a reference. Taking a reference never does.
//
// In a build with the GIL, all of this compiles to nothing.
#pragma once

#include <nanobind/nanobind.h>

#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX < 0x030E0000
#error "Starloom needs Python 3.14 or later for a free-threaded build"
#endif

namespace starloom {

namespace nb = nanobind;

#ifdef Py_GIL_DISABLED

// One for the process: the extensions call each other for every task.
inline PyMutex* state_lock = nullptr;

// True once an extension that needs the GIL has turned it on.
inline bool holds_gil() { return PyThreadState_GetUnchecked()->holds_gil; }

// Every way in from Python starts with one. They nest.
class Locked {
  public:
    // At shutdown only one thread runs, and a daemon thread may have stopped with the lock.
    Locked() : taken_(!Py_IsFinalizing()) {
        if (taken_) PyCriticalSection_BeginMutex(&section_, state_lock);
    }
    Locked(const Locked&) = delete;
    ~Locked() {
        if (taken_) PyCriticalSection_End(&section_);
    }

  private:
    PyCriticalSection section_;
    const bool taken_;
};

// For the user's code, which runs in parallel. A thread that detaches lets go of all its critical
// sections, and takes back only the innermost, which here is one that nobody else wants.
class Unlocked {
  public:
    Unlocked() {
        PyCriticalSection_BeginMutex(&section_, &own_);
        // With the GIL on, no other thread runs until this one has detached anyway.
        if (!holds_gil()) PyEval_RestoreThread(PyEval_SaveThread());
    }
    Unlocked(const Unlocked&) = delete;
    ~Unlocked() { PyCriticalSection_End(&section_); }

  private:
    PyMutex own_{};
    PyCriticalSection section_;
};

inline nb::object make_state_lock() {
    alignas(64) static PyMutex mutex;
    state_lock = &mutex;
    // A thread that a fork leaves behind may just have been handed it.
    nb::module_::import_("os").attr("register_at_fork")(nb::arg("after_in_child") =
                                                            nb::cpp_function([] {
                                                                nb::gil_scoped_release detached;
                                                                mutex = {};
                                                            }));
    return nb::capsule(state_lock);
}

inline void use_state_lock(nb::handle lock) {
    state_lock = static_cast<PyMutex*>(nb::cast<nb::capsule>(lock).data());
}

#else

constexpr bool holds_gil() { return true; }
struct [[maybe_unused]] Locked {};
struct [[maybe_unused]] Unlocked {};
inline nb::object make_state_lock() { return nb::none(); }
inline void use_state_lock(nb::handle) {}

#endif

// For `module.def`.
constexpr nb::call_guard<Locked> locked;

// An nb::class_ whose methods and properties all take the state lock. Its destructor does not.
template <class T>
class LockedClass {
  public:
    template <class... Arguments>
    explicit LockedClass(Arguments&&... arguments)
        : class_(std::forward<Arguments>(arguments)...) {}

    template <class... Arguments>
    LockedClass& def(Arguments&&... arguments) {
        return class_.def(std::forward<Arguments>(arguments)..., locked), *this;
    }
    template <class Getter>
    LockedClass& def_prop_ro(const char* name, Getter&& getter) {
        return class_.def_prop_ro(name, std::forward<Getter>(getter), locked), *this;
    }
    template <class... Arguments>
    LockedClass& def_prop_rw(Arguments&&... arguments) {
        return class_.def_prop_rw(std::forward<Arguments>(arguments)..., locked), *this;
    }
    // Fields are read by value, since a reference would be followed after the lock is let go.
    template <class Field>
    LockedClass& def_ro(const char* name, Field T::* field) {
        return def_prop_ro(name, [field](T& self) { return self.*field; });
    }
    template <class Field, class... Extra>
    LockedClass& def_rw(const char* name, Field T::* field, const Extra&... extra) {
        return def_prop_rw(
            name, [field](T& self) { return self.*field; },
            [field](T& self, Field value) { self.*field = std::move(value); }, extra...);
    }

  private:
    nb::class_<T> class_;
};

}  // namespace starloom
