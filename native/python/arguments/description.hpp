// All that a call can reach, as a graph with one node for each distinct object that matters.
// `Opener` makes it, and whatever else needs to know a call's arguments reads it.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "python/arguments/rules.hpp"
#include "python/calls/callable.hpp"

namespace starloom {

// How a node is reached. Those that its parts inherit come first.
enum Reach : uint32_t {
    kArgument = 1 << 0,      // from a parameter
    kCaptured = 1 << 1,      // from a closure, a global or a default
    kDirect = 1 << 2,        // from a parameter, through nothing but lists, tuples and dicts
    kPinned = 1 << 3,        // through something that can't be copied, so the body gets it itself
    kWatched = 1 << 4,       // pinned, and a change to it is an error
    kLate = 1 << 5,          // an unfinished task may change it, so it is read when this one starts
    kHostOnly = 1 << 6,      // through something that has no counterpart on a device
    kLocal = 1 << 7,         // through sl.mpi.local
    kDeclared = 1 << 8,      // under a writing mode that the user gave
    kKeepsFutures = 1 << 9,  // from code that calls a future's own methods
    kMoved = 1 << 10,        // a body moved it here, and this task may only read it
    kInherited = (1 << 11) - 1,

    kChanges = 1 << 11,  // a variable whose value is changed in place
    kFresh = 1 << 12,    // sl.empty data that nothing has ever written, or its array
    kPending = 1 << 13,  // a future with no value that the call could use yet
    kOpened = 1 << 14,
    kQueued = 1 << 15,
    kCounted = 1 << 16,  // by PendingWrites
    kIsBody = 1 << 17,
    kVaries = 1 << 18,  // a function that has to be copied for its variables to stay as they are
    kShared = 1 << 19,  // an attribute of a module or class that the code changes, with no order
    kFixed = 1 << 30,   // a holder whose parts are written, but which must itself stay as it is
};

// Its references are strong.
struct Node {
    PyObject* object;  // for a Variable: its cell, dict or class
    PyObject* parts;   // a tuple of what it held, or null if it was not opened
    // A Rule; for a Function, its Code; for a Variable, its name; for a Resident, its footprint;
    // for a Generator, what keeps its state.
    PyObject* extra;
    const Parameter* parameter;
    int32_t parent;     // the first node that led to it, or -1
    int32_t part;       // which of that one's parts it is
    int32_t last_edge;  // or -1
    uint32_t flags;
    Kind kind;
    Mode mode;

    bool has(uint32_t any) const { return flags & any; }
    // Null unless it is memory. The elements of a resident's must never be touched.
    PyArrayObject* array() const {
        return reinterpret_cast<PyArrayObject*>(kind == Kind::Array      ? object
                                                : kind == Kind::Resident ? extra
                                                                         : nullptr);
    }
    // What keeps its memory, or else itself.
    PyObject* owner() const {
        return kind == Kind::Array ? owner_of_memory(array()).ptr() : object;
    }
    const Rule* rule() const {
        return extra && is_holder(kind) && kind != Kind::Variable ? &as_rule(extra) : nullptr;
    }
    bool is_mutable() const {
        return is_holder(kind) && kind != Kind::Tuple && (!rule() || rule()->is_mutable);
    }
    // It may be a threading.local, or belong to a thread in some other way.
    bool is_handle() const { return kind == Kind::Handle || kind == Kind::Opaque; }
    // Under Reduce, only arrays are.
    bool is_written() const {
        return writes(mode) && (mode != Mode::Reduce || !is_holder(kind)) && !has(kFixed);
    }
    nb::handle part_at(Py_ssize_t i) const { return PyTuple_GET_ITEM(parts, i); }
    Py_ssize_t part_count() const { return parts ? PyTuple_GET_SIZE(parts) : 0; }

    const void* key() const {
        return kind == Kind::Variable ? variable_key(object, extra) : object;
    }
    // What tasks on it are ordered by, unless it is memory.
    const void* identity() const { return kind == Kind::Generator ? extra : key(); }

    static const void* variable_key(PyObject* container, PyObject* name) {
        if (PyCell_Check(container)) return container;
        const uint64_t mixed =
            (reinterpret_cast<uint64_t>(container) ^ PyObject_Hash(name)) * 0x9e3779b97f4a7c15;
        return reinterpret_cast<const void*>(mixed >> 4 | uint64_t{1} << 60);  // no object is there
    }
};

struct Edge {
    enum Kind : uint8_t {
        Part,     // its holder's mode applies
        Capture,  // to something that code refers to
    };

    int32_t node;
    int32_t part;                // or -1
    int32_t previous;            // of the same node, or -1
    uint32_t flags;              // what it adds
    const Parameter* parameter;  // if it has a mode of its own
    Kind kind;
    bool rebinds;
};

// Guarded by the GIL. A worker may read a job's description without it; see Job.
class Description {
  public:
    struct Root {
        PyObject* object;  // a strong reference only if it has no node
        int32_t node;
        const Parameter* parameter;
    };

