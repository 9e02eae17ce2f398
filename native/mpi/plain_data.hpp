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

// When each range of addresses was last written. Reused addresses only cause a needless hash.
class WriteHistory {
  public:
    using Span = std::pair<int64_t, int64_t>;  // its first address, and the one after its last

    void add(Span span);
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

    // The body's captured variables, if they are hashed already and need not be opened again.
    PyObject* known_captures(const Callable& callable) const;
    // Hashes a call's plain data, into the three public fields.
    void hash_call(const Survey& call, const Callable& callable, uint64_t name_hash);
    // With `all`, the program may change whatever is in it.
    void note_writes(const Description& description, bool all = false);
    // Unless `is_settled`, tasks may still be writing.
    void forget(bool is_settled);
    void close();

    std::vector<ValueHash> hashes;
    Journal::Finish finish;
    bool has_local = false;

  private:
    // One thing to hash. Consecutive ones with the same site are added into one hash.
    struct Source {
        uint32_t site;
        int node;
        PyObject* constant;  // if it has no node
    };
    struct Captured {
        nb::object captures;
        Kinds kinds;
        std::vector<ValueHash> hashes;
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
                             Contents&& contents, std::vector<ValueHash>& hashes);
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
