#include "sim/timeline.hpp"

#include <array>

namespace starloom {

Timeline::Timeline(const Platform& platform)
    : platform_(platform),
      nodes_(platform.nodes),
      last_copies_(2 * platform.nodes * platform.places.size()) {}

StepPtr Timeline::add(Step description, std::span<const StepPtr> after) {
    auto step = std::make_shared<Step>(std::move(description));
    for (const StepPtr& earlier : after) {
        if (is_over(earlier)) continue;
        earlier->next.push_back(step);
        ++step->unmet;
    }
    if (step->unmet == 0) begin(step);
    return step;
}

StepPtr Timeline::copy(int node, int from, int to, int64_t bytes, uint64_t task, Steps after) {
    const bool is_download = to == kHost;
    StepPtr& last = last_copies_[2 * memory_of(node, is_download ? from : to) + is_download];
    after.push_back(last);
    bytes_moved += bytes;
    return last = add({.kind = Step::Kind::Copy,
                       .node = node,
                       .from = from,
                       .to = to,
                       .bytes = bytes,
                       .for_task = task},
                      after);
}

StepPtr Timeline::message(int from, int to, int64_t bytes, uint64_t task, const StepPtr& after) {
    bytes_moved += bytes;
    ++messages;
    Step step{.kind = Step::Kind::Send, .from = from, .to = to, .bytes = bytes, .for_task = task};
    const StepPtr send = add(step, {&after, 1});
    step.kind = Step::Kind::Receive;
    return add(step, {&send, 1});
}

StepPtr Timeline::join(const StepPtr& first, const StepPtr& second) {
    if (is_over(first) || is_over(second)) return is_over(first) ? second : first;
    return add({.kind = Step::Kind::Join}, std::array{first, second});
}

double Timeline::end_of_copy(Step& step) {
    const bool direct = step.from != kHost && step.to != kHost;
    const Link& link = direct             ? *platform_.direct_link(step.from, step.to)
                       : step.to == kHost ? platform_.places[step.from].download
                                          : platform_.places[step.to].upload;
    if (direct && !platform_.peers_share_host_link) return now_ + link.seconds(step.bytes);
    double& shared_free = nodes_[step.node].host_link_free;
    step.start = std::max(now_, shared_free);
    shared_free = step.start + step.bytes / platform_.host_bytes_per_s;
    return std::max(step.start + link.seconds(step.bytes), shared_free + link.latency_s);
}

void Timeline::begin(const StepPtr& step) {
    step->start = now_;
    double end = now_ + step->seconds;
    const double on_wire_s = step->bytes / platform_.network.bytes_per_s;
    if (step->kind == Step::Kind::Copy) {
        end = end_of_copy(*step);
    } else if (step->kind == Step::Kind::Send) {
        double& free = nodes_[step->from].sending_free;
        end = free = std::max(now_, free) + on_wire_s;
    } else if (step->kind == Step::Kind::Receive) {
        // The bytes stream in as they are sent, unless another message is using the interface.
        double& free = nodes_[step->to].receiving_free;
        free = std::max(now_, free + on_wire_s);
        step->start = std::max(now_ - on_wire_s, 0.0);
        end = free + platform_.network.latency_s;
    }
    ends_.push({rounded(bounded(end)), order_++, step});
}

StepPtr Timeline::end_next() {
    StepPtr step = ends_.top().step;
    advance_to(ends_.top().time);
    ends_.pop();
    step->done = true;
    if (recorder && (step->kind == Step::Kind::Copy || step->kind == Step::Kind::Receive)) {
        auto memory = [&](int end) {
            return step->kind == Step::Kind::Copy ? memory_of(step->node, end)
                                                  : memory_of(end, kHost);
        };
        recorder->transferred(memory(step->from), memory(step->to), step->bytes, to_ns(step->start),
                              now_ns(), step->for_task);
    }
    for (const StepPtr& next : std::exchange(step->next, {})) {
        if (--next->unmet == 0) begin(next);
    }
    return step;
}

}  // namespace starloom
