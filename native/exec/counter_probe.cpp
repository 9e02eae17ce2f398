#include "exec/counter_probe.hpp"

#include <unistd.h>

#include <cerrno>

#ifdef __linux__
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#endif

namespace starloom {

namespace {

constexpr size_t kReadingHeadWords = 3;  // the number of members, and the two times

#ifdef __linux__
int open_event(std::string attributes, int leader) {
    return static_cast<int>(
        syscall(SYS_perf_event_open, attributes.data(), 0, -1, leader, PERF_FLAG_FD_CLOEXEC));
}
bool enable(int leader) { return ioctl(leader, PERF_EVENT_IOC_ENABLE, 0) == 0; }
#else
int open_event(std::string, int) { return errno = ENOSYS, -1; }
bool enable(int) { return false; }
#endif

}  // namespace

CounterProbe::CounterProbe(std::vector<Group> groups, int workers)
    : groups_(std::move(groups)), workers_(workers) {
    for (const Group& group : groups_) words_ += kReadingHeadWords + group.size();
}

void CounterProbe::before(int number) noexcept {
    Worker& worker = workers_[number];
    if (!worker.tried) open(worker);
    read(worker, worker.start.data());
}

void CounterProbe::after(int number, uint64_t task, uint32_t entry) noexcept {
    Worker& worker = workers_[number];
    if (!read(worker, worker.end.data())) return;
    std::lock_guard lock(worker.mutex);
    worker.rows.insert(worker.rows.end(), {task, entry});
    size_t first = 0;
    for (const Group& group : groups_) {
        size_t stop = first + kReadingHeadWords + group.size();
        for (size_t i = first + 1; i < stop; ++i) {
            worker.rows.push_back(worker.end[i] - worker.start[i]);
        }
        first = stop;
    }
}

std::vector<uint64_t> CounterProbe::take_rows() {
    std::vector<uint64_t> all;
    for (Worker& worker : workers_) {
        std::lock_guard lock(worker.mutex);
        all.insert(all.end(), worker.rows.begin(), worker.rows.end());
        worker.rows.clear();  // keeps its pages, so that a worker seldom faults on new ones
    }
    return all;
}

void CounterProbe::close() {
    for (Worker& worker : workers_) stop(worker, 0);
}

void CounterProbe::open(Worker& worker) {
    worker.tried = true;
    worker.start.resize(words_);
    worker.end.resize(words_);
    for (const Group& group : groups_) {
        int leader = -1;
        for (const std::string& attributes : group) {
            int descriptor = open_event(attributes, leader);
            if (descriptor < 0) return stop(worker, errno);
            worker.descriptors.push_back(descriptor);
            if (leader < 0) leader = descriptor;
        }
        if (!enable(leader)) return stop(worker, errno);
        worker.leaders.push_back(leader);
    }
}

bool CounterProbe::read(Worker& worker, uint64_t* words) {
    if (worker.leaders.size() < groups_.size()) return false;
    for (size_t g = 0; g < groups_.size(); ++g) {
        size_t count = kReadingHeadWords + groups_[g].size();
        ssize_t bytes = ::read(worker.leaders[g], words, count * sizeof(uint64_t));
        if (bytes != static_cast<ssize_t>(count * sizeof(uint64_t))) {
            return stop(worker, bytes < 0 ? errno : EIO), false;
        }
        words += count;
    }
    return true;
}

void CounterProbe::stop(Worker& worker, int error) {
    for (int descriptor : worker.descriptors) ::close(descriptor);
    worker.descriptors.clear();
    worker.leaders.clear();
    worker.tried = true;
    if (error) error_ = error;
}

}  // namespace starloom
