// The executor's part in spilling: it tells the pool what each task will use, and when.
#include "exec/executor.hpp"

namespace starloom {

void Executor::claim_pages(Work& work, std::span<const Access> accesses) {
    std::vector<Spill::Range> ranges;
    for (const auto& [layout, mode, reduction] : accesses) {
        if (layout.kind == Layout::Kind::Identity || layout.empty()) continue;
        // A tile of an array of several planes leaves out most of the chunks between its ends.
        const Layout wide = layout.without_gaps_under(Spill::kChunk);
        const bool is_dense =
            2.0 * layout.run * layout.run_count() >= 1.0 * wide.run * wide.run_count();
        wide.any_run([&, is_written = writes(mode)](int64_t begin, int64_t end) {
            ranges.push_back(
                {reinterpret_cast<char*>(begin), size_t(end - begin), is_written, is_dense});
            return false;
        });
    }
    work.pages = spill_.claim(ranges);
    work.is_spilled = bool(work.pages);
    if (work.is_spilled) work.caller_runs = CallerRuns::Never, work.suits_stand_in = false;
}

void Executor::bring_in_pages(Work& work, int worker, Host::Interpreter& interpreter) {
    interpreter.set_locked(false);
    const Clock::time_point start = Clock::now();
    spill_.begin(*work.pages);
    record_pause(worker, Recorder::Pause::Transfer, start, Clock::now());
}

}  // namespace starloom
