// Messages between ranks, without blocking.
//
// They are matched by 63-bit keys here, not by MPI's tags, of which there may be only 32,768.
//
// Everything starts with an *envelope*, which one standing receive takes from any rank. A small
// message travels in its envelope, as long as the receiver has not fallen behind on those. Any
// other is *offered*. When its task is ready, the receiver posts a receive straight into the
// target, and *accepts*. Both sides post in the order of those acceptances, and MPI keeps that
// order, so one tag serves all. Nothing large ever arrives unasked, and whatever has been posted
// will complete whatever either program does next.
//
// A rank's last envelope to each other one is its *goodbye*.
#pragma once

#include <mutex>
#include <string>
#include <unordered_map>

#include "mpi/wire.hpp"

namespace starloom::mpi {

// Any thread may call it. One mutex guards it and all its MPI calls; nobody waits for that mutex
// while holding the GIL.
class Mailbox {
  public:
    // `trace` is a writer or None. `on_control(content)` is called under the mutex.
    Mailbox(nb::object comm, int64_t chunk_bytes, nb::object trace, nb::object on_control);

    // The bodies of tasks, which they defer as needed. Elements travel in C order.
    void send(nb::handle array, int peer, int64_t key);
    void receive(nb::handle array, int64_t key);
    // For a message of unknown size, whose bytes become the ticket's result.
    void receive_bytes(nb::handle ticket, int64_t key);

    // The message will not come, and its receiver's task ends with this pickled cause.
    void send_failure(nb::bytes cause, int peer, int64_t key);
    // For the progress thread of `peer`, whose `on_control` gets it.
    void send_control(int peer, nb::bytes content);
    // Starts nothing more. Tasks that still expect a message end with `cause`.
    void say_goodbye(nb::bytes content, nb::object cause);

    // Returns whether anything happened. It gives way if another thread is in here.
    bool poll(int attempts);
    // Whether MPI is in the middle of a message, which may need both ends to call it.
    bool moving() const { return wire_.moving(); }
    // Whether any task is waiting to send or receive.
    bool due() const { return moving() || !expected_.empty() || !offers_.empty(); }
    // For finding a deadlock: the envelopes about data that it has posted and opened, and whether a
    // pruned call's message is due. None while a large one is under way.
    nb::object activity();
    bool finished();
    void free();

    int64_t messages_sent = 0;
    int64_t bytes_sent = 0;
    bool saw_failure = false;  // a message has been replaced by a failure

  private:
    using Kind = Header::Kind;
    using Lock = std::unique_lock<std::mutex>;

    struct Peer {
        int64_t credit;       // how many more inline bytes may be sent to it
        int64_t owed = 0;     // credit that this rank has yet to give back
        bool present = true;  // it has not said goodbye
        std::string parts{};  // of a long control message, so far
    };
    // A task that is waiting for a message.
    struct Receipt {
        nb::object ticket;
        nb::object target;  // null for new memory
        nb::object task;    // its id in the trace
    };
    // A message that arrived before its task asked for it.
    struct Early {
        Header header;
        std::string body;
        int64_t time;
    };

    Lock lock();
    void expect(Receipt receipt, int64_t key);
    void post_in_parts(int peer, Kind kind, int64_t key, const nb::bytes& content);
    int read_envelopes(int attempts);
    void open(const Header& header);
    void arrive(const Header& header, std::string_view body);
    void deliver(Receipt receipt, const Header& header, std::string_view body, int64_t time);
    void drop_peer(int peer);
    void record(const char* event, int peer, int64_t key, int64_t size, int64_t time,
                nb::handle task);
    nb::object running_task() const { return trace_ ? running_id_() : nb::none(); }
    int64_t now() const { return trace_ ? nb::cast<int64_t>(clock_()) : 0; }

    std::mutex mutex_;
    Wire wire_;
    const int rank_;
    std::vector<Peer> peers_;
    int present_;
    bool in_burst_ = false;
    int64_t posted_ = 0, opened_ = 0;
    nb::object trace_, on_control_, defer_, running_id_, clock_;
    nb::object cause_;  // set once this rank has said goodbye
    std::unordered_map<int64_t, Receipt> expected_;
    std::unordered_map<int64_t, Early> early_;
    std::unordered_map<int64_t, Bulk> offers_;
};

}  // namespace starloom::mpi