    Description() = default;
    Description(const Description&) = delete;
    ~Description() {
        for (const Root& root : roots) {
            if (root.node < 0) Py_DECREF(root.object);
        }
        for (const Node& node : nodes) {
            Py_DECREF(node.object);
            Py_XDECREF(node.parts);
            Py_XDECREF(node.extra);
        }
    }

    SmallVector<Root, 4> roots;  // the parameters, and then any bodies
    SmallVector<Node, 4> nodes;
    SmallVector<Edge, 4> edges;
    int64_t plain_bytes = 0;         // roughly what its parts keep alive, besides the nodes
    bool is_flat = true;             // it has nothing but arrays
    bool defeats_read_only = false;  // its code may write an array although that is read-only
    bool binds_late = false;         // it has to be opened again when the task starts

    int size() const { return nodes.size(); }

    int find(const void* key) const {
        if (nodes.size() <= kMostUnindexed) {
            for (int i = 0; i < size(); ++i) {
                if ((is_flat ? nodes[i].object : nodes[i].key()) == key) return i;
            }
            return -1;
        }
        for (size_t at = slot_of(key);; at = (at + 1) & (more_->index.size() - 1)) {
            const int i = more_->index[at];
            if (i < 0 || nodes[i].key() == key) return i;
        }
    }

    int add(const Node& node) {
        nodes.push_back(node);
        is_flat &= node.kind == Kind::Array;
        if (nodes.size() > kMostUnindexed) index_last();
        return size() - 1;
    }

    const Parameter& own(Parameter parameter) {
        return more().parameters.emplace_back(std::move(parameter));
    }

    // Last first.
    template <class Visit>
    void for_each_edge(int node, Visit&& visit) const {
        for (int at = nodes[node].last_edge; at >= 0; at = edges[at].previous) {
            visit(Edge(edges[at]));
        }
    }

    // Depth first, in the order of the parts. `enter` is called for each way to a node, and
    // `leave` once for each node.
    template <class Enter, class Leave>
    void walk(Enter&& enter, Leave&& leave) const {
        SmallVector<bool, 32> seen;
        for (int i = 0; i < size(); ++i) seen.push_back(false);
        SmallVector<int, 32> stack;
        for (size_t i = roots.size(); i-- > 0;) {
            if (roots[i].node >= 0) stack.push_back(roots[i].node);
        }
        while (!stack.empty()) {
            const int node = stack.back();
            stack.pop_back();
            if (node < 0) {
                leave(~node);
                continue;
            }
            enter(node);
            if (seen[node]) continue;
            seen[node] = true;
            stack.push_back(~node);
            for_each_edge(node, [&](const Edge& edge) { stack.push_back(edge.node); });
        }
    }

    // Visits the arrays of the arguments in order, once for each place in which they stand.
    template <class Visit>
    void for_each_argument_array(Visit&& visit) const {
        auto enter = [&](int node) {
            if (nodes[node].array() && nodes[node].has(kArgument)) visit(nodes[node]);
        };
        // In a tree of one level, the nodes are in the walk's order already.
        if (roots.size() == 1 && edges.size() + 1 == nodes.size() &&
            std::ranges::all_of(nodes, [](const Node& node) { return node.parent <= 0; })) {
            for (int i = 0; i < size(); ++i) enter(i);
            return;
        }
        if (!edges.empty()) return walk(enter, [](int) {});
        for (const Root& root : roots) {
            if (root.node >= 0) enter(root.node);
        }
    }

    // A root's object, or what that stands for.
    nb::handle resolved(size_t root) const;
    // Such as "step() argument 'state' (state.h)".
    nb::object name_of(int node) const;
    // A starloom.data.arguments.nodes.Node, with the chain of its parents.
    nb::object to_python(int node) const;
    // The same, where its parent has been made already. `given` is what the body gets for it.
    nb::object to_python(int node, nb::handle parent, nb::handle given) const;

  private:
    static constexpr size_t kMostUnindexed = 12;

    struct More {
        std::vector<int32_t> index;  // open addressing, at most half full
        std::deque<Parameter> parameters;
    };

    More& more() { return *(more_ ? more_ : more_ = std::make_unique<More>()); }

    size_t slot_of(const void* key) const {
        return (reinterpret_cast<uint64_t>(key) * 0x9e3779b97f4a7c15 >> 32) &
               (more_->index.size() - 1);
    }

    void index_last() {
        std::vector<int32_t>& index = more().index;
        int first = size() - 1;
        if (2 * nodes.size() > index.size()) {
            index.assign(std::max<size_t>(64, 4 * index.size()), -1);
            first = 0;
        }
        for (int i = first; i < size(); ++i) {
            size_t at = slot_of(nodes[i].key());
            while (index[at] >= 0) at = (at + 1) & (index.size() - 1);
            index[at] = i;
        }
    }

    std::unique_ptr<More> more_;
};

}  // namespace starloom
