#include "mpi/plain_data.hpp"

#include "mpi/uses.hpp"
#include "python/arguments/overlaps.hpp"

namespace starloom::mpi {
namespace {

// Hashing a smaller array again is quicker than looking it up.
constexpr int64_t kSmallestRemembered = 2048;
constexpr size_t kMostBodies = 1024;

Digest& as_digest(nb::handle object) { return *nb::inst_ptr<Digest>(object); }
nb::object known_digest(uint64_t hash) { return nb::cast(Digest{Digest::State::Known, hash}); }

WriteHistory::Span range_of(const Node& node) {
    if (node.kind == Kind::Array) {
        const Layout layout = layout_of(node.array());
        return {layout.start, layout.empty() ? layout.start : layout.end()};
    }
    const nb::handle object = node.kind == Kind::Data ? whole_of(node.object) : node.object;
    const auto address = reinterpret_cast<int64_t>(object.ptr());
    return {address, address + 1};
}

// A rank that has not run a body has not imported the modules that this imports.
std::vector<bool> reached_without_imports(const Description& description) {
    std::vector<bool> reached(description.size());
    std::vector<int> stack;
    for (const Description::Root& root : description.roots) {
        if (root.node >= 0) stack.push_back(root.node);
    }
    while (!stack.empty()) {
        const int node = stack.back();
        stack.pop_back();
        if (reached[node] || description.nodes[node].object == PyImport_GetModuleDict()) continue;
        reached[node] = true;
        description.for_each_edge(node, [&](const Edge& edge) { stack.push_back(edge.node); });
    }
    return reached;
}

// Whether the body depends on what is in it, and that is the same on all ranks.
bool is_compared(const Node& node) {
    if (node.kind == Kind::Text || node.kind == Kind::Generator) return true;
    return owner_of(node) == kEverywhere && reads(node.mode) && node.mode != Mode::Reduce;
}

}  // namespace

void WriteHistory::add(Span span) {
    const auto [begin, end] = span;
    if (begin == end) return;
    ++now_;
    auto at = ranges_.lower_bound(begin);
    if (at != ranges_.end() && at->first == begin && at->second.end == end)
        return void(at->second.time = now_);
    if (at != ranges_.begin() && std::prev(at)->second.end > begin) --at;
    while (at != ranges_.end() && at->first < end) {
        const auto [start, old] = *at;
        at = ranges_.erase(at);
        if (start < begin) ranges_.emplace(start, Range{begin, old.time});
        if (old.end > end) ranges_.emplace(end, old);
    }
    ranges_.emplace(begin, Range{end, now_});
}

uint64_t WriteHistory::latest(int64_t begin, int64_t end) const {
    uint64_t time = 0;
    for (auto at = ranges_.lower_bound(end); at != ranges_.begin() && (--at)->second.end > begin;) {
        time = std::max(time, at->second.time);
    }
    return time;
}

PyObject* PlainData::known_captures(const Callable& callable) const {
    auto known = captured_.find(callable.body->id);
    return known != captured_.end() && known->second.kinds == callable.allowed_kinds
               ? known->second.captures.ptr()
               : nullptr;
}

// `contents(node)` gives a Digest.
template <class Contents>
void PlainData::hash_sources(const Description& description, std::span<const Source> sources,
                             Contents&& contents, std::vector<ValueHash>& hashes) {
    enum : unsigned { kHasContents = 1, kIsUnknown = 2 };
    Hasher hasher(description, [&](int index) -> uint64_t {
        const Node& node = description.nodes[index];
        if (!is_compared(node)) return 0;
        const Digest digest = contents(index);
        hasher.flags = kHasContents | (digest.state == Digest::State::Unknown ? +kIsUnknown : 0);
        return digest.hash;
    });
    hashes.clear();
    for (const Source& source : sources) {
        if (hashes.empty() || hashes.back().site != source.site)
            hashes.push_back({0, source.site, false});
        ValueHash& value = hashes.back();
        if (source.node < 0) {
            value.hash += hash_of_constant(source.constant);
        } else {
            value.hash += hasher.of(source.node);
            value.has_contents |= hasher.flags & kHasContents;
            value.is_unknown |= bool(hasher.flags & kIsUnknown);
        }
    }
}

void PlainData::hash_call(const Survey& call, const Callable& callable, uint64_t name_hash) {
    const Description& description = call->description;
    sources_.clear();
    auto add_root = [&](size_t i) {
        const Description::Root& root = description.roots[i];
        const nb::handle label = root.parameter->label;
        const uint32_t site = journal_.site(PyObject_Hash(label.ptr()), [&] {
            return i < call->parameter_count
                       ? nb::borrow(label)
                       : nb::str("a default of {}, or what it is bound to,").format(label);
        });
        sources_.push_back({site, root.node, root.object});
    };
    for (size_t i = 0; i < call->parameter_count; ++i) {
        const int node = description.roots[i].node;
        if (node < 0 || owner_of(description.nodes[node]) == kEverywhere) add_root(i);
    }
    const bool has_bodies = description.roots.size() > call->parameter_count;
    const size_t first_captured = sources_.size();
    for (size_t i = call->parameter_count; i < description.roots.size(); ++i) {
        const int node = description.roots[i].node;
        if (node < 0) continue;
        PyObject* body = description.nodes[node].object;
        if (!PyFunction_Check(body) || PyFunction_GET_DEFAULTS(body) ||
            PyFunction_GET_KW_DEFAULTS(body))
            add_root(i);
    }
    if (has_bodies) add_captured(description, name_hash);
    has_local = std::ranges::any_of(description.nodes,
                                    [](const Node& node) { return node.kind == Kind::Local; });

    Digests digests;
    bool is_pending = false;
    hash_sources(
        description, sources_,
        [&](int index) -> Digest {
            const Node& node = description.nodes[index];
            nb::object& digest = digests[index];
            if (!digest) digest = digest_of(node);
            is_pending |= as_digest(digest).state == Digest::State::Pending;
            return as_digest(digest);
        },
        hashes);
    finish = {};
    if (is_pending) {
        finish = [call, sources = sources_,
                  digests = std::move(digests)](std::vector<ValueHash>& into) {
            for (const auto& [node, digest] : digests) {
                if (as_digest(digest).state == Digest::State::Pending) return false;
            }
            hash_sources(
                call->description, sources, [&](int node) { return as_digest(digests.at(node)); },
                into);
            return true;
        };
    }

    if (!has_bodies) {
        const Captured& known = captured_.at(callable.body->id);
        hashes.insert(hashes.end(), known.hashes.begin(), known.hashes.end());
        has_local |= known.has_local;
    } else if (call->captures) {
        remember_captures(call, callable, first_captured);
    }
}

// The order of the nodes follows that of dicts and sets, so these are sorted by name.
void PlainData::add_captured(const Description& description, uint64_t name_hash) {
    std::vector<std::pair<uint64_t, int>> found;
    bool has_imports = false;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        has_imports |= node.object == PyImport_GetModuleDict();
        if (node.has(kLocal)) continue;
        if (node.kind == Kind::Generator && node.part < 0) found.emplace_back(0, i);
        if (node.kind == Kind::Variable && node.part_count() &&
            !PyModule_Check(node.part_at(0).ptr()))
            found.emplace_back(hash_of_text(node.extra), i);
    }
    if (has_imports) {
        const std::vector<bool> reached = reached_without_imports(description);
        std::erase_if(found, [&](const auto& each) { return !reached[each.second]; });
    }
    std::ranges::sort(found);
    for (const auto& [key, node] : found) {
        const uint32_t site = journal_.site(mix(name_hash, key), [&] {
            const nb::object name = name_in(description, node);
            return key ? nb::object(nb::str(name)) : hook("name_of_generator")(name);
        });
        sources_.push_back({site, node, nullptr});
    }
}

