// Turns a description into the accesses that the engine orders by.
#pragma once

#include "python/arguments/overlaps.hpp"
#include "python/calls/job.hpp"

namespace starloom {

// It belongs to the thread that submits, which has the GIL.
class Claims {
  public:
    // Notes in the job which futures it needs. `session` is null for a call that runs inline.
    Claims(Job& job, Session* session) : job_(job), session_(session) {
        const Description& description = job.description;
        for (const Node& node : description.nodes) {
            if (PyArrayObject* array = node.array()) {
                has_resident |= node.kind == Kind::Resident;
                reduces |= node.mode == Mode::Reduce;
                Access& access = accesses_.emplace_back();
                access.layout = layout_of(array);
                access.mode = node.mode;
                access.reduction =
                    node.mode == Mode::Reduce ? node.parameter->reduction.ptr() : nullptr;
                if (access.layout.empty()) accesses_.pop_back();
            } else if (node.kind == Kind::Future) {
                add_future(node);
            } else if (node.kind == Kind::Generator) {
                draws = true;
                add_identity(node.identity(), mode_of_identity(node));
            } else if (node.is_mutable()) {
                changes_holders |= node.is_written();
                // A variable that was copied at the call can't be affected by later tasks.
                if (node.kind != Kind::Variable || node.is_written() || node.has(kLate | kWatched))
                    add_identity(node.identity(), mode_of_identity(node));
            } else if (node.has(kDirect) &&
                       (node.kind == Kind::Handle || node.kind == Kind::Text)) {
                add_identity(node.identity(), mode_of_identity(node));
            }
        }
        // Any object can serve as a token.
        for (const Description::Root& root : description.roots) {
            if (root.node < 0 && root.parameter->declared && root.object != Py_None)
                add_identity(root.object, root.parameter->mode);
        }
    }

    void add_after(Future& future) {
        if (future.session != session_) future.wait();
        if (session_ && future.session == session_) producers_.push_back(future.sequence);
        job_.needs.push_back(&future);
    }

    void add_identity(const void* identity, Mode mode, const void* reduction = nullptr) {
        accesses_.push_back({Layout::identity(identity), mode, reduction});
    }

    std::span<const Access> accesses() const { return {accesses_.begin(), accesses_.size()}; }
    // The sequence numbers of the session's tasks whose futures it takes.
    std::span<const uint64_t> producers() const { return {producers_.begin(), producers_.size()}; }

    bool has_resident = false;
    bool reduces = false;
    bool changes_holders = false;
    bool draws = false;

  private:
    // A write that nobody declared, such as to a log or a generator, is not stopped by the failure
    // of an earlier one. To the engine that is an Out.
    static Mode mode_of_identity(const Node& node) {
        if (!node.is_written()) return Mode::In;
        if (!node.has(kDeclared)) return Mode::Out;
        return node.mode == Mode::Reduce ? Mode::InOut : node.mode;
    }

    void add_future(const Node& node) {
        if (!node.has(kOpened)) return;
        Future& future = *as_future(node.object);
        if (session_ && future.session == session_ && job_.body) {
            producers_.push_back(future.sequence);
            future.given_for_writing |= writes(node.mode);
            if (node.has(kPending) && !(future.done() && future.cause)) {
                future.used_by_identity = true;
                const bool is_reduced = node.mode == Mode::Reduce;
                reduces |= is_reduced;
                add_identity(node.object, node.mode,
                             is_reduced ? node.parameter->reduction.ptr() : nullptr);
            }
        }
        if (node.has(kPending)) job_.needs.push_back(&future);
    }

    Job& job_;
    Session* const session_;
    Accesses accesses_;
    SmallVector<uint64_t, 4> producers_;
};

}  // namespace starloom
