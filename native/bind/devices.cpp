#include "bind/devices.hpp"

#include <algorithm>

namespace starloom {
namespace {

enum class Overlap { None, OnHost, WithResident };

// A device gets each distinct view as an array of its own, so it can't show one argument's writes
// through another.
Overlap find_partial_overlap(std::span<const Leaf> leaves, nb::object& first, nb::object& second) {
    Overlap found = Overlap::None;
    if (leaves.size() < 2) return found;
    SmallVector<Layout, 8> layouts;
    for (const Leaf& leaf : leaves) layouts.push_back(Layout::of(view_of(leaf.array)));
    for (size_t i = 0; i < leaves.size(); ++i) {
        const Leaf& a = leaves[i];
        if (!writes(a.parameter->mode)) continue;
        for (size_t j = 0; j < leaves.size(); ++j) {
            const Leaf& b = leaves[j];
            if (!overlap(layouts[i], layouts[j]) || same_view(a.array, b.array)) continue;
            first = a.parameter->label;
            second = b.parameter->label;
            if (a.resident) return Overlap::WithResident;
            found = Overlap::OnHost;
        }
    }
    return found;
}

}  // namespace

Devices::Devices(nb::handle setup) {
    if (nb::cast<int>(setup.attr("cpus"))) places_of_kind_[kCpuKind] = place_bit(kHost);
    if (nb::object offload = setup.attr("offload"); !offload.is_none()) {
        offload_ = offload;
        directory_ = nb::cast<Directory*>(offload.attr("directory"));
    }
    for (nb::handle device : setup.attr("devices")) {
        const int kind = nb::cast<int>(device.attr("kind_code"));
        nb::object worker = device.attr("worker");
        devices_.push_back({nb::borrow(device), worker,
                            worker.is_none() ? nullptr : nb::cast<Streak*>(worker.attr("streak")),
                            kind, nb::cast<int64_t>(device.attr("capacity")),
                            nb::cast<int64_t>(device.attr("largest_buffer"))});
        places_of_kind_[kind] |= place_bit(count());
    }
}

Places Devices::places_for(Kinds kinds) const {
    Places places = 0;
    for (int kind = 0; kind < kKindCount; ++kind) {
        if (kinds >> kind & 1) places |= places_of_kind_[kind];
    }
    return places;
}

Places Devices::narrow(Places places, std::span<const Leaf> leaves, nb::handle task_name) const {
    const bool has_resident = std::ranges::any_of(leaves, [](auto& leaf) { return leaf.resident; });
    if (places == place_bit(kHost) && !has_resident) return places;
    const Places host = places & place_bit(kHost);

    nb::object first, second;
    if (Overlap overlap = find_partial_overlap(leaves, first, second); overlap != Overlap::None) {
        if (host && overlap == Overlap::OnHost) return host;
        raise(hook("partial_overlap")(first, second));
    }

    int64_t bytes = 0, largest = 0;
    Places homes = 0;
    for (const Leaf& leaf : leaves) {
        if (leaf.resident) {
            nb::object home = nb::handle(leaf.resident).attr("home");
            for (int place = 1; offload_ && place <= count(); ++place) {
                if (home.is(nb::object(worker(place).attr("device")))) homes |= place_bit(place);
            }
            continue;
        }
        if (PyDataType_REFCHK(PyArray_DESCR(leaf.array)) || !PyArray_ISNOTSWAPPED(leaf.array)) {
            if (host) return host;
            raise(hook("host_only_dtype")(leaf.parameter->label, leaf.object()));
        }
        auto repeats = [&](const Leaf& other) { return same_view(leaf.array, other.array); };
        if (std::any_of(leaves.data(), &leaf, repeats)) continue;
        const int64_t size = PyArray_NBYTES(leaf.array);
        bytes += std::min(size, INT64_MAX - bytes);  // a broadcast view can be of any size
        largest = std::max(largest, size);
    }

    const Device* roomiest = nullptr;
    for (int place = 1; place <= count(); ++place) {
        const Device& device = devices_[place - 1];
        if (!(places & place_bit(place))) continue;
        if (bytes <= device.capacity && largest <= device.largest_buffer) continue;
        places &= ~place_bit(place);
        if (!roomiest || device.capacity > roomiest->capacity) roomiest = &device;
    }
    if (!places) raise(hook("too_large")(task_name, bytes, largest, roomiest->setup));
    return places & homes ? places & homes : places;
}

bool Devices::hold_data_of(const Job& job) const {
    return hold_anything() && std::ranges::any_of(job.groups, [&](const Group* group) {
               return !directory_->overlapping(*group->region->layout).empty();
           });
}

void Devices::fetch(PyArrayObject* array, Mode mode) const {
    if (!hold_anything() || directory_->overlapping(Layout::of(view_of(array))).empty()) return;
    offload_.attr("fetch")(nb::handle(reinterpret_cast<PyObject*>(array)), reads(mode),
                           writes(mode));
}

nb::object view_key(PyArrayObject* array) {
    intptr_t words[1 + 2 * NPY_MAXDIMS];
    words[0] = reinterpret_cast<intptr_t>(PyArray_DATA(array));
    intptr_t* end = words + 1;
    for (int i = 0; i < PyArray_NDIM(array); ++i) {
        *end++ = PyArray_DIM(array, i);
        *end++ = PyArray_STRIDE(array, i);
    }
    return nb::make_tuple(nb::bytes(words, (end - words) * sizeof *end),
                          nb::handle(reinterpret_cast<PyObject*>(PyArray_DESCR(array))));
}

}  // namespace starloom
