// Turns a description into the accesses that the engine orders by.
#pragma once

#include "python/calls/job.hpp"

namespace starloom {

// It belongs to the thread that submits, which has the GIL.
class Claims {
  public:
    // Notes in the job which futures it needs. `session` is null for a call that runs inline.
    Claims(Job& job, Session* session);

    void add_after(Future& future);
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
    void add_future(const Node& node);

    Job& job_;
    Session* const session_;
    Accesses accesses_;
    SmallVector<uint64_t, 4> producers_;
};

}  // namespace starloom
