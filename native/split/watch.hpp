// Ends the job if a rank fails, or if the ranks' programs differ.
//
// Each rank passes its journal to the next, which compares it with its own. So a difference is
// found even while the ranks wait for messages that will never come. Rank 0 gets all reports, shows
// one, and aborts the job unless all ranks end by themselves.
#pragma once

#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "split/mpi.hpp"

namespace starloom::split {

// Any thread may call it.
class Watch {
  public:
    // By how well each explains the others.
    enum class Cause : char { Consequence, Difference, Exception };

    explicit Watch(const Mpi& mpi) : mpi_(mpi) {}

    // Ranks may differ until one has split an array.
    void add_entry(uint64_t stamp, bool has_split, std::string_view place);
    void report(Cause cause, std::string text);
    // For a thread that can't go on. It waits for the job to be aborted.
    [[noreturn]] void halt(Cause cause, std::string text);
    void require(int mpi_status);

    void poll();
    // Sends what is left. True once it has all been received.
    bool finish();
    // Rank 0 shows a report that it has held back.
    void show();

  private:
    using Clock = std::chrono::steady_clock;
    struct Entry {
        uint64_t stamp;
        bool has_split;
        char place[55];
    };
    struct Packet {
        uint64_t size;
        char bytes[32 << 10];
    };
    struct Sending {
        Packet packet;
        Mpi::Handle request = 0;
    };
    struct Report {
        Cause cause;
        std::string text;
        Clock::time_point time;
    };

    void send(int peer, Tag tag, const void* bytes, size_t size);
    void send_journal();
    bool receive(int peer, Tag tag);
    void compare();
    void add_report(Cause cause, std::string text);
    void judge();
    void show_report();

    const Mpi& mpi_;
    std::mutex mutex_;  // guards all that follows
    std::vector<Entry> unsent_;
    std::deque<Entry> own_, theirs_;  // not compared yet
    std::list<Sending> sending_;
    Packet inbox_;
    bool has_differed_ = false, is_finishing_ = false;

    std::optional<Report> report_;  // the best so far, on rank 0
    bool is_shown_ = false;
    int exceptions_ = 0;
};

}  // namespace starloom::split
