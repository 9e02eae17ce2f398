#include "split/exchange.hpp"

#include "split/pieces.hpp"

namespace starloom::split {
namespace {

constexpr int64_t kLargestMessage = 4 << 20;
constexpr size_t kMostCopies = 64;  // of one buffer, between two ranks

// The bytes of one operand that each rank's slab uses.
class Usage {
  public:
    Usage(const array::Operation& operation, const array::Operand& operand, const Slabs& slabs)
        : operation_(operation),
          operand_(operand),
          slabs_(slabs),
          home_(operand.buffer->split->home),
          length_(slabs.spread.length),
          is_read_(&operand != &operation.out),
          shift_(is_read_ && operation.kind == array::Operation::Kind::Roll
                     ? operation.shifts[slabs.axis]
                     : 0) {}

    // Calls `visit(peer, is_own, piece)` for each piece that one of the two ranks owns and the
    // other uses. Both come to the pieces between them in the same order.
    template <class Visit>
    void for_each_piece(int rank, Visit&& visit) const {
        std::vector<Layout> pieces;
        for (const bool is_own : {true, false}) {
            std::vector<int> peers = is_own ? users_of(rank) : owners_for(rank);
            std::ranges::sort(peers);
            peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
            std::erase(peers, rank);
            for (int peer : peers) {
                pieces.clear();
                for_each_view(is_own ? peer : rank, [&](const Layout& view) {
                    find_pieces(view, home_, is_own ? rank : peer, is_read_, pieces);
                });
                for (const Layout& piece : pieces) visit(peer, is_own, piece);
            }
        }
    }

  private:
    Layout view_of(Range indices) const {
        array::Extents shape = operation_.shape;
        shape[slabs_.axis] = indices.length();
        const int64_t offset = operand_.offset + indices.begin * operand_.strides[slabs_.axis];
        return Layout::of({reinterpret_cast<void*>(offset), operand_.size, operation_.ndim,
                           shape.data(), operand_.strides.data()});
    }

    template <class Visit>
    void for_each_view(int rank, Visit&& visit) const {
        const Range slab = slabs_.spread.share(rank);
        for (const int64_t by : {length_ - shift_, -shift_}) {
            const Range indices = Range{slab.begin + by, slab.end + by}.within({0, length_});
            if (!slab.empty() && !indices.empty()) visit(view_of(indices));
        }
    }

    std::vector<int> owners_for(int user) const {
        std::vector<int> owners;
        for_each_view(user, [&](const Layout& view) { find_owners(view, home_, owners); });
        return owners;
    }

    // It solves for the indices whose span meets the owner's bytes in some plane.
    std::vector<int> users_of(int owner) const {
        std::vector<int> users;
        const Range own = home_.bytes_of(owner);
        if (own.empty()) return users;
        const Layout first = within_plane(view_of({0, 1}), home_);
        const int64_t plane = home_.plane_bytes(), given = operand_.strides[slabs_.axis];
        const int64_t stride = given % plane ? given : 0, reach = stride * (length_ - 1);
        for (int64_t at = (first.start + std::min<int64_t>(reach, 0)) / plane * plane;
             at < first.end() + std::max<int64_t>(reach, 0); at += plane) {
            // Index i meets them if `low < i * stride < high`.
            const int64_t low = at + own.begin - first.end(), high = at + own.end - first.start;
            Range indices = low < 0 && 0 < high ? Range{0, length_} : Range{};
            if (stride > 0) indices = {floor_of(low, stride) + 1, ceiling_of(high, stride)};
            if (stride < 0) indices = {floor_of(-high, -stride) + 1, ceiling_of(-low, -stride)};
            indices = indices.within({0, length_});
            for (const int64_t by : {shift_, shift_ - length_}) {
                slabs_.spread.for_each_owner({indices.begin + by, indices.end + by},
                                             [&](int rank) { users.push_back(rank); });
            }
        }
        return users;
    }

    const array::Operation& operation_;
    const array::Operand& operand_;
    const Slabs& slabs_;
    const Home& home_;
    const int64_t length_;
    const bool is_read_;
    const int64_t shift_;
};

// Takes off the ends of the piece that the copies have. Sending those again would write over what
// earlier operations read, and so keep them from being fused with later ones.
void leave_out(Layout& piece, const std::vector<Layout>& copies) {
    for (bool has_shrunk = true; has_shrunk && piece.run;) {
        has_shrunk = false;
        for (const Layout& copy : copies) {
            Layout moved = copy;
            moved.start = piece.start, moved.run = piece.run;
            const int64_t end = piece.start + piece.run;
            const Range both = Range{piece.start, end}.within({copy.start, copy.start + copy.run});
            if (!(moved == piece) || both.empty() || (both.begin > piece.start && both.end < end))
                continue;
            if (both.begin == piece.start) piece.start = both.end;
            piece.run -= both.length();
            has_shrunk = true;
        }
    }
}

void add_messages(Message message, std::vector<Message>& messages) {
    if (!message.is_sent) message.buffer->split->copied_bytes += room_for(message.bytes);
    std::vector<Layout> chunks;
    find_chunks(message.bytes, kLargestMessage, chunks);
    for (const Layout& chunk : chunks) message.bytes = chunk, messages.push_back(message);
}

}  // namespace

void Record::note_write(const Layout& view) {
    auto is_outdated = [&](const Layout& copy) { return overlap(copy, view); };
    for (auto* side : {&held, &lent}) {
        for (auto& [peer, copies] : *side) std::erase_if(copies, is_outdated);
        std::erase_if(*side, [](const auto& entry) { return entry.second.empty(); });
    }
    std::erase_if(everywhere, is_outdated);
}

void find_fetches(const array::Operation& operation, const array::Operand& input,
                  const Slabs& slabs, int rank, std::vector<Message>& messages) {
    Record& record = *input.buffer->split;
    Usage(operation, input, slabs).for_each_piece(rank, [&](int peer, bool is_own, Layout piece) {
        std::vector<Layout>& copies = (is_own ? record.lent : record.held)[peer];
        leave_out(piece, copies);
        if (piece.empty()) return;
        if (copies.size() == kMostCopies) copies.erase(copies.begin());
        copies.push_back(piece);
        add_messages({peer, is_own, input.buffer, piece}, messages);
    });
}

void find_returns(const array::Operation& operation, const Slabs& slabs, int rank,
                  std::vector<Message>& messages) {
    Usage(operation, operation.out, slabs)
        .for_each_piece(rank, [&](int peer, bool is_own, const Layout& piece) {
            add_messages({peer, !is_own, operation.out.buffer, piece}, messages);
        });
}

}  // namespace starloom::split
