#pragma once

#include <map>

#include "engine/task.hpp"

namespace starloom {

// The bytes of a region that a task should have written and did not, less those since overwritten.
class Damage {
  public:
    Damage(const Layout& layout, Fault fault) : layout_(layout), fault_(std::move(fault)) {}

    const Fault& fault() const { return fault_; }

    // Both take a layout that overlaps the region's. In doubt, bytes stay bad.
    bool touches(const Layout& other) const;
    // Returns whether nothing bad is left.
    bool repair(const Layout& overwritten);

  private:
    static constexpr int64_t kMaxRuns = 1 << 20;

    const Layout& layout_;
    Fault fault_;
    std::map<int64_t, int64_t> runs_;  // end to begin; empty until part of it is repaired
};

}  // namespace starloom
