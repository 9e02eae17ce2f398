// Keeps the order when a body hands on data that waiting tasks were not ordered by; see
// pending_writes.hpp.
#include <unordered_set>

#include "bind/opener.hpp"
#include "bind/overlaps.hpp"
#include "bind/session.hpp"

namespace starloom {
namespace {

bool is_data(const Node& node) {
    return node.array() || node.is_mutable() || node.kind == Kind::Generator;
}

// Whether a waiting task has one of the holders, but not all of the regions that they now lead to.
bool has_blind_task(Engine& engine, const std::unordered_set<const Region*>& holders,
                    const std::unordered_set<const Region*>& aliased) {
    bool found = false;
    engine.unfinished().for_each([&](const Task& task) {
        if (found || task.state != Task::State::Waiting) return;
        bool holds = false, changes = false;
        for (const Group* group : task.groups) {
            if (holders.contains(group->region)) holds = true, changes |= writes(group->mode);
        }
        if (!holds) return;
        std::unordered_set<const Region*> covered;
        for (const Group* group : task.groups) {
            if (aliased.contains(group->region) && (writes(group->mode) || !changes))
                covered.insert(group->region);
        }
        found = covered.size() < aliased.size();
    });
    return found;
}

}  // namespace

// `holders` are the identities through which tasks will find `values`, and the flag says whether
// any of those tasks writes.
bool Session::note_strays(const Job& job, nb::handle values, std::span<const void* const> holders,
                          bool may_be_written) {
    Description found;
    Opener(found, nullptr, Opener::Purpose::Result).add_argument(values, plain_parameter());
    std::vector<uint64_t> lent_until(found.size());
    bool is_reordered = false;

    const uint64_t next = executor_->with_engine([&](Engine& engine) {
        Overlaps memory;
        std::unordered_map<int64_t, int> identities;
        for (uint32_t i = 0; i < job.groups.size(); ++i) {
            const Layout& layout = *job.groups[i]->region->layout;
            if (layout.kind == Layout::Kind::Identity) {
                identities.emplace(layout.start, i);
            } else {
                memory.add(layout, i);
            }
        }
        std::unordered_set<const Region*> aliased, holding;
        for (int i = 0; i < found.size(); ++i) {
            if (!is_data(found.nodes[i])) continue;
            auto note = [&](int number) {
                const Group& group = *job.groups[number];
                if (!group.waiting.empty()) aliased.insert(group.region);
                if (may_be_written && !writes(group.mode) && group.region->last_task > job.sequence)
                    lent_until[i] = group.region->last_task;
                return false;
            };
            const Layout layout = claimed_by(found.nodes[i]);
            if (found.nodes[i].array()) {
                memory.any(layout, note);
            } else if (auto known = identities.find(layout.start); known != identities.end()) {
                note(known->second);
            }
        }
        if (aliased.empty()) return engine.next_sequence();
        bool is_unknown = false;
        for (const void* holder : holders) {
            const Region* region = engine.find(Layout::identity(holder));
            is_unknown |= !region || !region->users;
            holding.insert(region);
        }
        is_reordered = is_unknown || has_blind_task(engine, holding, aliased);
        if (is_reordered) engine.keep_program_order();
        return engine.next_sequence();
    });

    for (int i = 0; i < found.size(); ++i) {
        const Node& node = found.nodes[i];
        if (is_data(node) && node.object != values.ptr())
            pending_writes_.add_stray(node, {{}, may_be_written, lent_until[i], next});
    }
    return is_reordered;
}

bool Session::wait_for_holders(const Description& description, bool with_arrays) {
    if (description.edges.empty() && !description.binds_late) return false;
    std::vector<Access> accesses;
    for (const Node& node : description.nodes) {
        if (node.has(kLate) && node.is_mutable())
            accesses.push_back({claimed_by(node), Mode::In, nullptr});
        if (with_arrays && node.kind == Kind::Array && PyArray_SIZE(node.array()) &&
            PyDataType_REFCHK(PyArray_DESCR(node.array())))
            accesses.push_back({claimed_by(node), Mode::In, nullptr});
    }
    if (accesses.empty()) return false;
    struct Release {
        Executor& executor;
        Hold& hold;
        ~Release() { executor.release(hold, false); }
    } held{usable_executor(), executor_->request(accesses)};
    Wait grant(*executor_, Wait::For::Grant, &held.hold);
    block(grant);
    return true;
}

void Session::wait_for_strays() {
    const uint64_t next =
        executor_->with_engine([](Engine& engine) { return engine.next_sequence(); });
    Wait all(*executor_, Wait::For::Drain);
    block(all);
    pending_writes_.forget_strays(next);
}

}  // namespace starloom
