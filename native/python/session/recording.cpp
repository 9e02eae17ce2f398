#include "python/session/recording.hpp"

namespace starloom {

Recording::Recording(const Core& core, bool traces) : core_(core) {
    instruments_.thread_times = traces;
    if (traces || core.simulator())
        lifetimes_ = Lifetimes::make([&core](const Layout& memory) { core.forget(memory); });
}

// A site is numbered when first seen, and its code is kept so that the address stays its own.
uint32_t Recording::number_of_site(nb::handle code, int instruction) {
    if (!code || !core_.recorder()) return 0;
    auto [entry, is_new] = sites_.try_emplace({code.ptr(), instruction}, sites_.size() + 1);
    const uint32_t number = entry->second;
    if (is_new) {
        site_code_.push_back(nb::borrow(code));
        new_sites_.append(nb::make_tuple(number, code, instruction));
    }
    return number;
}

Recording::UndeclaredWrites Recording::undeclared_writes(const Description& description) const {
    UndeclaredWrites found;
    for (int i = 0; i < description.size(); ++i) {
        const Node& node = description.nodes[i];
        const bool is_generator = node.kind == Kind::Generator;
        const bool is_inferred = node.is_written() && !node.has(kDeclared);
        if (!is_generator && !(is_inferred && (node.array() || node.is_mutable()))) continue;
        UndeclaredWrite write{
            node.array() ? layout_of(node.array()) : Layout::identity(node.identity()), {}};
        if (node.array() && write.layout.empty()) continue;
        auto is_named = [&](Engine&) { return core_.recorder()->is_named(write.layout); };
        if (!core_.executor().with_engine(is_named)) {
            const nb::handle state = is_generator ? node.extra : Py_None;
            nb::list naming;
            naming.append(description.name_of(i));
            naming.append(state.type());
            write.naming = naming;
        }
        found.push_back(std::move(write));
    }
    return found;
}

void Recording::record(const UndeclaredWrites& writes, uint64_t task, bool is_awaited) {
    for (const UndeclaredWrite& write : writes) {
        const uint32_t region = core_.executor().with_engine(
            [&](Engine&) { return core_.recorder()->undeclared(task, write.layout, is_awaited); });
        if (!region || !write.naming) continue;
        nb::borrow<nb::list>(write.naming).append(region);
        new_regions_.append(write.naming);
    }
}

nb::tuple Recording::take_records() {
    Recorder::Buffers buffers = std::move(spare_buffers_);
    if (core_.recorder())
        core_.usable_executor().with_engine([&](Engine&) { core_.recorder()->exchange(buffers); });
    nb::list records;
    for (const std::vector<char>& buffer : buffers)
        records.append(nb::bytes(buffer.data(), buffer.size()));
    spare_buffers_ = std::move(buffers);
    return nb::make_tuple(records, std::exchange(new_sites_, nb::list()),
                          std::exchange(new_regions_, nb::list()));
}

void Recording::set_probe(std::shared_ptr<Probe> probe) {
    core_.usable_executor().with_engine([&](Engine&) { instruments_.probe = probe.get(); });
    probe_ = std::move(probe);
}

}  // namespace starloom
