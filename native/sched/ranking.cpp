#include "sched/ranking.hpp"

namespace starloom {
namespace {

// A sweep takes up to this long for each task, as it misses the cache and holds up every plan. It
// may use one part in fifty of the time.
constexpr double kSweepSPerTask = 400e-9;
constexpr double kSweepPatience = 50;
constexpr double kLeastPatienceOfCrowd = 10;  // however much has changed
constexpr int64_t kSlice = 64;            // tasks; a worker that finishes one waits for them all
constexpr double kOutputsThatMove = 0.5;  // the share that is taken to cross a link on the way

}  // namespace

Ranking::Ranking(const Platform& platform)
    : platform_(platform),
      sweep_(platform, 1u << 31),  // a RankSweep may have come before
      kinds_(1),
      prices_(Prices::initial(platform)) {}

bool Ranking::is_stale(bool is_hurried) const {
    const uint64_t submitted = platform_.submissions - submissions_;
    const bool has_changed = submitted || platform_.cost_jumps != cost_jumps_;
    const bool is_minor = submitted + starts_since_ < size_ / 4 + 16;
    if ((is_minor && !has_changed) || (is_hurried && submitted + starts_since_ < size_))
        return false;
    const double patience =
        is_minor ? kSweepPatience : platform_.is_crowded() * kLeastPatienceOfCrowd;
    return platform_.now() - time_ >= patience * kSweepSPerTask * (size_ + submitted + 32);
}

void Ranking::refresh(uint64_t newest, bool is_hurried, Unlocker& unlocked) {
    if (!is_stale(is_hurried)) {
        if (newest <= ranked_until_) return;
        sweep(ranked_until_ + 1, unlocked);
        return unlocked([&] { count_work(); });
    }
    ++epoch_;
    submissions_ = platform_.submissions;
    cost_jumps_ = platform_.cost_jumps;
    starts_since_ = 0;
    kinds_.resize(1);
    sweep(0, unlocked);
    size_ = visits_.size();
    unlocked([&] { update_prices(), count_work(); });
    time_ = platform_.now();
}

void Ranking::sweep(uint64_t first, Unlocker& unlocked) {
    ranked_until_ = platform_.submissions;
    first_kind_ = kinds_.size();
    calls_.clear();
    visits_.clear();
    swept_s_ = highest_ = 0;
    for (sweep_.begin(first); sweep_.is_under_way();) {
        size_t kind = kinds_.size();
        if (sweep_.begin_slice(kSlice)) {
            unlocked([&] { sweep_.visit_slice([&](Task& task) { visit(task); }); });
            sweep_.end_slice();
        } else {
            sweep_.advance(kSlice, [&](Task& task) { return visit(task), 1; });
        }
        for (; kind < kinds_.size(); ++kind) platform_.publish(*kinds_[kind].profile);
    }
}

void Ranking::visit(Task& task) {
    if (task.state() == Task::State::InFlight) return;
    const uint32_t kind = kind_of(task);
    double seconds = kinds_[kind].path_s;
    for (const Group* group : task.groups) {
        if (kind && writes(group->mode))
            seconds +=
                kOutputsThatMove * group->region->bytes / platform_.places[1].upload.bytes_per_s;
    }
    task.rank = sweep_.after(task).rank + static_cast<float>(seconds);
    task.ranked_as = task.has_started() ? 0 : kind;
    visits_.push_back({task.rank, task.ranked_as});
    swept_s_ += seconds;
    highest_ = std::max(highest_, task.rank);
}

uint32_t Ranking::kind_of(const Task& task) {
    if (!task.profile) return 0;
    Profile& profile = task.profile->resolved();
    uint32_t& kind = profile.tally;
    if (kind < first_kind_ || kind >= kinds_.size() || kinds_[kind].profile != &profile ||
        calls_[kind - first_kind_].places != task.places) {
        kind = kinds_.size();
        const std::vector<double> by_place(platform_.places.size());
        PendingCalls& calls = calls_.emplace_back(PendingCalls{task.places, 0, by_place, by_place});
        platform_.for_each_quote(task, [&](int place, const Quote& quote) {
            calls.seconds[place] = quote.seconds + 1e-12;
            calls.joules[place] = quote.joules;
        });
        kinds_.push_back({&profile, calls.seconds[calls.fastest_place(prices_.time_watts)]});
    }
    calls_[kind - first_kind_].count += 1.0 / platform_.nodes;
    return kind;
}

void Ranking::update_prices() {
    prices_.update(platform_, calls_, highest_ / std::max(swept_s_, 1e-12));
    bins_per_s_ = kBins / std::max(highest_, 1e-10f);
    work_by_rank_ = {};
    summed_from_ = kBins;
    work_s_ = 0;
    pending_ = 0;
}

void Ranking::count_work() {
    for (size_t i = 0; i < calls_.size(); ++i) {
        const PendingCalls& calls = calls_[i];
        const int cheapest = calls.best_place(
            [&](int place) { return calls.cost(place, price(place), prices_.time_watts); });
        kinds_[first_kind_ + i].work_s =
            price(cheapest) * calls.seconds[cheapest] / platform_.nodes;
    }
    for (const auto [rank, kind] : visits_) add_work(rank, kind, 1);
}

int Ranking::bin_of(float rank) const {
    return static_cast<int>(std::clamp(rank * bins_per_s_, 0.0f, kBins - 1.0f));
}

void Ranking::add_work(float rank, uint32_t kind, int tasks) {
    if (!kind) return;
    const int bin = bin_of(rank);
    work_by_rank_[bin] += tasks * kinds_[kind].work_s;
    work_s_ += tasks * kinds_[kind].work_s;
    pending_ += tasks;
    summed_from_ = std::max(summed_from_, bin + 1);
}

void Ranking::note_start(Task& task) {
    ++starts_since_;
    add_work(task.rank, std::exchange(task.ranked_as, 0), -1);
}

double Ranking::work_above(float rank) {
    const int bin = bin_of(rank);
    for (; summed_from_ > bin + 1; --summed_from_) {
        work_from_bin_[summed_from_ - 1] =
            work_from_bin_[summed_from_] + work_by_rank_[summed_from_ - 1];
    }
    const double above_within = std::clamp(bin + 1 - rank * bins_per_s_, 0.0f, 1.0f);
    return work_from_bin_[bin + 1] + above_within * work_by_rank_[bin];
}

}  // namespace starloom
