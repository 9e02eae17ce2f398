// Keeps the order when a body hands on data that waiting tasks were not ordered by; see
// pending_writes.hpp.
#include <unordered_set>

#include "python/arguments/opener.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/session/session.hpp"

namespace starloom {
namespace {

using Regions = std::unordered_set<const Region*>;

bool is_data(const Node& node) {
    return node.array() || node.kind == Kind::Generator ||
           (node.is_mutable() && node.kind != Kind::Variable);
}

// The nearest thing around this one that its task was ordered by, or null if that is itself.
const void* anchor_of(const Job& job, const void* key) {
    if (!job.reopened || job.description.find(key) >= 0) return nullptr;
    for (int at = job.reopened->find(key); at >= 0; at = job.reopened->nodes[at].parent) {
        const void* outer = job.reopened->nodes[at].key();
        if (job.description.find(outer) >= 0) return outer;
    }
    return nullptr;
}

// A running job's own accesses, and the tasks that wait. It needs the engine's mutex.
class Surroundings {
  public:
    Surroundings(Engine& engine, const Job& job) : engine_(engine), job_(job) {
        for (uint32_t i = 0; i < job.groups.size(); ++i) {
            const Layout& layout = *job.groups[i]->region->layout;
            if (layout.kind == Layout::Kind::Identity) {
                identities_.emplace(layout.start, i);
            } else {
                memory_.add(layout, i);
            }
        }
    }

    // Null unless other tasks use it.
    const Region* holder(const void* identity) const {
        const Layout layout = Layout::identity(identity);
        const Region* region = engine_.find(layout);
        return region && region->users > identities_.count(layout.start) ? region : nullptr;
    }

    template <class Visit>
    void for_each_own_access(const Node& node, Visit&& visit) const {
        const Layout layout = claimed_by(node);
        if (node.array()) {
            memory_.any(layout, [&](int i) { return visit(*job_.groups[i]), false; });
        } else if (auto own = identities_.find(layout.start); own != identities_.end()) {
            visit(*job_.groups[own->second]);
        }
    }

    // Visits each waiting task that has one of the holders, and says whether it writes any.
    template <class Visit>
    void for_each_user(const Regions& holders, Visit&& visit) const {
        engine_.unfinished().for_each([&](Task& task) {
            bool holds = false, changes = false;
            for (const Group* group : task.groups) {
                if (holders.contains(group->region)) holds = true, changes |= writes(group->mode);
            }
            if (holds && task.unmet) visit(task, changes);
        });
    }

    // Whether a task has one of the holders, but is not ordered by all that they now lead to.
    bool has_blind_user(const Regions& holders, const Regions& needed) const {
        bool found = false;
        for_each_user(holders, [&](const Task& task, bool changes) {
            if (found) return;
            Regions covered;
            for (const Group* group : task.groups) {
                // Updates that commute stop doing so if one of them also reads the data.
                const bool suffices =
                    group->mode == Mode::In
                        ? !changes
                        : group->mode != Mode::Reduce &&
                              (group->mode != Mode::Commute || holders.contains(group->region));
                if (needed.contains(group->region) && suffices) covered.insert(group->region);
            }
            found = covered.size() < needed.size();
        });
        return found;
    }

    // For the readers that are ready or running. The program's order covers those that wait.
    void put_writers_behind_readers(const Regions& holders, const Regions& read) const {
        std::vector<Task*> writers;
        for_each_user(holders, [&](Task& task, bool changes) {
            if (changes) writers.push_back(&task);
        });
        std::ranges::sort(writers, {}, &Task::sequence);
        engine_.unfinished().for_each([&](Task& task) {
            auto is_read = [&](const Group* group) { return read.contains(group->region); };
            if (task.unmet || &task == &job_ || std::ranges::none_of(task.groups, is_read)) return;
            auto writer = std::ranges::upper_bound(writers, task.sequence, {}, &Task::sequence);
            if (writer == writers.end()) return;
            std::vector<Task*> pair{&task, *writer};
            Engine::run_in_order(pair);
        });
    }