nb::object PlainData::digest_of(const Node& node) {
    if (node.kind == Kind::Text) {
        if (!last_text_.is(node.object)) {
            last_text_digest_ = known_digest(hash_of_constant(node.object));
            last_text_ = nb::borrow(node.object);
        }
        return last_text_digest_;
    }
    auto later = [&](nb::handle value) {
        nb::object digest = nb::cast(Digest{});
        hash_later_(value, digest);
        return digest;
    };
    if (node.kind == Kind::Generator) return later(node.extra);
    if (const Future* future = as_future(node.object);
        future && future->state == Future::State::Succeeded && is_scalar(future->value))
        return known_digest(hash_of_value(future->value));

    const auto [begin, end] = range_of(node);
    const uint64_t written = history_.latest(begin, end);
    nb::handle owner = node.object;
    PyArrayObject* array = node.array();
    uint64_t key = array ? begin : reinterpret_cast<uint64_t>(node.object);
    if (array) {
        if (PyArray_TYPE(array) == NPY_OBJECT) return known_digest(0);  // its holder has them
        if (!written && PyArray_NBYTES(array) < kSmallestRemembered)
            return known_digest(hash_of_array(array));
        owner = owner_of_memory(array);
        key = mix(mix(key, PyArray_ITEMSIZE(array)), PyArray_TYPE(array));
        for (int i = 0; i < PyArray_NDIM(array); ++i)
            key = mix(mix(key, PyArray_DIM(array, i)), PyArray_STRIDE(array, i));
    }
    if (auto known = remembered_.find(key); known != remembered_.end()) {
        const Remembered old = known->second;
        if (old.time >= written && as_digest(old.digest).state != Digest::State::Unknown &&
            old.owner().is(owner))
            return old.digest;
    }
    nb::object digest = array && !written ? known_digest(hash_of_array(array)) : later(node.object);
    remember(key, owner, digest);
    return digest;
}

