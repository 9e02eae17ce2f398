#pragma once

#include <unordered_map>
#include <vector>

#include "engine/layout_index.hpp"
#include "engine/task.hpp"

namespace starloom {

// The bytes and objects that tasks should have written and did not, less those since overwritten.
//
// Marks are kept apart from regions, which can therefore be retired as in a healthy run. A new mark
// takes its bytes from older ones, so windows that slide, grow or shrink leave no heap of marks for
// each repair to go through.
class Damage {
  public:
    bool empty() const { return marks_.empty(); }
    size_t size() const { return marks_.size(); }

    void mark(const Layout& layout, const Fault& fault);
    // Where the difference is too hard to work out, bytes stay bad.
    void repair(const Layout& overwritten);
    void clear();
    // Why some of these bytes are bad, or null.
    Fault find(const Layout& layout) const;

  private:
    struct Origin {
        Layout layout;  // as it was marked
        Fault fault;
    };
    struct Mark {
        const Layout* layout;  // what is left of its origin's, or a piece of that
        std::shared_ptr<const Origin> origin;
    };

    // Marks may overlap, so a new one leaves older ones whole where cutting them would be costly:
    // a row across many columns, or strides that have little in common.
    static constexpr size_t kMostCutByMark = 8;
    static constexpr int64_t kStepsForMark = 64;
    static constexpr int64_t kStepsForRepair = 1 << 22;

    void displace(const Layout& layout);
    Mark& at(const Layout& layout);
    void replace(Mark& mark, const std::vector<Layout>& pieces);

    std::unordered_map<Layout, Mark, LayoutHash> marks_;
    LayoutIndex<Mark> index_;  // those on memory
};

}  // namespace starloom
