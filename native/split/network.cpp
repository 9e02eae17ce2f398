#include "split/network.hpp"

#include "split/pieces.hpp"

namespace starloom::split {
namespace {

constexpr int64_t kMostSendingBytes = 32 << 20, kMostPostedBytes = 8 << 20;
constexpr size_t kMostPosted = 32;
// Each waking takes time from a worker on the same core.
constexpr std::chrono::milliseconds kMovingPause(2), kUsualPause(20);

}  // namespace

Network::Network(const Mpi& mpi) : mpi(mpi) {
    thread_ = std::thread([this] { keep_moving(); });
}

void Network::keep_moving() {
    auto watched = std::chrono::steady_clock::now();
    for (std::unique_lock lock(mutex_); !is_closed_;) {
        closing_.wait_for(lock, advance() ? kMovingPause : kUsualPause);
        if (std::chrono::steady_clock::now() - watched < kUsualPause) continue;
        lock.unlock();
        watch.poll();
        watched = std::chrono::steady_clock::now();
        lock.lock();
    }
}

// Once all ranks have met here, each message of the watch has been received too.
void Network::close() {
    poll_until([&] {
        const std::lock_guard lock(mutex_);
        return !advance();
    });
    poll_until([&] { return watch.finish(); });
    int64_t nothing = 0, result;
    Mpi::Handle request = 0;
    watch.require(mpi.iallreduce(&nothing, &result, 1, mpi.int64, mpi.maximum, mpi.comm, &request));
    Transfer meeting{.peer = 0, .bytes = 0, .request = request};
    poll_until([&] { return watch.poll(), has_ended(meeting); });
    {
        const std::lock_guard lock(mutex_);
        is_closed_ = true;
    }
    closing_.notify_one();
    thread_.join();
    watch.show();
}

bool Network::has_ended(Transfer& transfer) {
    int flag = transfer.has_ended;
    Mpi::Status status;
    if (!flag) watch.require(mpi.test(&transfer.request, &flag, &status));
    return transfer.has_ended = flag;
}

bool Network::advance() {
    for (; !sends_.empty() && has_ended(sends_.front()); sends_.pop_front())
        sending_bytes_ -= sends_.front().bytes;
    for (; posted_ < std::min(receives_.size(), kMostPosted) && posted_bytes_ < kMostPostedBytes;
         ++posted_) {
        Transfer& next = receives_[posted_];
        next.copy.reset(new char[next.bytes]);
        posted_bytes_ += next.bytes;
        watch.require(mpi.irecv(next.copy.get(), next.bytes, mpi.byte, next.peer, kData, mpi.comm,
                                &next.request));
    }
    if (posted_) has_ended(receives_.front());
    return posted_ || !sends_.empty();
}

void Network::send(int peer, uint64_t exchange, const char* data, const Layout& view) {
    bool is_beyond = false;
    poll_until([&] {
        const std::lock_guard lock(mutex_);
        if (sending_bytes_ >= kMostSendingBytes) advance();
        is_beyond = sending_bytes_ >= kMostSendingBytes;
        return !is_beyond || sends_.front().exchange == exchange;
    });
    Transfer transfer{peer, bytes_in(view), exchange};
    try {
        is_beyond ? void(transfer.pooled_copy = HostBuffer(transfer.bytes))
                  : transfer.copy.reset(new char[transfer.bytes]);
    } catch (const std::bad_alloc&) {
        halt_for_memory();
    }
    char* const copy = is_beyond ? transfer.pooled_copy.data() : transfer.copy.get();
    pack(copy, data, view);
    ++messages_sent, bytes_sent += transfer.bytes;
    const std::lock_guard lock(mutex_);
    watch.require(
        mpi.isend(copy, transfer.bytes, mpi.byte, peer, kData, mpi.comm, &transfer.request));
    sending_bytes_ += transfer.bytes;
    sends_.push_back(std::move(transfer));
    advance();
}

void Network::halt_for_memory() {
    const std::string failure = HostPool::shared().spill().failure();
    watch.halt(Watch::Cause::Exception, "has run out of memory for its arrays" +
                                            (failure.empty() ? "" : ": " + failure) + ".");
}

void Network::expect(int peer, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    receives_.push_back({peer, bytes});
}

void Network::receive(char* data, const Layout& view) {
    std::unique_ptr<char[]> copy;
    poll_until([&] {
        const std::lock_guard lock(mutex_);
        advance();
        Transfer& first = receives_.front();
        if (!first.has_ended) return false;
        copy = std::move(first.copy);
        --posted_, posted_bytes_ -= first.bytes;
        receives_.pop_front();
        return true;
    });
    unpack(data, view, copy.get());
}

void Network::finish(Mpi::Handle request) {
    Transfer step{.peer = 0, .bytes = 0, .request = request};
    poll_until([&] { return has_ended(step); });
}

void Network::find_maxima(std::span<int64_t> values) {
    const std::vector<int64_t> own(values.begin(), values.end());
    Mpi::Handle request = 0;
    watch.require(mpi.iallreduce(own.data(), values.data(), values.size(), mpi.int64, mpi.maximum,
                                 mpi.comm, &request));
    finish(request);
}

void Network::combine_bits(const char* own, char* all, int bytes) {
    Mpi::Handle request = 0;
    watch.require(mpi.iallreduce(own, all, bytes, mpi.byte, mpi.bitwise_or, mpi.comm, &request));
    finish(request);
}

void Network::broadcast(char* data, int bytes, int root) {
    Mpi::Handle request = 0;
    watch.require(mpi.ibcast(data, bytes, mpi.byte, root, mpi.comm, &request));
    finish(request);
}

}  // namespace starloom::split
