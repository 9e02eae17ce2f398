#include "mpi/directory.hpp"

#include <algorithm>
#include <cmath>

namespace starloom::mpi {
namespace {

// Bounds the directory itself when copies are tiny.
constexpr int64_t kMostCopiesPerRank = 16384;

}  // namespace

DataEntry::~DataEntry() {
    Locked lock;
    if (!copies.empty()) directory->forget_dead(*this);
}

Directory::Directory(const std::vector<int64_t>& budgets) {
    for (int64_t budget : budgets) caches_.push_back({{}, budget});
}

void Directory::set_by_pairs(bool is_by_pairs) {
    if (std::exchange(is_by_pairs_, is_by_pairs) != is_by_pairs) clear();
}

// On a grid of ranks, each reads from about a row and a column of others.
int64_t Directory::pair_shares() const {
    return std::clamp<int64_t>(caches_.size() - 1, 1, 3 * std::sqrt(caches_.size()));
}

Cache& Directory::cache_for(int owner, int reader) {
    if (!is_by_pairs_) return caches_[reader];
    return pairs_.try_emplace({owner, reader}, Cache{{}, caches_[reader].budget / pair_shares()})
        .first->second;
}

bool Directory::has_current(const DataEntry& datum, int rank) const {
    return std::ranges::any_of(datum.copies, [&](CopyList::iterator copy) {
        return copy->rank == rank && !copy->is_outdated;
    });
}

Copy* Directory::touch(DataEntry& datum, int rank, uint64_t call) {
    for (CopyList::iterator copy : datum.copies) {
        if (copy->rank != rank) continue;
        CopyList& list = copy->cache->copies;
        list.splice(list.end(), list, copy);
        copy->last_call = call;
        return &*copy;
    }
    return nullptr;
}

Copy& Directory::admit(DataEntry& datum, int rank, uint64_t call) {
    Cache& cache = cache_for(datum.owner, rank);
    const int64_t charge = std::max(datum.bytes, cache.budget / kMostCopiesPerRank + 1);
    while (!cache.copies.empty() && cache.copies.front().last_call != call &&
           cache.used + charge > cache.budget) {
        remove(cache.copies.begin());
    }
    cache.used += charge;
    datum.directory = this;
    datum.copies.push_back(
        cache.copies.insert(cache.copies.end(), {&datum, &cache, rank, charge, call, {}}));
    return cache.copies.back();
}

void Directory::invalidate(DataEntry& written, int except_on) {
    written.for_each_overlapping([&](DataEntry& datum) {
        for (size_t i = datum.copies.size(); i-- > 0;) {
            const CopyList::iterator copy = datum.copies[i];
            if (&datum == &written && copy->rank == except_on) continue;
            if (is_by_pairs_) {
                release(*copy);
                copy->is_outdated = true;
            } else {
                remove(copy);
            }
        }
    });
}

void Directory::forget_dead(DataEntry& datum) {
    for (CopyList::iterator copy : datum.copies) {
        release(*copy);
        copy->datum = nullptr;
    }
}

void Directory::clear() {
    auto empty = [&](Cache& cache) {
        while (!cache.copies.empty()) remove(cache.copies.begin());
    };
    for (Cache& cache : caches_) empty(cache);
    for (auto& [ranks, cache] : pairs_) empty(cache);
    pairs_.clear();
}

void Directory::remove(CopyList::iterator copy) {
    if (DataEntry* datum = copy->datum) {
        release(*copy);
        datum->copies.erase(std::find(datum->copies.rbegin(), datum->copies.rend(), copy).base() -
                            1);
    }
    Cache& cache = *copy->cache;
    cache.used -= copy->charge;
    cache.copies.erase(copy);
}

// No reference is dropped here, since that could run Python in the middle of a change.
void Directory::release(Copy& copy) {
    if (!copy.local) return;
    released.push_back({std::move(copy.local),
                        copy.exposed ? DataEntry::kUnnumbered : copy.datum->id, copy.is_spent});
}

}  // namespace starloom::mpi
