// The MPI calls of a mailbox. They go through mpi4py, so any MPI that it loads will do.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "python/python.hpp"

namespace starloom::mpi {

// With its header, within what MPI libraries send without a handshake.
constexpr size_t kLargestInline = 4000;

// Set in the keys of the messages that pruned calls cause, and in no others.
constexpr int64_t kPrunedKey = int64_t{1} << 62;

struct Header {
    enum class Kind : int32_t { Inline, Offer, Accept, Refund, Part, Control, Failure, Goodbye };

    Kind kind;
    int32_t sender;
    int64_t key;
    int64_t size;
};

// A large message, in one or more requests.
struct Bulk {
    nb::object ticket;
    nb::object array;
    nb::object task;
    int peer;
    int64_t key;
    bool incoming;
    bool is_result = false;  // of the ticket
    nb::object strided{};    // where a received `array` is to be copied, if anywhere
    int unfinished = 0;

    int64_t size() const { return PyArray_NBYTES(as_array(array)); }
};

// Each call may let go of the GIL, so the caller needs a lock of its own.
class Wire {
  public:
    Wire(nb::object comm, int64_t chunk_bytes);

    // Envelopes to one peer arrive in order.
    void post(int peer, const Header& header, std::string_view body = {});
    // The next envelope, or null. It is valid, with the body behind it, until the next call.
    const Header* next_envelope();
    // Both ends must start a pair's messages in the same order.
    void start(Bulk bulk);
    // Returns whether anything moved, and adds the messages that have ended.
    bool advance(std::vector<std::shared_ptr<Bulk>>& ended);

    bool moving() const { return !bulks_.empty() || !outgoing_.empty(); }
    bool moves_data() const { return !bulks_.empty(); }
    void free() { standing_.attr("Free")(); }

  private:
    // Envelopes that MPI has not finished with, and those that wait behind them.
    struct Outgoing {
        std::deque<nb::object> posted;
        std::deque<nb::object> waiting;
    };

    nb::object send_envelope(int peer, nb::handle envelope);
    bool push(int peer);
    bool has_ended(nb::handle request) { return test_(request).is(Py_True); }

    const int64_t chunk_bytes_;
    nb::object isend_, irecv_, byte_, test_, test_some_, start_;
    nb::object inbox_, standing_;
    bool started_ = false;
    std::map<int, Outgoing> outgoing_;
    nb::list requests_;
    std::vector<std::shared_ptr<Bulk>> bulks_;  // one for each request
};

}  // namespace starloom::mpi
