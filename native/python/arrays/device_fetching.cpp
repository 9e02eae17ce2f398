// Brings an array back from the device, or only the part that the program reads.
#include "array/items.hpp"
#include "python/arrays/device_held.hpp"
#include "python/arrays/elementwise.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/sites.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays::device {
namespace {

constexpr int kMostPartsFetched = 16;  // beyond that, the program is reading element by element

void fetch_range(array::Memory& memory, array::Range range, bool drops) {
    bool is_kept = true;
    when_started([&] { return memory.is_behind; },
                 [&] {
                     is_kept = copies.bring_to_host(memory, range);
                     if (is_kept && drops) copies.drop(memory);
                 });
    if (!is_kept) raise(array_hook("lost_on_device")(queue.fault.c_str()));
}

// It starts the recorded work that writes the array.
bool is_worth_fetching_in_parts(Array& array) {
    array::Buffer& buffer = array.storage->buffer;
    if (!is_preferred() || array.storage->lent_to) return false;
    const array::Demand demand{&buffer, false};
    while (buffer.writes) flush({{&demand, 1}});
    return buffer.memory && buffer.memory->is_behind &&
           buffer.memory->copy->parts_fetched++ < kMostPartsFetched;
}

bool is_readable(array::Buffer& buffer) {
    report_warnings();
    if (buffer.memory->is_being_written()) wait_through(buffer.memory->written_in);
    return !buffer.writes && !buffer.is_lost && !has_unchecked_results;
}

}  // namespace

bool fetch(std::span<const array::Demand> demands) {
    for (const auto& [buffer, for_writing] : demands) {
        array::Memory* memory = buffer->memory;
        if (memory && (for_writing ? memory->copy != nullptr : memory->is_behind))
            return fetch_range(*memory, {0, int64_t(memory->bytes)}, for_writing), true;
    }
    return false;
}

bool fetch_element(Array& array, int64_t offset) {
    if (!is_worth_fetching_in_parts(array)) return false;
    fetch_range(*array.storage->buffer.memory, {offset, offset + array.item_size}, false);
    return is_readable(array.storage->buffer);
}

bool fetch_view(Array& array) {
    static bool is_gathering = false;
    array::Buffer& buffer = array.storage->buffer;
    if (is_gathering || !array.count || size_t(array.count * array.item_size) > buffer.bytes / 8 ||
        !is_worth_fetching_in_parts(array))
        return false;
    const Layout span = array.layout();
    if (span.extent() <= 4 * array.count * array.item_size || array.ndim > array::kMaxAxes) {
        fetch_range(*buffer.memory, {span.start, span.end()}, false);
        return is_readable(buffer);
    }
    // A column spans its whole array, so a kernel packs it first.
    nb::object packed;
    const nb::object error = exception_from([&] {
        is_gathering = true;
        if ((packed = copy_of(array, array.type, 'C'))) settle(lazy(packed), false, "reading it");
    });
    is_gathering = false;
    if (error) raise(error);
    if (!packed) return false;
    when_started([] { return true; },
                 [&] {
                     array::copy_box(array.data(), array.strides(), lazy(packed).data(),
                                     lazy(packed).strides(), array.shape, array.ndim,
                                     array.item_size);
                 });
    return is_readable(buffer);
}

}  // namespace starloom::arrays::device
