#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "exec/counter_probe.hpp"
#include "python/session/session.hpp"

namespace starloom {

void bind_counters(nb::module_& module) {
    LockedClass<CounterProbe>(module, "CounterProbe")
        .def(
            "__init__",
            [](CounterProbe* self, const std::vector<std::vector<nb::bytes>>& packed, int workers) {
                std::vector<CounterProbe::Group> groups(packed.size());
                for (size_t i = 0; i < packed.size(); ++i) {
                    for (const nb::bytes& member : packed[i])
                        groups[i].emplace_back(member.c_str(), member.size());
                }
                new (self) CounterProbe(std::move(groups), workers);
            })
        .def("attach", [](std::shared_ptr<CounterProbe> self,
                          Session& session) { session.recording().set_probe(self); })
        .def("take_rows",
             [](CounterProbe& self) {
                 std::vector<uint64_t> rows = self.take_rows();
                 return nb::bytes(rows.data(), rows.size() * sizeof(uint64_t));
             })
        .def_prop_ro("row_words", &CounterProbe::row_words)
        .def_prop_ro("error", &CounterProbe::error)
        .def("close", &CounterProbe::close);
}

}  // namespace starloom