  private:
    Engine& engine_;
    const Job& job_;
    Overlaps memory_;
    std::unordered_map<int64_t, int> identities_;
};

}  // namespace

bool Session::note_strays(const Job& job, const void* identity, nb::handle values,
                          bool may_be_written) {
    Description found;
    Opener opener(found, nullptr, Opener::Purpose::Inspect);
    opener.add_argument(values, plain_parameter());
    opener.finish();
    if (const void* anchor = anchor_of(job, identity)) identity = anchor;
    std::vector<PendingWrites::Stray> strays(found.size());

    const bool is_reordered = executor_->with_engine([&](Engine& engine) {
        const Surroundings around(engine, job);
        const Region* holder = around.holder(identity);
        // No task waits to look here, but some may wait to look where this one found the data.
        for (int i = 1; !holder && i < found.size(); ++i) {
            const void* anchor = anchor_of(job, found.nodes[i].key());
            if (!anchor || !is_data(found.nodes[i]) || !around.holder(anchor)) continue;
            strays[i] = {
                .may_be_written = true, .known_from = engine.next_sequence(), .holders = {anchor}};
        }
        for (const Node& node : found.nodes) {
            pending_writes_.forget_holders(node, [&](const void* other) {
                const Region* region = other ? engine.find(Layout::identity(other)) : nullptr;
                return other && !(region && region->users);
            });
        }
        if (!holder) return false;
        Regions needed;  // besides this holder: others that lead there too, and the job's own data
        Regions shared;  // what this job only reads, as others do, but later tasks may write
        bool has_generator = false;
        for (int i = 1; i < found.size(); ++i) {
            const Node& node = found.nodes[i];
            if (!is_data(node)) continue;
            PendingWrites::Stray& stray = strays[i];
            stray = {.may_be_written = may_be_written || node.is_written(),
                     .known_from = engine.next_sequence(),
                     .holders = {identity}};
            std::vector<const void*> others = pending_writes_.holders_of(node);
            others.push_back(anchor_of(job, node.key()));
            for (const void* other : others) {
                const Region* region = other ? around.holder(other) : nullptr;
                if (!region || std::ranges::count(stray.holders, other)) continue;
                stray.holders.push_back(other);
                needed.insert(region);
            }
            around.for_each_own_access(node, [&](const Group& group) {
                if (!group.waiting.empty()) needed.insert(group.region);
                if (!may_be_written || writes(group.mode)) return;
                const std::vector<Region*> regions =
                    node.array() ? engine.overlapping(claimed_by(node)) : std::vector{group.region};
                for (const Region* region : regions) {
                    if (region->last_task > job.sequence)
                        stray.lent_until = std::max(stray.lent_until, region->last_task);
                    if (region->users > (region == group.region)) shared.insert(region);
                }
            });
            has_generator |= node.is_written();
        }

        Regions holders{holder};
        for (const PendingWrites::Stray& stray : strays) {
            for (const void* other : stray.holders) holders.insert(around.holder(other));
        }
        if (holders.size() > 1) needed.insert(holder);
        if (!shared.empty()) around.put_writers_behind_readers(holders, shared);
        if (!shared.empty() || (!needed.empty() && around.has_blind_user(holders, needed)))
            return engine.keep_program_order(), true;
        if (!has_generator) return false;

        // Tasks that only read the holder draw from it all the same.
        std::vector<Task*> users;
        bool has_reader = false;
        around.for_each_user({holder}, [&](Task& task, bool changes) {
            users.push_back(&task);
            has_reader |= !changes;
        });
        if (!has_reader) return false;
        Engine::run_in_order(users);
        for (PendingWrites::Stray& stray : strays) {
            if (stray.may_be_written) stray.holders.push_back(nullptr);
        }
        return false;
    });

    for (int i = 0; i < found.size(); ++i) {
        if (strays[i].known_from) pending_writes_.add_stray(found.nodes[i], std::move(strays[i]));
    }
    pending_writes_.note_move();  // a call that is being opened may have looked for them too early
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
