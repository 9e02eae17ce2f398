// Carries the messages and collective steps of split arrays.
//
// Messages need no keys: both ends find the same ones, and start them in the same order. A send
// copies its bytes and returns, and each rank starts an operation's sends before its receives. So
// the earliest message that anyone waits for is always on its way.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <span>

#include "engine/layout.hpp"
#include "pool/host_pool.hpp"
#include "split/watch.hpp"

namespace starloom::split {

// Sends and receives come from one thread at a time, and so do the collective steps. A thread of
// its own keeps messages moving while the workers compute.
class Network {
  public:
    explicit Network(const Mpi& mpi);
    // Collective. All receives must have ended.
    void close();

    // A rank that is far ahead waits here for its messages of earlier exchanges.
    void send(int peer, uint64_t exchange, const char* data, const Layout& view);
    // Announces the next receive, so that its bytes may arrive early.
    void expect(int peer, int64_t bytes);
    // Waits for the oldest one that was announced.
    void receive(char* data, const Layout& view);

    // Ends the job, since the other ranks count on this one's messages.
    [[noreturn]] void halt_for_memory();

    // These are collective.
    void find_maxima(std::span<int64_t> values);
    void combine_bits(const char* own, char* all, int bytes);
    void broadcast(char* data, int bytes, int root);

    const Mpi mpi;
    Watch watch{mpi};
    std::atomic<int64_t> messages_sent{0}, bytes_sent{0};

  private:
    struct Transfer {
        int peer;
        int64_t bytes;
        uint64_t exchange = 0;
        std::unique_ptr<char[]> copy{};
        HostBuffer pooled_copy{};  // instead, for the sends that are beyond the usual limit
        Mpi::Handle request = 0;
        bool has_ended = false;
    };

    bool has_ended(Transfer& transfer);
    void finish(Mpi::Handle request);
    // True if messages are under way.
    bool advance();
    void keep_moving();

    std::mutex mutex_;  // guards all that follows
    std::deque<Transfer> sends_, receives_;
    size_t posted_ = 0;  // so many receives at the front
    int64_t sending_bytes_ = 0, posted_bytes_ = 0;
    bool is_closed_ = false;
    std::condition_variable closing_;
    std::thread thread_;
};

}  // namespace starloom::split
