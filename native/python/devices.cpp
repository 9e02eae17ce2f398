#include "python/devices.hpp"

#include <algorithm>
#include <bit>

#include "python/arguments/overlaps.hpp"

namespace starloom {
namespace {

bool is_placed(const Node& node) { return node.kind == Kind::Array && node.has(kArgument); }

// If this array has to stay on the host, the name of the hook that makes the error. Otherwise null.
const char* reason_for_host(const Node& node) {
    if (!node.array() || !node.has(kArgument)) return nullptr;
    if (node.kind == Kind::Resident) return nullptr;
    if (PyDataType_REFCHK(PyArray_DESCR(node.array())) || !PyArray_ISNOTSWAPPED(node.array()))
        return "host_only_dtype";
    const bool is_fixed = node.has(kHostOnly) || (node.has(kPinned) && node.parent >= 0) ||
                          (node.has(kCaptured) && writes(node.mode));
    return is_fixed ? "host_only_object" : nullptr;
}

}  // namespace

Devices::Devices(nb::handle setup) {
    if (nb::cast<int>(setup.attr("cpus"))) places_of_kind_[kCpuKind] = place_bit(kHost);
    if (nb::object coherence = setup.attr("coherence"); !coherence.is_none()) {
        coherence_ = coherence;
        directory_ = nb::cast<Directory*>(coherence.attr("directory"));
    }
    for (nb::handle device : setup.attr("devices")) {
        const int kind = nb::cast<int>(device.attr("kind_code"));
        nb::object worker = device.attr("worker");
        devices_.push_back(
            {nb::borrow(device), worker,
             worker.is_none() ? nullptr : nb::cast<LaunchBatch*>(worker.attr("batch")), kind,
             nb::cast<int64_t>(device.attr("capacity")),
             nb::cast<int64_t>(device.attr("largest_buffer")),
             nb::cast<nb::str>(device.attr("refused_dtypes")).c_str()});
        places_of_kind_[kind] |= place_bit(count());
    }
}

Places Devices::places_for(Kinds kinds) const {
    Places places = 0;
    for (; kinds; kinds &= kinds - 1) places |= places_of_kind_[std::countr_zero(kinds)];
    return places;
}

Places Devices::narrow(Places places, const Description& description, nb::handle task_name) const {
    auto is_lent = [](const Node& node) {
        return node.kind == Kind::Resident && node.has(kDirect);
    };
    const bool has_resident =
        !description.is_flat && std::ranges::any_of(description.nodes, is_lent);
    if (places == place_bit(kHost) && !has_resident) return places;
    const Places host = places & place_bit(kHost);

    // A device gets each distinct view as an array of its own, so it can't show one argument's
    // writes through another.
    int written = -1, other = -1;
    for_each_overlap(
        description, [](const Node& node) { return writes(node.mode); },
        [&](int i, int j) {
            const Node &a = description.nodes[i], &b = description.nodes[j];
            const bool are_copies = a.has(kArgument) && b.has(kArgument);
            if (are_copies ? same_view(a.array(), b.array()) : !is_placed(a) && !is_placed(b))
                return false;
            written = i, other = j;
            return is_lent(a) || !has_resident;
        });
    if (written >= 0) {
        if (host && !is_lent(description.nodes[written])) return host;
        raise(hook("partial_overlap")(description.name_of(written), description.name_of(other)));
    }

    int64_t bytes = 0, largest = 0;
    Places homes = 0;
    Overlaps counted;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        if (const char* reason = reason_for_host(node)) {
            if (host) return host;
            raise(hook(reason)(description.name_of(i), nb::handle(node.object)));
        }
        if (!is_lent(node) && !is_placed(node)) continue;
        PyArrayObject* array = node.array();
        for (int place = 1; is_placed(node) && place <= count(); ++place) {
            if (devices_[place - 1].refused_dtypes.find(PyArray_DESCR(array)->type) ==
                std::string::npos)
                continue;
            if (!(places &= ~place_bit(place)))
                raise(hook("refused_dtype")(description.name_of(i), nb::handle(node.object),
                                            devices_[place - 1].setup));
        }
        if (is_lent(node)) {
            nb::object home = nb::handle(node.object).attr("home");
            for (int place = 1; coherence_ && place <= count(); ++place) {
                if (home.is(nb::object(worker(place).attr("device")))) homes |= place_bit(place);
            }
            continue;
        }
        if (description.size() > 1) {
            const Layout start = Layout::of({PyArray_DATA(array), 1, 0, nullptr, nullptr});
            if (counted.any(start,
                            [&](int j) { return same_view(array, description.nodes[j].array()); }))
                continue;
            counted.add(start, i);
        }
        const int64_t size = PyArray_NBYTES(array);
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

void Devices::fetch(PyArrayObject* array, Mode mode, bool is_fresh) const {
    if (!hold_anything() || directory_->overlapping(layout_of(array)).empty()) return;
    coherence_.attr("fetch")(as_object(array), reads(mode), writes(mode), is_fresh);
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
