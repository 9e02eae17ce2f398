// What the bindings add to the executor's Recorder: call sites, names of data, the program's own
// requests, and the instruments that are read around each body.
#pragma once

#include <map>

#include "exec/stopwatch.hpp"
#include "python/session/activation.hpp"
#include "python/session/lifetimes.hpp"

namespace starloom {

class Recording {
  public:
    // A write that follows from a body's code or from a generator, and not from a mode.
    struct UndeclaredWrite {
        Layout layout;
        nb::object naming;  // null if the trace has its name already
    };
    using UndeclaredWrites = std::vector<UndeclaredWrite>;

    Recording(const Core& core, bool traces);
    void close() { lifetimes_.reset(); }

    // 0 if the code is null, or if nothing is recorded. It may run Python.
    uint32_t number_of_site(nb::handle code, int instruction);
    // Both are called before a job is submitted, since they may run Python.
    void prepare(Job& job) {
        if (core_.recorder()) job.site_number = number_of_site(job.code, job.instruction);
        if (lifetimes_) std::shared_ptr(lifetimes_)->watch(job);
    }
    UndeclaredWrites undeclared_writes(const Description& description) const;
    // Called once the task has its number. It runs no Python code.
    void record(const UndeclaredWrites& writes, uint64_t task, bool is_awaited);

    // For what the program itself asks for, which a replay has to ask for too.
    template <class Call>
    void record_request(Call&& call) const {
        Recorder* recorder = core_.recorder();
        if (!recorder || !recorder->position || !core_.is_usable()) return;
        if (Activation::on_runtime_thread()) return;
        core_.executor().with_engine([&](Engine& engine) { call(*recorder, engine); });
    }

    // The packed records, the sites and the names of regions that are new since the last call.
    nb::tuple take_records();

    const Instruments& instruments() const { return instruments_; }
    // Call it before the first task.
    void set_probe(std::shared_ptr<Probe> probe);

  private:
    // Constant from the first task on.
    const Core& core_;
    std::shared_ptr<Probe> probe_;
    Instruments instruments_;

    // Guarded by the GIL.
    std::shared_ptr<Lifetimes> lifetimes_;  // null unless it traces or simulates
    Recorder::Buffers spare_buffers_;
    std::map<std::pair<PyObject*, int>, uint32_t> sites_;
    std::vector<nb::object> site_code_;
    nb::list new_sites_;
    nb::list new_regions_;
};

}  // namespace starloom
