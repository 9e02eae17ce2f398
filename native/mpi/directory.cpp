#include "mpi/directory.hpp"

#include <algorithm>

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

Copy* Directory::touch(DataEntry& datum, int rank, uint64_t call) {
    for (CopyList::iterator copy : datum.copies) {
        if (copy->rank != rank) continue;
        CopyList& list = caches_[rank].copies;
        list.splice(list.end(), list, copy);
        copy->last_call = call;
        return &*copy;
    }
    return nullptr;
}

Copy& Directory::admit(DataEntry& datum, int rank, uint64_t call) {
    Cache& cache = caches_[rank];
    const int64_t charge = std::max(datum.bytes, cache.budget / kMostCopiesPerRank + 1);
    while (!cache.copies.empty() && cache.copies.front().last_call != call &&
           cache.used + charge > cache.budget) {
        remove(cache.copies.begin());
    }
    cache.used += charge;
    datum.directory = this;
    datum.copies.push_back(
        cache.copies.insert(cache.copies.end(), {&datum, rank, charge, call, {}}));
    return cache.copies.back();
}

void Directory::invalidate(DataEntry& written, int except_on) {
    written.for_each_overlapping([&](DataEntry& datum) {
        for (size_t i = datum.copies.size(); i-- > 0;) {
            if (&datum != &written || datum.copies[i]->rank != except_on) remove(datum.copies[i]);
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
    for (Cache& cache : caches_) {
        while (!cache.copies.empty()) remove(cache.copies.begin());
    }
}

void Directory::remove(CopyList::iterator copy) {
    if (DataEntry* datum = copy->datum) {
        release(*copy);
        datum->copies.erase(std::find(datum->copies.rbegin(), datum->copies.rend(), copy).base() -
                            1);
    }
    Cache& cache = caches_[copy->rank];
    cache.used -= copy->charge;
    cache.copies.erase(copy);
}

// No reference is dropped here, since that could run Python in the middle of a change.
void Directory::release(Copy& copy) {
    if (!copy.local) return;
    released.push_back(
        {std::move(copy.local), copy.exposed ? DataEntry::kUnnumbered : copy.datum->id});
}

}  // namespace starloom::mpi
