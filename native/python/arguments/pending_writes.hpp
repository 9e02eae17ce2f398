// What unfinished tasks may do to the lists, objects and variables that they write.
//
// A call on such a holder is ordered by what that held last, and opened again when it starts. See
// moved_data.hpp for what happens if it holds something new by then.
#pragma once

#include <unordered_map>

#include "python/arguments/description.hpp"

namespace starloom {

class PendingWrites {
  public:
    // Null unless an unfinished task writes it.
    nb::object last_parts(const void* key) const {
        auto entry = holders_.empty() ? holders_.end() : holders_.find(key);
        return entry != holders_.end() && entry->second.writers ? entry->second.parts
                                                                : nb::object();
    }
    bool has_variables() const { return variables_; }

    // Counts the holders that a task writes or will read late, except those of `counted`.
    void add(Description& description, const Description* counted = nullptr);
    void remove(Description& description);
    void update(const Node& holder, nb::object parts);
    // For a holder of a running task: whether other unfinished tasks use it, and write it.
    std::pair<bool, bool> other_users(const Node& holder) const;

  private:
    struct Holder {
        nb::object parts;
        int writers = 0;
        int users = 0;
    };

    // Guarded by the GIL.
    std::unordered_map<const void*, Holder> holders_;
    int variables_ = 0;
};

}  // namespace starloom
