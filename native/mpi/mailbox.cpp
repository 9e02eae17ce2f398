#include "mpi/mailbox.hpp"

#include <algorithm>

namespace starloom::mpi {
namespace {

using namespace nb::literals;

constexpr int64_t kCredit = 1 << 20;
constexpr int64_t kOverhead = 256;  // what an inline message counts for beyond its bytes
constexpr int kBatch = 64;

void unpack(nb::handle packed, nb::handle strided) {
    if (strided && PyArray_CopyInto(as_array(strided), as_array(packed)) < 0)
        throw nb::python_error();
}

void finish(nb::handle ticket, nb::handle result) {
    static Name name("finish");
    result ? ticket.attr(name.get())("result"_a = result) : ticket.attr(name.get())();
}

}  // namespace

Mailbox::Mailbox(nb::object comm, int64_t chunk_bytes, nb::object trace, nb::object on_control)
    : wire_(comm, chunk_bytes),
      rank_(nb::cast<int>(comm.attr("rank"))),
      peers_(nb::cast<int>(comm.attr("size")), {kCredit}),
      present_(peers_.size() - 1),
      trace_(trace.is_none() ? nb::object() : trace),
      on_control_(std::move(on_control)),
      defer_(hook("defer")),
      running_id_(hook("running_id")),
      clock_(nb::module_::import_("time").attr("monotonic_ns")) {}

Mailbox::Lock Mailbox::lock() {
    Lock guard(mutex_, std::try_to_lock);
    if (!guard) {
        WithoutGil unlocked;
        guard.lock();
    }
    return guard;
}

void Mailbox::send(nb::handle source, int peer, int64_t key) {
    const nb::object object = PyArray_IS_C_CONTIGUOUS(require_array(source))
                                  ? nb::borrow(source)
                                  : checked(PyArray_NewCopy(as_array(source), NPY_CORDER));
    PyArrayObject* array = as_array(object);
    const size_t size = PyArray_NBYTES(array);
    const int64_t length = size;
    Lock guard = lock();
    if (cause_ || !peers_.at(peer).present) return;
    ++messages_sent, ++posted_;
    bytes_sent += length;
    if (size <= kLargestInline && peers_[peer].credit > 0) {
        peers_[peer].credit -= length + kOverhead;
        if (trace_) record("sent", peer, key, length, now(), running_task());
        wire_.post(peer, {Kind::Inline, rank_, key, length}, {PyArray_BYTES(array), size});
        return;
    }
    offers_.emplace(key, Bulk{defer_(), nb::borrow(object), running_task(), peer, key, false});
    wire_.post(peer, {Kind::Offer, rank_, key, length});
}

void Mailbox::receive(nb::handle array, int64_t key) {
    require_array(array);
    expect({defer_(), nb::borrow(array), running_task()}, key);
}

void Mailbox::receive_bytes(nb::handle ticket, int64_t key) {
    expect({nb::borrow(ticket), {}, running_task()}, key);
}

void Mailbox::expect(Receipt receipt, int64_t key) {
    Lock guard = lock();
    if (cause_) {
        receipt.ticket.attr("finish")("cause"_a = cause_);
    } else if (auto early = early_.extract(key)) {
        deliver(std::move(receipt), early.mapped().header, early.mapped().body,
                early.mapped().time);
    } else {
        expected_.emplace(key, std::move(receipt));
    }
}

void Mailbox::send_failure(nb::bytes cause, int peer, int64_t key) {
    saw_failure = true;
    Lock guard = lock();
    ++posted_;
    if (!cause_) post_in_parts(peer, Kind::Failure, key, cause);
}

void Mailbox::send_control(int peer, nb::bytes content) {
    Lock guard = lock();
    if (!cause_) post_in_parts(peer, Kind::Control, 0, content);
}

void Mailbox::say_goodbye(nb::bytes content, nb::object cause) {
    Lock guard = lock();
    if (cause_) return;
    cause_ = std::move(cause);
    for (size_t step = 1; step < peers_.size(); ++step) {
        post_in_parts((rank_ + step) % peers_.size(), Kind::Goodbye, 0, content);
    }
    early_.clear();
    for (auto& [key, receipt] : std::exchange(expected_, {})) {
        receipt.ticket.attr("finish")("cause"_a = cause_);
    }
}

void Mailbox::post_in_parts(int peer, Kind kind, int64_t key, const nb::bytes& content) {
    std::string_view left(content.c_str(), content.size());
    for (; left.size() > kLargestInline; left.remove_prefix(kLargestInline)) {
        wire_.post(peer, {Kind::Part, rank_, 0, kLargestInline}, left.substr(0, kLargestInline));
    }
    wire_.post(peer, {kind, rank_, key, static_cast<int64_t>(left.size())}, left);
}

bool Mailbox::poll(int attempts) {
    Lock guard(mutex_, std::try_to_lock);
    if (!guard) return false;
    bool happened = read_envelopes(wire_.moving() ? 1 : attempts);
    std::vector<std::shared_ptr<Bulk>> ended;
    do {
        happened |= wire_.advance(ended);
    } while (!happened && wire_.moving() && --attempts > 0);
    for (const std::shared_ptr<Bulk>& bulk : ended) {
        if (bulk->incoming)
            record("received", bulk->peer, bulk->key, bulk->size(), now(), bulk->task);
        unpack(bulk->array, bulk->strided);
        finish(bulk->ticket, bulk->is_result ? nb::handle(bulk->array) : nb::handle());
    }
    return happened;
}

// A task may be waiting for the first envelope, so this looks for more only during a burst.
int Mailbox::read_envelopes(int attempts) {
    int opened = 0;
    for (int misses = 0; present_ && opened < kBatch;) {
        if (const Header* header = wire_.next_envelope()) {
            open(*header);
            ++opened;
            if (!std::exchange(in_burst_, true)) break;
        } else {
            in_burst_ = false;
            if (opened || ++misses >= attempts) break;
        }
    }
    return opened;
}

void Mailbox::open(const Header& header) {
    Peer& peer = peers_[header.sender];
    auto body = [&] {
        return std::string_view(reinterpret_cast<const char*>(&header + 1), header.size);
    };
    opened_ += header.kind <= Kind::Accept || header.kind == Kind::Failure;
    switch (header.kind) {
        case Kind::Inline:
            return arrive(header, body());
        case Kind::Offer:
            return arrive(header, {});
        case Kind::Accept: {
            Bulk bulk = std::move(offers_.at(header.key));
            offers_.erase(header.key);
            record("sent", bulk.peer, bulk.key, bulk.size(), now(), bulk.task);
            return wire_.start(std::move(bulk));
        }
        case Kind::Refund:
            peer.credit += header.size;
            return;
        case Kind::Part:
            peer.parts += body();
            return;
        case Kind::Failure:
            saw_failure = true;
            return arrive(header, std::exchange(peer.parts, {}).append(body()));
        case Kind::Goodbye:
            drop_peer(header.sender);
            [[fallthrough]];
        case Kind::Control:
            const std::string content = std::exchange(peer.parts, {}).append(body());
            on_control_(nb::bytes(content.data(), content.size()));
    }
}

// The peer has said goodbye, so offers to it will never be accepted.
void Mailbox::drop_peer(int peer) {
    peers_[peer].present = false;
    --present_;
    for (auto offer = offers_.begin(); offer != offers_.end();) {
        if (auto current = offer++; current->second.peer == peer) {
            finish(offers_.extract(current).mapped().ticket, {});
        }
    }
}

void Mailbox::arrive(const Header& header, std::string_view body) {
    if (auto receipt = expected_.extract(header.key)) {
        deliver(std::move(receipt.mapped()), header, body, now());
    } else if (!cause_) {
        early_.emplace(header.key, Early{header, std::string(body), now()});
    }
}

void Mailbox::deliver(Receipt receipt, const Header& header, std::string_view body, int64_t time) {
    if (header.kind == Kind::Failure) {
        nb::object cause = hook("unpickle")(nb::bytes(body.data(), body.size()));
        receipt.ticket.attr("finish")("cause"_a = cause);
        return;
    }
    nb::object result, strided;
    if (!receipt.target) {
        npy_intp size = header.size;
        receipt.target = result = checked(PyArray_SimpleNew(1, &size, NPY_UINT8));
    } else if (!PyArray_IS_C_CONTIGUOUS(as_array(receipt.target))) {
        strided = std::move(receipt.target);
        receipt.target = checked(PyArray_NewLikeArray(as_array(strided), NPY_CORDER, nullptr, 0));
    }
    PyArrayObject* target = as_array(receipt.target);
    if (PyArray_NBYTES(target) != header.size) throw std::runtime_error("a message does not fit");
    if (header.kind == Kind::Offer) {
        wire_.start({receipt.ticket, receipt.target, receipt.task, header.sender, header.key, true,
                     result.is_valid(), strided});
        ++posted_;
        return wire_.post(header.sender, {Kind::Accept, rank_, header.key, 0});
    }
    std::ranges::copy(body, PyArray_BYTES(target));
    unpack(receipt.target, strided);
    record("received", header.sender, header.key, header.size, time, receipt.task);
    finish(receipt.ticket, result);
    int64_t& owed = peers_[header.sender].owed;
    if ((owed += header.size + kOverhead) > kCredit / 4) {
        wire_.post(header.sender, {Kind::Refund, rank_, 0, std::exchange(owed, 0)});
    }
}

void Mailbox::record(const char* event, int peer, int64_t key, int64_t size, int64_t time,
                     nb::handle task) {
    if (trace_) trace_.attr(event)(peer, key, size, time, task);
}

nb::object Mailbox::activity() {
    Lock guard = lock();
    if (wire_.moves_data()) return nb::none();
    auto is_pruned = [](const auto& each) { return bool(each.first & kPrunedKey); };
    return nb::make_tuple(
        posted_, opened_,
        std::ranges::any_of(expected_, is_pruned) || std::ranges::any_of(offers_, is_pruned));
}

bool Mailbox::finished() {
    if (!cause_) return false;
    Lock guard = lock();
    return !present_ && !wire_.moving();
}

void Mailbox::free() {
    Lock guard = lock();
    wire_.free();
    on_control_.reset();  // a cycle that the garbage collector can't see
}

}  // namespace starloom::mpi
