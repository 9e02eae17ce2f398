// The calls that a rank's program has made, in a form that ranks can compare: an entry for each
// call, and then one for each piece of plain data that it uses.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "mpi/digest.hpp"

namespace starloom::mpi {

// The hash of one argument or variable.
struct ValueHash {
    uint64_t hash;
    uint32_t site;
    bool has_contents;        // such as an array's, so that some ranks may know it only later
    bool is_unknown = false;  // a failed task was to write it
};

// One sequence of calls.
class Chain {
  public:
    // Gives the hashes of a call, or false if some are not known yet.
    using Finish = std::function<bool(std::vector<ValueHash>&)>;

    explicit Chain(uint64_t stamp = 0) : stamp_(stamp) {}

    uint64_t count() const { return count_; }
    // A hash of every call so far, with all the hashes that have no contents.
    uint64_t stamp() const { return stamp_; }
    uint64_t last_with_hashes = 0, last_with_contents = 0;  // numbers of calls

    // It runs no Python, so the progress thread never sees half a call.
    void add(uint64_t fingerprint, uint32_t site, std::span<const ValueHash> hashes = {},
             Finish finish = {}) {
        ++count_;
        stamp_ = mix(stamp_, fingerprint);
        if (finish) unfinished_.push_back({taken_ + entries_.size(), std::move(finish)});
        entries_.push_back({static_cast<uint32_t>(stamp_) | 1, site});
        for (const ValueHash& value : hashes) {
            entries_.push_back(entry_of(value));
            last_with_hashes = count_;
            if (value.has_contents) {
                last_with_contents = count_;
            } else {
                stamp_ = mix(stamp_, value.hash);
            }
        }
    }

    // Fills in the hashes that tasks have found since.
    void catch_up() {
        if (unfinished_.empty() || is_catching_up_) return;
        struct Leave {
            bool& flag;
            ~Leave() { flag = false; }
        } leave{is_catching_up_ = true};
        std::vector<ValueHash> hashes;
        while (!unfinished_.empty() && unfinished_.front().finish(hashes)) {
            const Unfinished call = std::move(unfinished_.front());
            for (size_t i = 0; i < hashes.size(); ++i)
                entries_[call.position - taken_ + 1 + i] = entry_of(hashes[i]);
            unfinished_.pop_front();
        }
    }

    // The entries that have been finished since the last time.
    nb::bytes take_entries() {
        catch_up();
        const size_t count =
            unfinished_.empty() ? entries_.size() : unfinished_.front().position - taken_;
        const std::vector<Entry> entries(entries_.begin(), entries_.begin() + count);
        entries_.erase(entries_.begin(), entries_.begin() + count);
        taken_ += count;
        return nb::bytes(entries.data(), entries.size() * sizeof(Entry));
    }
    bool is_empty() const { return entries_.empty(); }

    void drop_unfinished() { std::ignore = std::exchange(unfinished_, {}); }

  private:
    // As starloom.mpi.divergence reads it.
    struct Entry {
        uint32_t hash;  // zero matches any other
        uint32_t site;  // with the top bit for an argument's hash
    };
    struct Unfinished {
        uint64_t position;
        Finish finish;
    };

    static Entry entry_of(const ValueHash& value) {
        return {value.is_unknown ? 0 : static_cast<uint32_t>(value.hash) | 1,
                value.site | 1u << 31};
    }

    uint64_t count_ = 0;
    uint64_t stamp_;
    uint64_t taken_ = 0;
    std::vector<Entry> entries_;
    std::deque<Unfinished> unfinished_;
    bool is_catching_up_ = false;
};

// The calls that all ranks make are its own chain. Those that may be pruned go into one chain for
// each rank that they join this one with. Such chains last for a *stretch*, which ends when all
// ranks meet.
class Journal : public Chain {
  public:
    // The number of a text that entries refer to.
    template <class Describe>
    uint32_t site(uint64_t key, Describe&& describe) {
        auto& recent = recent_sites_[key % recent_sites_.size()];
        if (recent && recent->first == key) return recent->second;
        auto known = sites_.find(key);
        if (known == sites_.end()) {
            nb::object description = describe();
            new_sites_.push_back(std::move(description));
            known = sites_.emplace(key, sites_.size()).first;
        }
        return (recent = &*known)->second;
    }

    // For a call to a task, from the running line of Python.
    uint32_t site_of_call(nb::handle name, uint64_t name_hash) {
        PyFrameObject* frame = PyEval_GetFrame();
        nb::object code =
            frame ? nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))) : nb::none();
        const int instruction = frame ? PyFrame_GetLasti(frame) : 0;
        return site(mix(name_hash + instruction, reinterpret_cast<uintptr_t>(code.ptr())), [&] {
            codes_.push_back(code);
            return hook("describe_site")(name, code, instruction);
        });
    }

    // The finished entries and the sites that are new since the last time.
    nb::tuple take() {
        nb::bytes entries = take_entries();
        const std::vector<nb::object> sites = std::exchange(new_sites_, {});
        nb::list described;
        for (const nb::object& site : sites) described.append(site);
        return nb::make_tuple(entries, described);
    }

    Chain& pair(int rank, int peer) {
        const uint64_t first = mix(mix(stamp(), std::min(rank, peer)), std::max(rank, peer));
        return pairs_.try_emplace({stretch, peer}, first).first->second;
    }

    // A stretch, a peer and new entries for each pair. Only the progress thread calls it.
    nb::list take_pairs() {
        nb::list taken;
        for (auto at = pairs_.begin(); at != pairs_.end();) {
            auto& [key, chain] = *at;
            if (!chain.is_empty())
                taken.append(nb::make_tuple(key.first, key.second, chain.take_entries()));
            at = key.first < stretch && chain.is_empty() ? pairs_.erase(at) : std::next(at);
        }
        return taken;
    }

    void close() {
        drop_unfinished();
        for (auto& [key, chain] : pairs_) chain.drop_unfinished();
    }

    uint64_t stretch = 0;

  private:
    std::map<std::pair<uint64_t, int>, Chain> pairs_;
    std::unordered_map<uint64_t, uint32_t> sites_;
    std::array<const std::pair<const uint64_t, uint32_t>*, 256> recent_sites_{};
    std::vector<nb::object> new_sites_;
    std::vector<nb::object> codes_;  // kept alive, since their addresses are in the keys
};

}  // namespace starloom::mpi