void PlainData::remember(uint64_t key, nb::handle owner, nb::handle digest) {
    nb::object reference = nb::steal(PyWeakref_NewRef(owner.ptr(), nullptr));
    if (!reference) return PyErr_Clear();
    if (remembered_.size() > sweep_at_) {
        std::erase_if(remembered_, [](const auto& each) { return each.second.owner().is_none(); });
        sweep_at_ = 2 * remembered_.size() + 64;
    }
    remembered_[key] = {reference, nb::borrow(digest), history_.now()};
}

// These captures hold only constants, so their hashes stay valid while the core caches them.
void PlainData::remember_captures(const Survey& call, const Callable& callable, size_t first) {
    const Description& description = call->description;
    Captured captured{call->captures, callable.allowed_kinds, {}, false};
    hash_sources(
        description, std::span(sources_).subspan(first), [](int) { return Digest{}; },
        captured.hashes);
    captured.has_local = std::ranges::any_of(description.nodes, [](const Node& node) {
        return node.kind == Kind::Local && node.has(kCaptured);
    });
    if (captured_.size() >= kMostBodies) std::ignore = std::exchange(captured_, {});
    std::swap(captured_[callable.body->id], captured);
}

void PlainData::note_writes(const Description& description, bool all) {
    for (const Node& node : description.nodes) {
        if (!(all || writes(node.mode)) || owner_of(node) != kEverywhere) continue;
        if (node.kind == Kind::Array || is_alias(node.kind)) history_.add(range_of(node));
        // The program may have the value too, and pass that.
        Future* future = as_future(node.object);
        if (future && future->state == Future::State::Succeeded && !is_scalar(future->value)) {
            const Survey value = survey_value(nb::none(), nb::str(""), future->value, nb::none());
            for (const Node& part : value->description.nodes) {
                if (part.kind == Kind::Array) history_.add(range_of(part));
            }
        }
    }
}

void PlainData::forget(bool is_settled) {
    if (is_settled) history_.clear();
    remembered_.clear();
    drop(last_text_);
}

void PlainData::close() {
    forget(true);
    std::ignore = std::exchange(captured_, {});
    finish = {};
    drop(hash_later_);
}

}  // namespace starloom::mpi
