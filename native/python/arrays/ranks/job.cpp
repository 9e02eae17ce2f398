#include "python/arrays/ranks/job.hpp"

#include "python/arrays/sites.hpp"
#include "python/arrays/workers.hpp"
#include "python/hashing.hpp"
#include "split/pieces.hpp"

namespace starloom::arrays::ranks {
namespace {

constexpr int64_t kHashedAtOnce = 16 << 10;  // bytes

// The sign of a NaN depends on how a rank happened to fuse its operations.
void clear_signs_of_nans(std::span<uint32_t> words) {
    for (uint32_t& word : words)
        word = word == 0xffc00000 || word == 0xfff80000 ? word & 0x7fffffff : word;
}

}  // namespace

bool splits_here() { return job && job->is_open() && job->is_its_thread() && !is_inside_task(); }

Job::Job(const split::Mpi& mpi, int64_t room, nb::object describe)
    : network(mpi), rank(mpi.rank), ranks(mpi.ranks), room(room), describe_(std::move(describe)) {
    turn_.memory = array::Memory::allocate(turn_.bytes = 1);
    turn_.handles = 1;
    log.messenger = this;
}

void Job::close() {
    is_open_ = false;
    log.messenger = nullptr;
    const WithoutGil unlocked;
    network.close();
}

void Job::mix(uint64_t word) { stamp_ = hash_bytes(&word, sizeof word, stamp_); }

void Job::mix_bytes(const char* data, const Layout& view) {
    std::vector<Layout> chunks;
    split::find_chunks(view, kHashedAtOnce, chunks);
    uint32_t words[kHashedAtOnce / 4];
    for (const Layout& chunk : chunks) {
        const size_t bytes = split::bytes_in(chunk);
        split::pack(reinterpret_cast<char*>(words), data, chunk);
        clear_signs_of_nans({words, bytes / 4});
        stamp_ = hash_bytes(words, bytes, stamp_);
    }
}

void Job::mix_view(const Layout& view) { mix(LayoutHash()(view)); }

void Job::end_step() {
    const Line& line = current_line();
    auto known = places_.find(&line);
    if (known == places_.end()) {
        const nb::str place(describe_(or_none(line.code), line.instruction));
        known = places_.emplace(&line, place.c_str()).first;
    }
    end_step(known->second);
}

void Job::end_step(std::string_view place) { network.watch.add_entry(stamp_, has_split, place); }

std::optional<int64_t> Job::meet(int64_t vote) {
    if (turn_.uses) flush({});  // a rank that has not got here may be waiting for those
    wait_through(log.last_launch());
    const int64_t own = stamp_ >> 1;
    int64_t values[] = {own, -own, has_split, vote};
    const WithoutGil unlocked;
    network.find_maxima(values);
    if (values[0] == -values[1]) return values[3];
    if (!values[2]) return {};
    network.watch.halt(split::Watch::Cause::Consequence, "differs from some other rank.");
}

void Job::split(Storage& storage, const split::Home& home) {
    array::Buffer& buffer = storage.buffer;
    buffer.split = new split::Record{home, ++buffers_};
    storages[buffers_] = &storage;
    has_split = true;
    const split::Range own = home.bytes_of(rank);
    if (int64_t(buffer.bytes) >= 8 * array::limits.tile)
        buffer.part = {own.begin, own.end, home.plane_bytes()};
}

void Job::unsplit(Storage& storage) {
    storages.erase(storage.buffer.split->number);
    delete std::exchange(storage.buffer.split, nullptr);
    storage.buffer.part = {};
}

void Job::require_usable() const {
    if (splits_here()) return;
    throw std::runtime_error(
        std::string("this array is split among the MPI ranks, and ") +
        (is_open_ ? "only the program's main thread can use it, outside tasks. Give the thread "
                    "`array.__array__()`, which gathers it"
                  : "this process can no longer reach them: it has forked, or the job has ended") +
        ". To run each rank as a program of its own, set STARLOOM_SPLIT=0.");
}

std::vector<array::Operation> Job::operations_for(std::span<const split::Message> messages,
                                                  array::Site& site) {
    using Kind = array::Operation::Kind;
    std::vector<array::Operation> operations;
    ++exchanges_;
    for (const bool is_sent : {true, false}) {
        for (const split::Message& message : messages) {
            if (message.is_sent != is_sent) continue;
            const Layout& bytes = message.bytes;
            array::Operation& operation = operations.emplace_back();
            operation.kind = is_sent ? Kind::Send : Kind::Receive;
            operation.site = &site;
            operation.message = {message.peer, exchanges_};
            operation.input_count = 1;
            operation.ndim = std::max(bytes.axis_count, 1);
            operation.shape = {1};
            array::Operand data{message.buffer, nullptr, int(bytes.run), bytes.start, {}};
            for (int d = 0; d < bytes.axis_count; ++d) {
                operation.shape[d] = bytes.axes[bytes.axis_count - 1 - d].count;
                data.strides[d] = bytes.axes[bytes.axis_count - 1 - d].stride;
            }
            const array::Operand turn{&turn_, nullptr, 1, 0, {}};
            operation.out = is_sent ? turn : data;
            operation.in[0] = is_sent ? data : turn;
        }
    }
    return operations;
}

// A receive keeps its worker until the bytes are there, so it gives way to all other work.
void Job::prepare(array::Kernel& kernel, const array::Operation& operation) {
    using Reach = array::Stream::Reach;
    const bool is_sent = operation.kind == array::Operation::Kind::Send;
    const array::Operand& operand = is_sent ? operation.in[0] : operation.out;
    array::Memory* memory = operand.buffer->memory;
    kernel.ndim = operation.ndim;
    kernel.shape = kernel.block = operation.shape;
    kernel.priority = is_sent ? 1 : INT64_MIN / 2;  // below any of a Wavefront
    kernel.streams = {{.memory = memory,
                       .data = memory->data + operand.offset,
                       .size = operand.size,
                       .reach = Reach::Pointwise,
                       .is_written = !is_sent,
                       .shares_written_memory = true,  // so its gaps don't count
                       .strides = operand.strides},
                      {.memory = turn_.memory,
                       .data = turn_.memory->data,
                       .size = 1,
                       .reach = Reach::Whole,
                       .is_written = true,
                       .strides = {}}};
    const Layout view = operation.layout_of(operand);
    const auto message = operation.message;
    char* const data = memory->data;
    if (!is_open_) {
        kernel.message = [] {};
    } else if (is_sent) {
        kernel.message = [=, this] { network.send(message.peer, message.exchange, data, view); };
    } else {
        network.expect(message.peer, split::bytes_in(view));
        kernel.message = [=, this] { network.receive(data, view); };
    }
}

void Job::on_no_memory() {
    if (!is_open_) std::abort();
    network.halt_for_memory();
}

}  // namespace starloom::arrays::ranks
