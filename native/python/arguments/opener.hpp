// The one walk over what a call can reach.
#pragma once

#include <span>
#include <unordered_map>

#include "python/arguments/description.hpp"

namespace starloom {

struct Future;
class Session;
// The nodes of a call, by the objects that its body had.
using Originals = std::unordered_map<PyObject*, int>;

// Whether it is a plain array, about which nothing could be misuse under that mode.
bool is_ordinary_array(PyObject* object, Mode mode);

// It belongs to the thread that makes it, which has the GIL.
class Opener {
  public:
    enum class Purpose {
        Call,     // a task: misuse raises, and futures of the session may still be pending
        Start,    // the same call again, now that all that it waited for is there
        Acquire,  // the program's own access: misuse raises, and futures are waited for
        Order,    // only the order matters: nothing is checked
        Inspect,  // nothing is waited for, reserved or checked
        Survey,   // the same, and futures and sl.empty data are not looked into
        Result,   // what a body returned or stored
    };

    // `session` is null for a call that runs inline.
    Opener(Description& into, Session* session, Purpose purpose)
        : into_(into), session_(session), purpose_(purpose) {}

    // For Start: holders that no task was changing at the call keep the contents that they had
    // then.
    void continue_from(const Description& earlier, uint64_t sequence) {
        earlier_ = &earlier;
        sequence_ = sequence;
    }
    // For Result: the walk does not look into the objects that the body was given.
    void stop_at(const Originals& originals) { originals_ = &originals; }
    // A dict from the ids of futures and sl.empty data to what takes their place. A holder whose id
    // is in it is kFixed.
    void substitute(nb::handle substitutes) { substitutes_ = substitutes; }
    // These holders are taken to have the parts of these nodes.
    void assume(std::span<const Node> holders) { assumed_ = holders; }

    void add_argument(nb::handle object, const Parameter& parameter);
    void add_body(nb::handle function, const Parameter& parameter);
    void finish();
    // Records that runtime data is written from now on. Call it once the call is certain.
    void commit();

    // Whether the arguments have code of their own, which may mention what a body's classes hold.
    bool has_code() const { return !functions_.empty() || !classes_.empty(); }
    // A tuple of the program's classes that it has met, or null if there are none.
    nb::object classes() const;
    bool has_functions() const { return !functions_.empty(); }
    // A tuple of None and of the analyses of the functions that it has met.
    nb::object codes() const;
    // Whether such code may use a method or attribute of one of its classes.
    bool has_members_for(nb::handle codes);
    // Whether unfinished tasks may touch some of it without being ordered by it; see MovedData.
    bool met_moved_data() const { return met_moved_data_; }

  private:
    struct Route {
        Mode mode;
        uint32_t flags;
        const Parameter* parameter;
    };

    // opener.cpp: data.
    void add_root(nb::handle object, const Route& route);
    bool is_short_text(PyObject* text);
    // The object's node, which may be new, or -1 if it needs none.
    int reach(PyObject* object, int parent, int part);
    int add_node(PyObject* object, Kind kind, nb::object extra, int parent, int part);
    void add_edge(int from, Edge edge);
    void arrive(int node, const Route& route);
    void run();
    void open(int node);
    void open_holder(int node);
    nb::object parts_of(int node, bool* only_numbers = nullptr);
    void link_parts(int node);
    void open_future(int node);
    void open_data(int node);
    void open_foreign(int node);
    void open_lazy(int node);
    void stand_for(int node, nb::handle value, uint32_t flags = 0);
    Route route_from(const Node& node, const Edge& edge) const;
    const Node* in_earlier(int node) const;
    nb::handle substitute_for(const Node& node) const;
    void check(int node);
    void update_some_in_place();
    bool opens_code() const {
        return purpose_ != Purpose::Acquire && purpose_ != Purpose::Order &&
               purpose_ != Purpose::Result;
    }
    bool checks() const { return purpose_ <= Purpose::Acquire; }

    // opener_code.cpp: functions, modules and classes.
    void open_function(int node);
    int add_variable(int from, PyObject* container, nb::handle name, uint32_t flags, bool rebinds);
    void add_use(int from, PyObject* container, const Use& use, uint32_t flags);
    void add_attributes(int from, int variable, nb::handle space, const Use& use);
    void link_value(int variable);
    void add_capture(int from, PyObject* object, uint32_t flags);
    void note_class(int node, nb::handle type, nb::object rule);
    void add_members();
    void decide_on_copies();
    void watch_attributes();

    struct Class {
        int node;
        nb::object type;
        nb::object rule;
        size_t functions_done = 0;
    };

    Description& into_;
    Session* const session_;
    const Purpose purpose_;
    const Description* earlier_ = nullptr;
    uint64_t sequence_ = 0;
    const Originals* originals_ = nullptr;
    nb::handle substitutes_;
    std::span<const Node> assumed_;
    nb::object snapshots_;  // see Future

    SmallVector<int32_t, 16> queue_;
    SmallVector<int32_t, 4> functions_;
    std::vector<Class> classes_;
    // The variables that are attributes of a module, class or function, each after its owner.
    std::vector<std::pair<int, int>> attributes_;
    SmallVector<int32_t, 2> first_writes_;
    bool met_moved_data_ = false;
    bool has_no_members_ = false;  // for the bodies' code, which is then not added
    bool is_ordinary_ = true;      // so far it has only numbers, and arrays that need no checks
};

}  // namespace starloom
