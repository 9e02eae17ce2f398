#pragma once

#include <forward_list>
#include <optional>

#include "engine/layout_index.hpp"
#include "python/arguments/description.hpp"

namespace starloom {

// Finds which of some numbered layouts overlap another, without comparing it to each.
// It belongs to the thread that makes it.
class Overlaps {
  public:
    void add(const Layout& layout, int number) {
        if (layout.empty()) return;
        if (few_.size() < kFew) return few_.push_back({layout, number});
        index_.insert(many_.emplace_front(Entry{layout, number}));
    }

    // Calls `test(number)` for each until that returns true, and returns whether it did.
    template <class Test>
    bool any(const Layout& layout, Test&& test) const {
        for (const Entry& entry : few_) {
            if (overlap(*entry.layout, layout) && test(entry.number)) return true;
        }
        auto visit = [&](const Entry& entry) { return test(entry.number); };
        return !layout.empty() && index_.any_overlap(layout, visit);
    }

  private:
    static constexpr uint32_t kFew = 8;
    struct Entry {
        std::optional<Layout> layout;  // always set; the index dereferences it
        int number;
    };

    SmallVector<Entry, kFew> few_;
    std::forward_list<Entry> many_;
    LayoutIndex<Entry> index_;  // of `many_`
};

// What tasks on the node are ordered by.
inline Layout claimed_by(const Node& node) {
    return node.array() ? layout_of(node.array()) : Layout::identity(node.identity());
}

// Calls `visit(chosen, other)` for each chosen array and each other one that overlaps it, until
// that returns true.
template <class Choose, class Visit>
void for_each_overlap(const Description& description, Choose&& choose, Visit&& visit) {
    if (description.size() < 2) return;
    Overlaps chosen;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        if (node.array() && choose(node)) chosen.add(layout_of(node.array()), i);
    }
    for (int i = 0; i < description.size(); ++i) {
        PyArrayObject* array = description.nodes[i].array();
        if (array && chosen.any(layout_of(array), [&](int j) { return j != i && visit(j, i); }))
            return;
    }
}

}  // namespace starloom
