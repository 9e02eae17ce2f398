#include "engine/damage.hpp"

#include <algorithm>

namespace starloom {
namespace {

using Runs = std::map<int64_t, int64_t>;

void subtract(Runs& runs, int64_t begin, int64_t end) {
    auto run = runs.upper_bound(begin);
    while (run != runs.end() && run->second < end) {
        if (run->second < begin) runs.emplace_hint(run, begin, run->second);
        if (run->first > end) {
            run->second = end;
            return;
        }
        run = runs.erase(run);
    }
}

}  // namespace

bool Damage::touches(const Layout& other) const {
    if (runs_.empty() || other.run_count() > kMaxRuns) return true;
    return other.any_run([&](int64_t begin, int64_t end) {
        auto run = runs_.upper_bound(begin);
        return run != runs_.end() && run->second < end;
    });
}

bool Damage::repair(const Layout& overwritten) {
    if (overwritten == layout_) return true;
    if (overwritten.kind != Layout::Kind::Exact) return false;
    if (overwritten.axis_count == 0 && overwritten.start <= layout_.start &&
        overwritten.end() >= layout_.end()) {
        return true;
    }
    if (std::max(layout_.run_count(), overwritten.run_count()) > kMaxRuns) return false;
    if (runs_.empty()) {
        layout_.any_run([&](int64_t begin, int64_t end) {
            subtract(runs_, begin, end);  // runs may overlap each other
            runs_.emplace(end, begin);
            return false;
        });
    }
    return overwritten.any_run([&](int64_t begin, int64_t end) {
        subtract(runs_, begin, end);
        return runs_.empty();
    });
}

}  // namespace starloom
