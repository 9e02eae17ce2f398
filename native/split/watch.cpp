#include "split/watch.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace starloom::split {
namespace {

using namespace std::chrono_literals;

// A better report may be on its way. Then the other ranks get time to fail alike, and if all have,
// to run their exit handlers.
constexpr auto kHeldBack = 300ms, kConsequenceHeldBack = 5000ms;
constexpr auto kPatience = 2000ms, kPatienceForAll = 30000ms;

constexpr char kRemedy[] =
    "Large arrays are split among the ranks, so all must do the same with the same values. Look "
    "for a use of the time, the rank, a file that differs, or the order of a set. To run each "
    "rank as a program of its own, set STARLOOM_SPLIT=0.\n";

}  // namespace

void Watch::add_entry(uint64_t stamp, bool has_split, std::string_view place) {
    Entry entry{stamp, has_split, {}};
    place.remove_prefix(place.size() - std::min(place.size(), sizeof entry.place - 1));
    place.copy(entry.place, place.size());
    const std::lock_guard lock(mutex_);
    if (mpi_.rank + 1 < mpi_.ranks) unsent_.push_back(entry);
    if (mpi_.rank && !has_differed_) own_.push_back(entry);
}

void Watch::report(Cause cause, std::string text) {
    const std::lock_guard lock(mutex_);
    add_report(cause, std::move(text));
}

void Watch::halt(Cause cause, std::string text) {
    report(cause, "Starloom: rank " + std::to_string(mpi_.rank) + " " + text + "\n");
    for (;; std::this_thread::sleep_for(10ms)) poll();
}

void Watch::require(int mpi_status) {
    if (mpi_status) halt(Cause::Consequence, "got MPI's error " + std::to_string(mpi_status) + ".");
}

void Watch::add_report(Cause cause, std::string text) {
    if (mpi_.rank) {
        text.erase(0, text.size() - std::min(text.size(), sizeof inbox_.bytes - 1));
        text += char(cause);
        return send(0, kReport, text.data(), text.size());
    }
    exceptions_ += cause == Cause::Exception;
    if (!report_ || (cause > report_->cause && !is_shown_))
        report_ = Report{cause, std::move(text), Clock::now()};
}

// A send ends only once it has been received, so nothing is left in MPI at the end.
void Watch::send(int peer, Tag tag, const void* bytes, size_t size) {
    Sending& sending = sending_.emplace_back();
    std::memcpy(sending.packet.bytes, bytes, sending.packet.size = size);
    mpi_.issend(&sending.packet, sizeof size + size, mpi_.byte, peer, tag, mpi_.comm,
                &sending.request);
}

void Watch::send_journal() {
    constexpr size_t kMost = sizeof inbox_.bytes / sizeof(Entry);
    for (size_t at = 0; at < unsent_.size(); at += kMost) {
        send(mpi_.rank + 1, kJournal, &unsent_[at],
             std::min(kMost, unsent_.size() - at) * sizeof(Entry));
    }
    unsent_.clear();
}

bool Watch::receive(int peer, Tag tag) {
    int flag = 0;
    Mpi::Status status;
    Mpi::Handle request = 0;
    if (mpi_.iprobe(peer, tag, mpi_.comm, &flag, &status) || !flag ||
        mpi_.irecv(&inbox_, sizeof inbox_, mpi_.byte, peer, tag, mpi_.comm, &request))
        return false;
    poll_until([&] { return mpi_.test(&request, &flag, &status) || flag; });
    return flag;
}

void Watch::compare() {
    for (; !own_.empty() && !theirs_.empty(); own_.pop_front(), theirs_.pop_front()) {
        const Entry &own = own_.front(), &theirs = theirs_.front();
        if (own.stamp == theirs.stamp || !(own.has_split || theirs.has_split) || has_differed_)
            continue;
        has_differed_ = true;
        const std::string first = std::to_string(mpi_.rank - 1), second = std::to_string(mpi_.rank);
        add_report(Cause::Difference,
                   "Starloom: the ranks differ: " +
                       (std::strcmp(own.place, theirs.place)
                            ? "rank " + first + " is at " + theirs.place + ", and rank " + second +
                                  " is at " + own.place
                            : std::string(own.place) + " has other values or shapes on rank " +
                                  second + " than on rank " + first) +
                       ".\n" + kRemedy);
    }
}

void Watch::poll() {
    const std::lock_guard lock(mutex_);
    send_journal();
    std::erase_if(sending_, [&](Sending& sending) {
        int has_ended = 0;
        Mpi::Status status;
        return mpi_.test(&sending.request, &has_ended, &status) || has_ended;
    });
    while (mpi_.rank && receive(mpi_.rank - 1, kJournal)) {
        for (size_t at = 0; at < inbox_.size && !has_differed_; at += sizeof(Entry))
            std::memcpy(&theirs_.emplace_back(), inbox_.bytes + at, sizeof(Entry));
    }
    if (!is_finishing_) compare();
    while (!mpi_.rank && receive(mpi_.any_source, kReport))
        add_report(Cause(inbox_.bytes[inbox_.size - 1]), {inbox_.bytes, inbox_.size - 1});
    if (report_) judge();
}

void Watch::judge() {
    const auto age = Clock::now() - report_->time;
    const bool is_exception = report_->cause == Cause::Exception;
    if (!is_exception &&
        age < (report_->cause == Cause::Difference ? kHeldBack : kConsequenceHeldBack))
        return;
    show_report();
    if (is_exception && age < (exceptions_ < mpi_.ranks ? kPatience : kPatienceForAll)) return;
    std::this_thread::sleep_for(100ms);  // the launcher drops output that it has not read yet
    mpi_.abort(mpi_.comm, 1);
    _exit(1);
}

void Watch::show_report() {
    if (!report_ || is_shown_) return;
    is_shown_ = true;
    std::fwrite(report_->text.data(), 1, report_->text.size(), stderr);
    std::fflush(stderr);
}

void Watch::show() {
    const std::lock_guard lock(mutex_);
    show_report();
}

bool Watch::finish() {
    {
        const std::lock_guard lock(mutex_);
        is_finishing_ = true;
    }
    poll();
    const std::lock_guard lock(mutex_);
    return sending_.empty();
}

}  // namespace starloom::split
