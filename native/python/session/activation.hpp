// Which session a thread's calls go to.
#pragma once

#include "python/session/core.hpp"

namespace starloom {

class Session;

// The rule for one session. Threads are of three sorts: the one that opened it, the runtime's own
// (workers and the collector), and all others, which use it only if it is shared.
class Activation {
  public:
    Activation(Session& session, const Core& core) : session_(session), core_(core) {}

    // `object` is the session's Python object, which stays alive until `close` returns that
    // reference.
    void open(nb::handle object, bool shared);
    nb::object close();
    // The Dask scheduler keeps an idle, unshared session between its graphs. While suspended it is
    // active in no thread, and afterwards in the thread that resumed it.
    void set_suspended(bool suspended);
    // Each of the runtime's threads calls this as it starts; the collector, with kNoWorker.
    void adopt_this_thread(int worker);

    // Makes the calling thread count as that worker for as long as this lives.
    class AsWorker {
      public:
        AsWorker(Activation& activation, int worker) { activation.adopt_this_thread(worker); }
        ~AsWorker() { owner_ = nullptr, worker_ = kNoWorker; }
    };

    nb::handle object() const { return object_; }
    bool opened_by_this_thread() const {
        return opener_ == std::this_thread::get_id() && !core_.inherited();
    }
    // Whether this is one of its own threads, or one that a body of its tasks started.
    bool runs_this_thread() const { return owner_ == this || starter_of_this_thread() == this; }

    // Where this thread's calls go; null if they run inline.
    static Session* active();
    // Sends this thread's calls to that session, whatever is open, until it is called with null.
    // They can't be cancelled, since the tiles of array kernels may follow them.
    static void visit(Session* session) { visited_ = session; }
    static bool is_visiting() { return visited_; }
    static bool on_runtime_thread() { return owner_; }
    // The session and number of the worker that this thread is, or None.
    static nb::object running_worker();
    // The open session in one of whose bodies this thread was started, or null. Python marks each
    // new thread with what `mark_for_new_thread` returns in its parent: a session, or None.
    static const Activation* starter_of_this_thread();
    static nb::object mark_for_new_thread();
    // For each new thread that has no mark.
    static void note_bystander(int native_id);

  private:
    // They belong to each thread.
    static inline thread_local const Activation* owner_ = nullptr;
    static inline thread_local Session* visited_ = nullptr;
    static inline thread_local int worker_ = kNoWorker;

    // Constant once it is open.
    Session& session_;  // only handed out, never used
    const Core& core_;
    nb::handle object_;
    bool shared_ = false;

    std::thread::id opener_;  // guarded by the GIL
};

}  // namespace starloom
