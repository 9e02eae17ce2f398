#include "python/arrays/ranks/gathering.hpp"

#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "split/pieces.hpp"

namespace starloom::arrays::ranks {
namespace {

using split::room_for;

constexpr int64_t kGatheredAtOnce = 1 << 20;
constexpr size_t kMostViewsEverywhere = 8;

enum Step : uint64_t { kGather = 1000, kElement, kCloseView, kAllWhole };

int64_t open_bytes = 0;  // of the views that NumPy's own code has

Layout all_of(const array::Buffer& buffer) {
    return Layout::of({nullptr, int64_t(buffer.bytes), 0, nullptr, nullptr});
}

void require_room(const Layout& view, const char* cause) {
    if (open_bytes + room_for(view) <= job->room) return;
    PyErr_Format(PyExc_MemoryError,
                 "every rank would need %lld MB of an array that is split among them, but one has "
                 "room for %lld MB. The cause is: %s. Take a smaller part and copy it, or use "
                 "operations that have a distributed form.",
                 (long long)split::ceiling_of(open_bytes + room_for(view), 1'000'000),
                 (long long)(job->room / 1'000'000), cause);
    throw nb::python_error();
}

// Where several ranks have parts, each has zeros for the others', and MPI combines them in a tree.
void copy_to_all(char* data, const Layout& view, const split::Home& home) {
    std::vector<Layout> chunks, pieces;
    std::vector<char> own, all;
    split::find_chunks(view, kGatheredAtOnce, chunks);
    const WithoutGil unlocked;
    for (const Layout& chunk : chunks) {
        const int64_t bytes = split::bytes_in(chunk);
        const Layout flat = split::within_plane(chunk, home);
        const int64_t at = flat.start % home.plane_bytes();
        const int first = home.rows.owner(at / home.row_bytes);
        const bool has_one_owner = at + flat.extent() <= home.bytes_of(first).end;
        if (has_one_owner && !chunk.axis_count) {
            job->network.broadcast(data + chunk.start, bytes, first);
            continue;
        }
        all.resize(bytes);
        if (has_one_owner) {
            if (first == job->rank) split::pack(all.data(), data, chunk);
            job->network.broadcast(all.data(), bytes, first);
        } else {
            pieces.clear(), own.clear();
            split::find_pieces(chunk, home, job->rank, false, pieces);
            for (const Layout& piece : pieces) {
                own.resize(own.size() + split::bytes_in(piece));
                split::pack(own.data() + own.size() - split::bytes_in(piece), data, piece);
            }
            std::ranges::fill(all, 0);
            split::unpack(data, chunk, all.data());
            const char* saved = own.data();
            for (const Layout& piece : pieces)
                split::unpack(data, piece, saved), saved += split::bytes_in(piece);
            own.resize(bytes);
            split::pack(own.data(), data, chunk);
            job->network.combine_bits(own.data(), all.data(), bytes);
        }
        split::unpack(data, chunk, all.data());
    }
}

void note_gathered(const char* cause, int64_t bytes) {
    if (log.times_lines) current_line().delays[cause].gathered_bytes += bytes;
}

void gather_view(Array& array, const Layout& view, const char* cause) {
    job->require_usable();
    array::Buffer& buffer = array.storage->buffer;
    split::Record& record = *buffer.split;
    if (view.empty() || std::ranges::count(record.everywhere, view)) return;
    require_room(view, cause);
    job->mix(kGather), job->mix(record.number), job->mix_view(view);
    job->end_step();
    settle_here(array, true, cause);  // what waits to run may read older copies
    bool has_room = true;
    try {
        buffer.memory->provide(view);
    } catch (const std::bad_alloc&) {
        has_room = false;
    }
    if (*job->meet(!has_room)) {
        set_out_of_memory("another rank has no room for its copy of a split array");
        throw nb::python_error();
    }
    copy_to_all(buffer.memory->data, view, record.home);
    if (record.everywhere.size() == kMostViewsEverywhere)
        record.everywhere.erase(record.everywhere.begin());
    record.everywhere.push_back(view);
    record.copied_bytes += room_for(view);
    note_gathered(cause, split::bytes_in(view));
}

// A loop that reads an array bit by bit is quicker once each rank has all of it.
bool is_better_whole(array::Buffer& buffer, int64_t wanted_bytes) {
    const int64_t bytes = buffer.bytes;
    const int64_t so_far = buffer.split->gathering_cost;
    const int64_t meeting_bytes = array::limits.tile / 2;  // what could be copied in its time
    buffer.split->gathering_cost += wanted_bytes + meeting_bytes;
    return open_bytes + bytes <= job->room &&
           (bytes < 4 * split::smallest_split(job->ranks) || so_far >= bytes + meeting_bytes);
}

void give_back_pages(Array& array) {
    array::Buffer& buffer = array.storage->buffer;
    split::Record& record = *buffer.split;
    record.copied_bytes = 0;
    if (!buffer.part.period) return;
    settle_here(array, true, "its copies are dropped");
    if (!buffer.memory->sparse) return;
    std::vector<split::Range> kept{{int64_t(buffer.bytes), int64_t(buffer.bytes)}};
    auto keep = [&](const Layout& view) { kept.push_back({view.start, view.end()}); };
    for (int64_t at = 0; at < int64_t(buffer.bytes); at += buffer.part.period)
        kept.push_back({at + buffer.part.begin, at + buffer.part.end});
    for (const auto& [owner, copies] : record.held) std::ranges::for_each(copies, keep);
    std::ranges::for_each(record.everywhere, keep);
    std::ranges::sort(kept, {}, &split::Range::begin);
    int64_t end = 0;
    for (const split::Range& range : kept) {
        if (range.begin > end) buffer.memory->give_back(end, range.begin);
        end = std::max(end, range.end);
    }
}

}  // namespace

void gather(Array& array, const char* cause) { gather_view(array, array.layout(), cause); }

void make_whole(Array& array, const char* cause) {
    array::Buffer& buffer = array.storage->buffer;
    gather_view(array, all_of(buffer), cause);
    settle_here(array, true, cause);
    buffer.memory->part = {};
    job->unsplit(*array.storage);
}

// The collector may have freed an array on some ranks only. No rank can use that one again.
void make_all_whole(const char* cause, bool must) {
    job->mix(kAllWhole);
    int64_t total = 0;
    for (uint64_t next = 0;;) {
        auto found = job->storages.lower_bound(next);
        while (found != job->storages.end() && !found->second->buffer.handles) ++found;
        const bool has_one = found != job->storages.end();
        const nb::object array = has_one ? bytes_of(*found->second) : nb::object();
        const int64_t own = has_one ? found->first : INT64_MAX, number = *job->meet(own);
        if (number == INT64_MAX) return;
        next = number;
        if (*job->meet(own != number)) continue;
        ++next;
        if (!must && total + lazy(array).count > job->room) continue;
        total += lazy(array).count;
        make_whole(lazy(array), cause);
    }
}

nb::object read_element(Array& array, int64_t offset) {
    constexpr char kCause[] = "reading one element";
    job->require_usable();
    array::Buffer& buffer = array.storage->buffer;
    if (is_better_whole(buffer, 0)) return make_whole(array, kCause), nb::object();
    job->mix(kElement), job->mix(buffer.split->number), job->mix(offset), job->mix(array.item_size);
    job->end_step();
    settle_here(array, false, kCause);
    buffer.note_read();
    job->meet();
    std::vector<Layout> pieces;
    split::find_pieces(
        Layout::of({reinterpret_cast<void*>(offset), array.item_size, 0, nullptr, nullptr}),
        buffer.split->home, job->rank, false, pieces);
    alignas(16) char own[array::kLargestItem] = {}, all[array::kLargestItem];
    for (const Layout& piece : pieces)
        split::pack(own + piece.start - offset, buffer.memory->data, piece);
    {
        const WithoutGil unlocked;
        job->network.combine_bits(own, all, array.item_size);
    }
    return checked(PyArray_Scalar(all, array.dtype(), nullptr));
}

bool open_view(Array& array, bool for_writing, const char* cause) {
    job->require_usable();
    array::Buffer& buffer = array.storage->buffer;
    const Layout view = array.layout();
    if (is_better_whole(buffer, split::bytes_in(view))) return make_whole(array, cause), false;
    gather_view(array, view, cause);
    settle_here(array, for_writing, cause);
    buffer.note_read();
    ++buffer.split->open_views;
    open_bytes += room_for(view);
    return true;
}

// Every rank has made the same changes to its copy, the owners among them.
void close_view(Array& array, bool for_writing, const char* cause, bool has_failed) {
    const Layout view = array.layout();
    open_bytes -= room_for(view);
    array::Buffer& buffer = array.storage->buffer;
    if (!buffer.split) return;
    split::Record& record = *buffer.split;
    if (for_writing) record.note_write(view), job->mix_bytes(buffer.memory->data, view);
    if (--record.open_views || has_failed) return;
    job->mix(kCloseView);
    job->end_step();
    if (*job->meet(array.storage->is_exposed())) return make_whole(array, cause);
    if (room_for(view) < split::smallest_split(job->ranks)) return trim(array);
    record.everywhere.clear();
    give_back_pages(array);
}

void trim(Array& array) {
    const array::Buffer& buffer = array.storage->buffer;
    const int64_t allowed = buffer.bytes / job->ranks + 64 * array::limits.tile;
    if (buffer.split->copied_bytes > allowed) give_back_pages(array);
}

}  // namespace starloom::arrays::ranks
