#include <nanobind/stl/shared_ptr.h>

#include "exec/counter_probe.hpp"
#include "python/session/session.hpp"

namespace starloom {

void bind_counters(nb::module_& module) {
    LockedClass<CounterProbe>(module, "CounterProbe")
        .def("__init__",
             [](CounterProbe* self, nb::list packed_groups, int workers) {
                 std::vector<CounterProbe::Group> groups;
                 for (nb::handle members : packed_groups) {
                     CounterProbe::Group& group = groups.emplace_back();
                     for (nb::handle member : members) {
                         nb::bytes packed = nb::cast<nb::bytes>(member);
                         group.emplace_back(packed.c_str(), packed.size());
                     }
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
