#include "python/arrays/device_queue.hpp"

#include <pthread.h>

#include <cfenv>
#include <mutex>

#include "exec/work.hpp"

namespace starloom::arrays::device {
namespace {

constexpr size_t kMostAlarms = 1 << 16;
constexpr int64_t kLargeBytes = 4 << 20;  // so that latency is a small part of its time
constexpr uint64_t kFirstTimed = 3, kLaunchesPerSample = 64;
constexpr double kPaceNs = 10e6;  // the device has up to twice this much to go on with

std::mutex* turn = new std::mutex;
const std::function<void()>* current_section = nullptr;

}  // namespace

void exclusively(const std::function<void()>& section) {
    static PyObject* shielded = nullptr;
    if (!shielded) shielded = array_hook("run_device_section").release().ptr();
    while (!turn->try_lock()) {
        WithoutGil unlocked;
        const std::lock_guard passing(*turn);
    }
    struct Leave {
        std::mutex& mutex;
        const bool collects;
        ~Leave() {
            if (collects) PyGC_Enable();
            mutex.unlock();
        }
    } leave{*turn, bool(PyGC_Disable())};
    current_section = &section;
    checked(stop_here_at_shutdown([] { return PyObject_CallNoArgs(shielded); }));
}

template <class... Arguments>
nb::object Queue::attempt(const char* method, Arguments&&... arguments) {
    if (!fault.empty()) return {};
    try {
        return driver.attr(method)(std::forward<Arguments>(arguments)...);
    } catch (nb::python_error& error) {
        // Only a second Ctrl-C gets here, and then nobody knows what the call has done.
        if (!error.matches(PyExc_Exception)) {
            fault = "a call to its driver was interrupted";
            throw;
        }
        why_ = nb::str(driver.attr("failed")(method, error.value())).c_str();
        return {};
    }
}

// Until it has measured one it hopes for the best, so that the device gets its trial.
double Queue::launch_ns(const Costs& costs, int64_t bytes) const {
    return costs.on_device.value_or(bytes * kernels_.value_or(0.001));
}

void Queue::give_up() {
    if (fault.empty()) fault = why_;
}

Block Queue::allocate(size_t bytes) {
    const nb::object made = attempt("allocate", bytes);
    if (!made || made.is_none()) return {};
    return {made[0], nb::cast<uint64_t>(made[1]), bytes};
}

bool Queue::copy(const char* method, Address address, const char* host, int64_t bytes) {
    const Clock::time_point start = Clock::now();
    if (!attempt(method, address.block->buffer, address.offset, reinterpret_cast<uintptr_t>(host),
                 bytes))
        return false;
    if (!unfinished_ && bytes >= kLargeBytes)
        link.add(double(nanoseconds(Clock::now()) - nanoseconds(start)) / bytes);
    return true;
}

bool Queue::upload(Address to, const array::Memory& memory, array::Range range) {
    if (!copy("upload", to, memory.data + range.begin, range.size())) return false;
    counts.uploaded_bytes += range.size();
    placement.charge(transfer_ns(range.size()));
    return true;
}

bool Queue::download(Address from, const array::Memory& memory, array::Range range) {
    finish();
    if (!copy("download", from, memory.data + range.begin, range.size())) return give_up(), false;
    counts.downloaded_bytes += range.size();
    placement.charge(transfer_ns(range.size()));
    return true;
}

// A GPU has no flags for floating-point errors, so a kernel sets a byte for each step and error.
bool Queue::prepare_alarms(size_t count) {
    if (alarms_.size() + count > kMostAlarms) finish();
    if (alarm_flags_.buffer) return true;
    const std::vector<char> zeros(4 * kMostAlarms);
    Block block = allocate(zeros.size());
    if (!block.buffer || !copy("upload", {&block, 0}, zeros.data(), zeros.size())) return false;
    return alarm_flags_ = std::move(block), true;
}

void Queue::read_alarms() {
    const auto alarms = std::exchange(alarms_, {});
    std::vector<char> flags(4 * alarms.size());
    const int64_t all = flags.size();
    if (alarms.empty() || !copy("download", {&alarm_flags_, 0}, flags.data(), all) ||
        std::ranges::count(flags, 0) == all)
        return;
    for (const char* flag = flags.data(); const auto& [site, name] : alarms) {
        const int raised = flag[0] * FE_DIVBYZERO | flag[1] * FE_OVERFLOW | flag[3] * FE_INVALID;
        const array::Warning warning{site, name, raised & site->watched};
        if (warning.exceptions && !std::ranges::count(log.warnings, warning))
            log.warnings.push_back(warning);
        flag += 4;
    }
    std::ranges::fill(flags, 0);
    if (!copy("upload", {&alarm_flags_, 0}, flags.data(), all)) alarm_flags_ = {};
}

bool Queue::launch(nb::handle kernel, array::DeviceCode& code, std::span<const Address> addresses,
                   uint64_t number, Costs& costs, int64_t bytes, nb::handle label) {
    if (!prepare_alarms(code.alarms.size())) return false;
    code.words[0] = alarms_.size();
    std::vector<int64_t> parameters;
    parameters.reserve(addresses.size() + 1 + code.words.size());
    nb::list buffers;
    auto point_into = [&](const Block& block, int64_t offset) {
        parameters.push_back(block.address + offset);
        if (!block.address) buffers.append(block.buffer);
    };
    for (const auto& [block, offset] : addresses) point_into(*block, offset);
    point_into(alarm_flags_, 0);
    parameters.insert(parameters.end(), code.words.begin(), code.words.end());

    // A driver may still be preparing the kernel during its first launch.
    const uint64_t count = costs.launches + 1;
    const bool learns = count > 1 && (count <= kFirstTimed || count % kLaunchesPerSample == 0);
    const bool is_timed = learns || count == 1 || !label.is_none();
    if (!attempt("launch", kernel, code.groups, nb::bytes(parameters.data(), 8 * parameters.size()),
                 buffers, is_timed, label))
        return false;
    ++costs.launches, ++counts.launches;
    unfinished_ = number;
    alarms_.insert(alarms_.end(), code.alarms.begin(), code.alarms.end());
    const double expected_ns = launch_ns(costs, bytes);
    if (is_timed) samples_.push_back({learns ? &costs : nullptr, bytes, expected_ns});
    counts.busy_ns += expected_ns;
    unpaced_ns_ += kLaunchNs + expected_ns;
    if (count == kFirstTimed && !costs.on_device.samples) finish();
    if (unpaced_ns_ > kPaceNs) wait("pace");
    return true;
}

bool Queue::wait(const char* method) {
    unpaced_ns_ = 0;
    const nb::object durations = attempt(method);
    if (!durations) return give_up(), samples_.clear(), false;
    for (nb::handle seconds : durations) {
        const auto [costs, bytes, counted_ns] = samples_.front();
        samples_.pop_front();
        const double ns = nb::cast<double>(seconds) * 1e9;
        counts.busy_ns += ns - counted_ns;
        if (costs) costs->on_device.add(ns), costs->of_launches.add(ns);
        if (costs && bytes >= kLargeBytes) kernels_.add(ns / bytes);
    }
    return true;
}

void Queue::finish() {
    if (!unfinished_) return;
    wait("finish");
    read_alarms();
    unfinished_ = 0;
}

void bind_queue(nb::module_& module) {
    module.def("run_device_section", [] { (*current_section)(); }, locked);
    pthread_atfork(nullptr, nullptr, [] {
        turn = new std::mutex;
        if (queue.driver) queue.fault = "this process was forked while the device was working";
    });
}

}  // namespace starloom::arrays::device
