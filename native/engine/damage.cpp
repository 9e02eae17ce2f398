#include "engine/damage.hpp"

#include "engine/difference.hpp"

namespace starloom {

void Damage::mark(const Layout& layout, const Fault& fault) {
    if (layout.kind == Layout::Kind::Exact && !marks_.contains(layout)) displace(layout);
    at(layout).origin = std::make_shared<Origin>(Origin{layout, fault});
}

// Nearly every mark that this visits is removed, so the cost of the search is amortised.
void Damage::displace(const Layout& layout) {
    std::vector<std::pair<Mark*, std::vector<Layout>>> cut;
    size_t in_part = 0;
    const bool crowded = index_.any_overlap(layout, [&](Mark& older) {
        std::vector<Layout> rest;
        const bool known = subtract(*older.layout, layout, kStepsForMark, rest);
        const bool covered = known && rest.empty();
        if (known) cut.emplace_back(&older, std::move(rest));
        return !covered && ++in_part > kMostCutByMark;
    });
    for (const auto& [older, rest] : cut)
        if (rest.empty() || !crowded) replace(*older, rest);
}

void Damage::repair(const Layout& overwritten) {
    if (overwritten.kind == Layout::Kind::Identity) return void(marks_.erase(overwritten));
    std::vector<Mark*> touched;
    index_.find_overlaps(overwritten, touched);
    for (Mark* mark : touched) {
        std::vector<Layout> rest;
        if (mark->origin->layout == overwritten ||
            (overwritten.kind == Layout::Kind::Exact &&
             subtract(*mark->layout, overwritten, kStepsForRepair, rest))) {
            replace(*mark, rest);
        }
    }
}

void Damage::clear() {
    index_ = {};
    if (!empty()) marks_ = decltype(marks_)();  // or every later call would clear all its buckets
}

Fault Damage::find(const Layout& layout) const {
    if (auto same = marks_.find(layout); same != marks_.end()) return same->second.origin->fault;
    Fault fault;
    if (layout.kind == Layout::Kind::Identity) return fault;
    index_.any_overlap(layout, [&](Mark& mark) { return fault = mark.origin->fault, true; });
    return fault;
}

Damage::Mark& Damage::at(const Layout& layout) {
    auto [entry, is_new] = marks_.try_emplace(layout);
    Mark& mark = entry->second;
    mark.layout = &entry->first;
    if (is_new && layout.kind != Layout::Kind::Identity) index_.insert(mark);
    return mark;
}

void Damage::replace(Mark& mark, const std::vector<Layout>& pieces) {
    const std::shared_ptr<const Origin> origin = std::move(mark.origin);
    index_.erase(mark);
    marks_.erase(Layout(*mark.layout));
    for (Layout piece : pieces) {
        piece.kind =
            origin->layout.kind;  // gaps that count as bad must not replace bytes that are bad
        if (Mark& added = at(piece); !added.origin) added.origin = origin;
    }
}

}  // namespace starloom
