#include "python/arguments/moved_data.hpp"

#include <unordered_set>

#include "python/arguments/opener.hpp"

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
        for (uint32_t i = 0; i < job.groups.size(); ++i)
            own_.add(*job.groups[i]->region->layout, i);
    }

    // Null unless other tasks use it.
    const Region* holder(const void* identity) const {
        const Layout layout = Layout::identity(identity);
        const Region* region = engine_.find(layout);
        return region && region->users > own_.any(layout, [](int) { return true; }) ? region
                                                                                    : nullptr;
    }

    template <class Visit>
    void for_each_own_access(const Node& node, Visit&& visit) const {
        own_.any(claimed_by(node), [&](int i) { return visit(*job_.groups[i]), false; });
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
    bool has_unordered_user(const Regions& holders, const Regions& needed) const {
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
    Overlaps own_;
};

}  // namespace

bool MovedData::note(const Job& job, Executor& executor, const void* identity, nb::handle values,
                     bool may_be_written) {
    Description found;
    Opener opener(found, nullptr, Opener::Purpose::Inspect);
    opener.add_argument(values, plain_parameter());
    opener.finish();
    if (const void* anchor = anchor_of(job, identity)) identity = anchor;
    std::vector<Entry> entries(found.size());

    const bool is_reordered = executor.with_engine([&](Engine& engine) {
        const Surroundings around(engine, job);
        const Region* holder = around.holder(identity);
        // No task waits to look here, but some may wait to look where this one found the data.
        for (int i = 1; !holder && i < found.size(); ++i) {
            const void* anchor = anchor_of(job, found.nodes[i].key());
            if (!anchor || !is_data(found.nodes[i]) || !around.holder(anchor)) continue;
            entries[i] = {
                .may_be_written = true, .known_from = engine.next_sequence(), .holders = {anchor}};
        }
        for (const Node& node : found.nodes) {
            auto is_unused = [&](const void* other) {
                const Region* region = other ? engine.find(Layout::identity(other)) : nullptr;
                return other && !(region && region->users);
            };
            for (Entry* known : entries_at(node)) std::erase_if(known->holders, is_unused);
        }
        if (!holder) return false;
        Regions needed;  // besides this holder: others that lead there too, and the job's own data
        Regions shared;  // what this job only reads, as others do, but later tasks may write
        bool has_generator = false;
        for (int i = 1; i < found.size(); ++i) {
            const Node& node = found.nodes[i];
            if (!is_data(node)) continue;
            Entry& entry = entries[i];
            entry = {.may_be_written = may_be_written || node.is_written(),
                     .known_from = engine.next_sequence(),
                     .holders = {identity}};
            std::vector<const void*> others = holders_of(node);
            others.push_back(anchor_of(job, node.key()));
            for (const void* other : others) {
                const Region* region = other ? around.holder(other) : nullptr;
                if (!region || std::ranges::count(entry.holders, other)) continue;
                entry.holders.push_back(other);
                needed.insert(region);
            }
            around.for_each_own_access(node, [&](const Group& group) {
                if (!group.waiting.empty()) needed.insert(group.region);
                if (!may_be_written || writes(group.mode)) return;
                const std::vector<Region*> regions =
                    node.array() ? engine.overlapping(claimed_by(node)) : std::vector{group.region};
                for (const Region* region : regions) {
                    if (region->last_task > job.sequence)
                        entry.read_only_until = std::max(entry.read_only_until, region->last_task);
                    if (region->users > (region == group.region)) shared.insert(region);
                }
            });
            has_generator |= node.is_written();
        }

        Regions holders{holder};
        for (const Entry& entry : entries) {
            for (const void* other : entry.holders) holders.insert(around.holder(other));
        }
        if (holders.size() > 1) needed.insert(holder);
        if (!shared.empty()) around.put_writers_behind_readers(holders, shared);
        if (!shared.empty() || (!needed.empty() && around.has_unordered_user(holders, needed)))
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
        for (Entry& entry : entries) {
            if (entry.may_be_written) entry.holders.push_back(nullptr);
        }
        return false;
    });

    for (int i = 0; i < found.size(); ++i) {
        if (entries[i].known_from) add(found.nodes[i], std::move(entries[i]));
    }
    note_move();  // a call that is being opened may have looked for them too early
    return is_reordered;
}

std::vector<MovedData::Entry*> MovedData::entries_at(const Node& node) {
    std::vector<Entry*> found;
    if (node.array()) {
        if (const Layout layout = layout_of(node.array()); !layout.empty())
            by_memory_.find_overlaps(layout, found);
    } else if (auto entry = entries_.find(node.object); entry != entries_.end()) {
        found.push_back(&entry->second);
    }
    return found;
}

bool MovedData::is_unordered(const Node& node, const Description& call) {
    // Reading a holder does not order the call after that holder's other readers. Nor does an
    // update that commutes with theirs, unless that is all that the call does here.
    const bool must_write = node.is_written() && node.kind != Kind::Generator;
    auto is_missing = [&](const void* holder) {
        const int at = call.find(holder);
        if (at < 0) return true;
        const Mode mode = call.nodes[at].mode;
        return (must_write && !writes(mode)) || (mode == Mode::Commute && node.mode != mode);
    };
    return std::ranges::any_of(entries_at(node), [&](const Entry* entry) {
        return (entry->may_be_written || node.is_written()) &&
               std::ranges::any_of(entry->holders, is_missing);
    });
}

std::vector<const void*> MovedData::holders_of(const Node& node) {
    std::vector<const void*> holders;
    for (const Entry* entry : entries_at(node))
        holders.insert(holders.end(), entry->holders.begin(), entry->holders.end());
    return holders;
}

template <class Test>
void MovedData::drop_if(Test&& test) {
    std::vector<nb::object> dropped;
    std::erase_if(entries_, [&](auto& entry) {
        Entry& old = const_cast<Entry&>(entry.second);
        if (!test(old)) return false;
        if (old.layout) by_memory_.erase(old);
        dropped.push_back(std::move(old.object));
        return true;
    });
}

// Moved data is kept alive so that nothing else gets its address, but only while others keep it
// too.
void MovedData::add(const Node& node, Entry entry) {
    for (PyObject* object : {node.owner(), node.object}) {
        const uint64_t read_only_until = object == node.object ? entry.read_only_until : 0;
        if (object != node.owner() && !read_only_until) continue;
        Entry& known = entries_[object];
        known.object = nb::borrow(object);
        if (node.array() && object == node.owner() && !known.layout) {
            const Layout layout =
                layout_of(node.kind == Kind::Array ? as_array(object) : node.array());
            if (!layout.empty()) known.layout = layout, by_memory_.insert(known);
        }
        known.may_be_written |= entry.may_be_written;
        known.read_only_until = std::max(known.read_only_until, read_only_until);
        known.known_from = entry.known_from;
        for (const void* holder : entry.holders) {
            if (!std::ranges::count(known.holders, holder)) known.holders.push_back(holder);
        }
    }
    weight_ += 1 + (node.kind == Kind::Array ? PyArray_NBYTES(node.array()) >> 10 : 0);
    if (weight_ < entries_.size() / 2) return;
    weight_ = 0;
    drop_if([](const Entry& old) {
        // The end of an array that only borrows its memory says nothing about that memory.
        PyArrayObject* array = as_array(old.object);
        const bool borrows = array ? !PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA) : bool(old.layout);
        return !borrows && Py_REFCNT(old.object.ptr()) == 1;
    });
}

void MovedData::forget_before(uint64_t sequence) {
    if (!empty()) drop_if([&](const Entry& old) { return old.known_from <= sequence; });
}

}  // namespace starloom
