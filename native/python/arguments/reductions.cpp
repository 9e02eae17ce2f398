#include "python/arguments/reductions.hpp"

#include "python/arguments/overlaps.hpp"
#include "python/devices.hpp"
#include "python/references.hpp"

namespace starloom {
namespace {

constexpr int kMembersPerWorker = 8;

}  // namespace

// Copies pile up behind a member that is late. Ending the group bounds how many.
void Reductions::join(const Job& job, Executor& executor) {
    Seats& seats = seats_[&job];
    executor.with_engine([&](Engine&) {
        for (Group* group : job.groups) {
            if (group->mode != Mode::Reduce) continue;
            const Region& region = *group->region;
            Queue& queue = queues_[group];
            seats.emplace(*region.layout, Seat{group, &queue.members.emplace_back()});
            const int64_t bytes = region.bytes ? region.bytes : MemoryAllowance::kBytes;
            group->sealed |= ++queue.joined >= kMembersPerWorker * workers_ &&
                             queue.joined >= MemoryAllowance::kBytes / bytes;
        }
    });
}

nb::object Reductions::private_copy(const Job& job, const Description& description, int index,
                                    int place) {
    const Node& node = description.nodes[index];
    const nb::handle target = node.object, reduction = node.parameter->reduction;
    const nb::object array = reduction.attr("start")(target);
    disown_array(array);

    Seats& seats = seats_[&job];
    auto seat = seats.end();
    for (int at = node.parent; at >= 0 && seat == seats.end(); at = description.nodes[at].parent) {
        seat = seats.find(Layout::identity(description.nodes[at].object));
    }
    if (seat == seats.end()) seat = seats.find(layout_of(node.array()));
    if (seat == seats.end())
        throw std::runtime_error("a Reduce argument changed after its task was submitted");
    seat->second.member->copies.push_back({nb::borrow(target), array, nb::borrow(reduction)});
    seat->second.member->on_device = place != kHost;
    return array;
}

void Reductions::leave(const Job& job, Executor& executor, const Devices& devices) {
    if (seats_.empty()) return;
    auto seats = seats_.extract(&job);
    if (!seats) return;
    nb::object error;
    for (const auto& [layout, seat] : seats.mapped()) {
        Queue& queue = queues_[seat.group];
        seat.member->is_done = true;
        combine(queue, false, devices, error);
        if (!executor.with_engine([&](Engine&) { return Engine::leave_reduction(*seat.group); }))
            continue;
        auto complete = queues_.extract(seat.group);
        combine(complete.mapped(), true, devices, error);
    }
    if (error) raise(error);
}

// One member combines at a time. It has not left the group, so the queue stays, and it also takes
// the members that finish meanwhile. A device's copies wait for the end, so that its queue runs on.
void Reductions::combine(Queue& queue, bool is_last, const Devices& devices, nb::object& error) {
    if (std::exchange(queue.is_combining, true)) return;
    while (!queue.members.empty() && queue.members.front().is_done &&
           (is_last || !queue.members.front().on_device)) {
        const Member member = std::move(queue.members.front());
        queue.members.pop_front();
        nb::object raised = exception_from([&] {
            for (const Copy& copy : member.copies) {
                devices.fetch(as_array(copy.array), Mode::InOut, false);
                devices.fetch(as_array(copy.target), Mode::InOut, false);
                Unlocked parallel;
                copy.reduction.attr("combine")(copy.target, copy.array);
            }
        });
        if (!error) error = raised;
    }
    queue.is_combining = false;
}

}  // namespace starloom
