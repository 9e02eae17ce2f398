// Hashes the plain data that each call uses, for the ranks to compare.
//
// A hash is that of the data as it is at the call in the sequential program. It may be found at
// once, be remembered, or come from a task that reads the data in its turn. Each rank chooses among
// those for itself, since all give the same hash.
#pragma once

#include <map>

#include "mpi/journal.hpp"

namespace starloom::mpi {

// A hash that a task may have yet to find.
struct Digest {
    enum class State { Pending, Known, Unknown };
    State state = State::Pending;
    uint64_t hash = 0;
};

// When each range of addresses was last written. Freed memory only makes it too careful.
class WriteHistory {
  public:
    void add(int64_t begin, int64_t end);
    // Zero if it never was.
    uint64_t latest(int64_t begin, int64_t end) const;
    uint64_t now() const { return now_; }
    void clear() { ranges_.clear(); }

  private:
    struct Range {
        int64_t end;
        uint64_t time;
    };
    std::map<int64_t, Range> ranges_;
    uint64_t now_ = 0;
};

class PlainData {
  public:
    // `hash_later(value, digest)` submits the task that fills in a digest.
    PlainData(Journal& journal, nb::object hash_later)
        : journal_(journal), hash_later_(std::move(hash_later)) {}

    // What the survey of a call to it may leave out.
    PyObject* known_captures(const Callable& callable) const;
    // Sets the three public fields.
    void look_at(const Survey& call, const Callable& callable, uint64_t name_hash);
    // With `all`, the program may change whatever is in it.
    void note_writes(const Description& description, bool all = false);
    // Unless `is_settled`, tasks may still be writing.
    void forget(bool is_settled);
    void close();

    std::vector<Fact> facts;
    Journal::Finish finish;
    bool has_local = false;

  private:
    // Consecutive ones with the same site make one fact.
    struct Source {
        uint32_t site;
        int node;
        PyObject* constant;  // if it has no node
    };
    struct Captured {
        nb::object captures;
        Kinds kinds;
        std::vector<Fact> facts;
        bool has_local;
    };
    struct Remembered {
        nb::object owner;  // a weak reference
        nb::object digest;
        uint64_t time;
    };
    using Digests = std::unordered_map<int, nb::object>;

    template <class Contents>
    static void hash_sources(const Description& description, std::span<const Source> sources,
                             Contents&& contents, std::vector<Fact>& facts);
    void add_captured(const Description& description, uint64_t name_hash);
    void remember_captures(const Survey& call, const Callable& callable, size_t first);
    nb::object digest_of(const Node& node);
    void remember(uint64_t key, nb::handle owner, nb::handle digest);

    Journal& journal_;
    nb::object hash_later_;
    std::vector<Source> sources_;
    std::unordered_map<uint64_t, Captured> captured_;  // by the body's id
    WriteHistory history_;
    std::unordered_map<uint64_t, Remembered> remembered_;
    size_t sweep_at_ = 0;
    nb::object last_text_, last_text_digest_;
};

}  // namespace starloom::mpi
