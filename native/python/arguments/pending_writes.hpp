// What unfinished tasks may do to the lists, objects and variables that they write.
//
// A call on such a holder is ordered by what that held last, and opened again when it starts. So if
// a body puts something new into it, the calls that are waiting will touch that unannounced. It is
// then a *stray*, and a later call that reaches it in another way first waits for all of them.
#pragma once

#include <unordered_map>

#include "python/arguments/overlaps.hpp"

namespace starloom {

class PendingWrites {
  public:
    struct Stray {
        nb::object object{};
        bool may_be_written = false;
        uint64_t lent_until = 0;           // tasks before this one may only read it
        uint64_t known_from = 0;           // the first task that was opened with it in place
        std::vector<const void*> holders;  // a call that has all of these is ordered by them
        Directory::Id memory = 0;
    };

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

    // Counts the times that a body has put data into a holder, or returned some that others have.
    uint64_t moves() const { return moves_; }
    void note_move() { ++moves_; }

    bool has_strays() const { return !strays_.empty(); }
    void add_stray(const Node& node, Stray stray);
    bool is_stray(const Node& node, const Description& call);
    std::vector<const void*> holders_of(const Node& node);
    template <class Test>
    void forget_holders(const Node& node, Test&& is_unused) {
        for (Stray* stray : strays_at(node)) std::erase_if(stray->holders, is_unused);
    }
    bool is_lent(const Node& node, uint64_t sequence) const {
        auto stray = strays_.empty() ? strays_.end() : strays_.find(node.object);
        return stray != strays_.end() && sequence < stray->second.lent_until;
    }
    // Once all tasks before this one have finished.
    void forget_strays(uint64_t sequence);

  private:
    struct Holder {
        nb::object parts;
        int writers = 0;
        int users = 0;
    };

    // An array is found by its bytes, since a buffer leads to them by way of no other array.
    std::vector<Stray*> strays_at(const Node& node);
    template <class Test>
    void drop_strays(Test&& test);

    std::unordered_map<const void*, Holder> holders_;
    int variables_ = 0;
    uint64_t moves_ = 0;
    std::unordered_map<PyObject*, Stray> strays_;
    Directory memory_;  // of the strays that are arrays
    std::unordered_map<Directory::Id, Stray*> by_memory_;
    size_t weight_ = 0;  // of the strays that were added since the last sweep
};

}  // namespace starloom
