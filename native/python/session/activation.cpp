#include "python/session/activation.hpp"

#include "python/session/session.hpp"

namespace starloom {
namespace {

// Both are guarded by the GIL. The oldest session comes first.
std::vector<Activation*>& open_sessions = *new std::vector<Activation*>;
bool has_marked_threads = false;

}  // namespace

void Activation::open(nb::handle object, bool shared) {
    object_ = object.inc_ref();
    opener_ = std::this_thread::get_id();
    shared_ = shared;
    open_sessions.push_back(this);
}

nb::object Activation::close() {
    std::erase(open_sessions, this);
    return nb::steal(object_);
}

void Activation::set_suspended(bool suspended) {
    opener_ = suspended ? std::thread::id() : std::this_thread::get_id();
}

void Activation::adopt_this_thread(int worker) {
    owner_ = this;
    worker_ = worker;
}

Session* Activation::active() {
    if (in_task()) return nullptr;
    if (visited_) return visited_;
    const Activation* shared = nullptr;
    bool ambiguous = false;
    for (size_t i = open_sessions.size(); i-- > 0;) {
        const Activation* open = open_sessions[i];
        if (open->opened_by_this_thread()) return &open->session_;
        if (!open->shared_) continue;
        if (!shared) shared = open;
        ambiguous |= shared->opener_ != open->opener_ && !open->core_.inherited();
    }
    if (owner_) return owner_->core_.closed() ? nullptr : &owner_->session_;
    if (ambiguous) raise(hook("ambiguous_runtime")());
    return shared ? &shared->session_ : nullptr;
}

nb::object Activation::running_worker() {
    if (worker_ == kNoWorker) return nb::none();
    return nb::make_tuple(owner_->object_, worker_);
}

const Activation* Activation::starter_of_this_thread() {
    thread_local PyObject* mark = nullptr;  // the thread's own object keeps it alive
    if (!has_marked_threads || owner_) return nullptr;
    if (!mark) mark = hook("mark_of_this_thread")().ptr();
    if (mark == Py_None) return nullptr;
    const Activation& starter = nb::inst_ptr<Session>(mark)->activation();
    return starter.core_.is_usable() ? &starter : nullptr;
}

nb::object Activation::mark_for_new_thread() {
    const Activation* starter = owner_ ? owner_ : starter_of_this_thread();
    if (!starter || !in_task()) return nb::none();
    has_marked_threads = true;
    return nb::borrow(starter->object_);
}

void Activation::note_bystander(int native_id) {
    for (const Activation* open : open_sessions) {
        if (open->core_.is_usable()) open->core_.executor().bystanders().add(native_id);
    }
}

}  // namespace starloom
