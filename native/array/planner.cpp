// The log is walked backwards, and each operation runs as late as it can, next to its readers.
#include "array/planner.hpp"

#include <bit>
#include <optional>

#include "array/kernel_order.hpp"

namespace starloom::array {
namespace {

using Kind = Operation::Kind;

// An operation passes only so many kernels, since its inputs must stay in memory until it runs.
constexpr int kMostPassed = 32;
constexpr int kMostMessagesPassed = 256;
constexpr int kMostLargePassed = 3;
constexpr size_t kMostOperations = 1024;
constexpr int kMostViews = 2048;
constexpr uint8_t kOldestRecipe = 16;  // each flush has to look at it
constexpr uint8_t kUnreadInARow = 1;
constexpr double kNanosecondsPerByte = 0.03, kNanosecondsToStart = 100;

bool can_join(const Fusion& fusion, const Operation& operation) {
    if (fusion.first->shape != operation.shape || fusion.operations.size() >= kMostOperations ||
        fusion.views >= kMostViews || fusion.first->is_message())
        return false;
    const Operation* other = fusion.fixes_blocks;
    return !other || !operation.fixes_blocks() ||
           (other->block == operation.block && other->segments == operation.segments);
}

// For each element: none if it is repeated, and up to a cache line if it has no neighbours.
int64_t bytes_moved(const Operand& operand, int ndim) {
    int64_t bytes = kLineBytes;
    for (int d = 0; d < ndim; ++d) bytes = std::min(bytes, std::abs(operand.strides[d]));
    return bytes;
}

// The quick answer for columns of one array, and the like: each lies in the other's gaps.
bool interleave(const Operation& a, const Operand& in_a, const Operation& b, const Operand& in_b) {
    if (!a.is_pointwise(in_a) || !b.is_pointwise(in_b) || a.ndim != b.ndim ||
        in_a.strides != in_b.strides || in_a.size != in_b.size)
        return false;
    const int inner = a.ndim - 1, has_rows = in_a.strides[inner] == in_a.size;
    const int64_t period = inner >= has_rows ? in_a.strides[inner - has_rows] : 0;
    if (period <= 0) return false;
    for (int d = 0; d < inner - has_rows; ++d) {
        if (in_a.strides[d] % period) return false;
    }
    int64_t ahead = (in_b.offset - in_a.offset) % period;
    if (ahead < 0) ahead += period;
    return ahead >= in_a.size * (has_rows ? a.shape[inner] : 1) &&
           period - ahead >= in_b.size * (has_rows ? b.shape[inner] : 1);
}

}  // namespace

Plan::Notes& Plan::notes_of(Buffer& buffer) {
    if (buffer.planned_in != number_) {
        buffer.planned_in = number_;
        buffer.notes = notes_.size();
        notes_.emplace_back().has_handles = buffer.handles;
    }
    return notes_[buffer.notes];
}

void Plan::make(std::span<const Operation> log, const Request& request) {
    log_ = log;
    ++number_;
    fates_.assign(log.size(), {});
    notes_.clear();
    notes_.reserve(log.size() * (kMostInputs + 1) + request.demands.size());  // they never move
    uses_.clear();
    layouts_.clear();
    fusions_.clear();
    room_.release();
    messages_ = 0;

    for (const Demand& demand : request.demands) {
        Notes& notes = notes_of(*demand.buffer);
        notes.is_demanded = true;
        notes.is_changed |= demand.for_writing;
    }
    uint32_t effects = 0;
    for (size_t i = 0; i < log.size(); ++i) {
        fates_[i].effects_before = effects;
        effects += !log[i].defines && !log[i].is_message();
        if (log[i].defines) notes_of(*log[i].out.buffer).definition = i;
    }
    for (size_t i = log.size(); i-- > 0;) decide(i, request);

    std::ranges::reverse(fusions_);
    for (Fusion& fusion : fusions_) {
        std::ranges::reverse(fusion.operations);
        describe(fusion);
    }
    order();
}

void Plan::order() {
    auto is_large = [](const Fusion& fusion) { return fusion.count >= 2 * limits.tile; };
    if (messages_ || std::ranges::count_if(fusions_, is_large) < 3) return;
    std::vector<Life> lives;
    for (const Notes& notes : notes_) {
        const bool lasts = notes.has_handles || notes.is_demanded || notes.is_read_later;
        lives.push_back(notes.is_unstored ? Life::Unstored : lasts ? Life::Lasts : Life::Ends);
    }
    order_kernels(fusions_, log_, lives);
}

void Plan::decide(int index, const Request& request) {
    const Operation& operation = log_[index];
    Fate& fate = fates_[index];
    Notes& result = notes_of(*operation.out.buffer);
    const bool is_named = operation.out.buffer->handles || result.is_demanded;
    const bool is_wanted = is_named || result.is_read_later || operation.is_message();
    if (!is_wanted && !result.is_read_now) return;

    const bool may_stay = index + request.look_ahead >= log_.size() || can_stay(operation, request);
    fate.runs = result.is_read_now || !may_stay;
    fate.stays = !fate.runs;
    if (fate.runs) {
        const int fusion = place(index);
        add_use(operation, operation.out, fusion);
        result.is_changed |= !operation.defines;
        if (operation.defines && result.is_local) {
            const bool is_likely_unread = !is_named || operation.site->unread >= kUnreadInARow;
            const bool may_repeat = repeats_inexact || !operation.loop || operation.loop->is_exact;
            fate.stays = is_wanted && may_stay && is_likely_unread && may_repeat;
            result.is_unstored = !is_wanted || fate.stays;
            result.is_for_program = !result.is_unstored && !result.is_demanded;
        }
        for (const Operand& input : operation.inputs()) {
            if (input.buffer) add_use(operation, input, fusion);
        }
    }
    for (const Operand& input : operation.inputs()) {
        if (!input.buffer) continue;
        Notes& notes = notes_of(*input.buffer);
        notes.is_read_now |= fate.runs;
        notes.is_read_later |= fate.stays;
    }
}

bool Plan::can_stay(const Operation& operation, const Request& request) {
    if (!request.keeps_recipes || !operation.defines || operation.age >= kOldestRecipe)
        return false;
    const Notes& result = notes_of(*operation.out.buffer);
    return !result.is_changed && !result.is_demanded &&
           std::ranges::none_of(operation.inputs(), [&](const Operand& input) {
               return input.buffer && notes_of(*input.buffer).is_changed;
           });
}

const Layout& Plan::layout_of(Use& use) {
    if (use.layout < 0) {
        use.layout = layouts_.size();
        layouts_.push_back(use.operation->layout_of(*use.operand));
    }
    return layouts_[use.layout];
}

// The last fusion to run that the operation may be in. It can share one with a later operation on
// the same bytes only if both come to each of them at the same position.
int Plan::bound_for(const Operation& operation, int bound) {
    auto follow = [&](const Operand& operand) {
        if (!operand.buffer) return;
        const bool writes = &operand == &operation.out;
        const Notes& notes = notes_of(*operand.buffer);
        if (!writes && !notes.is_changed) return;
        std::optional<Layout> own;
        for (int at = notes.latest_use; at >= 0 && uses_[at].last_fusion >= bound;) {
            Use& use = uses_[at];
            const Operation* other = use.operation;
            const Operand* theirs = use.operand;
            const int fusion = use.fusion;
            at = use.next;
            if (fusion < bound || !(writes || theirs == &other->out)) continue;
            if (operation.is_pointwise(operand) && other->is_pointwise(*theirs) &&
                operand.is_same_view(*theirs) && operation.shape == other->shape) {
                bound = fusion;
            } else if ((writes && operation.defines) ||
                       (!interleave(operation, operand, *other, *theirs) &&
                        overlap(own ? *own : own.emplace(operation.layout_of(operand)),
                                layout_of(use)) &&
                        !operation.skips(operand, layout_of(use)))) {
                bound = fusion + 1;
            }
        }
    };
    follow(operation.out);
    for (const Operand& input : operation.inputs()) follow(input);
    return bound;
}

// In `u[1:-1] = f(u[2:]) + g(u[:-2])`, the leaves must run before the assignment's kernel. If the
// whole expression goes with them, one temporary is stored and not one for each leaf.
int Plan::bound_for_expression(int index, int bound) {
    for (stack_.assign(1, index); !stack_.empty();) {
        const Operation& reader = log_[stack_.back()];
        stack_.pop_back();
        for (const Operand& input : reader.inputs()) {
            if (!input.buffer || input.buffer->handles || input.buffer->uses != 2) continue;
            const int part = notes_of(*input.buffer).definition;
            if (part < 0 || fates_[part].effects_before != fates_[index].effects_before ||
                !reader.is_pointwise(input) || log_[part].shape != reader.shape ||
                !input.is_same_view(log_[part].out))
                continue;
            fates_[part].is_looked_at = true;
            bound = bound_for(log_[part], bound);
            stack_.push_back(part);
        }
    }
    return bound;
}

int Plan::place(int index) {
    const Operation& operation = log_[index];
    const int size = fusions_.size();
    if (operation.is_message()) {  // both of its ends must keep their order
        add_fusion(operation, 0);
        fusions_.back().operations.push_back(index);
        return ++messages_, size;
    }
    const int most_passed = kMostPassed + std::min(messages_, kMostMessagesPassed);
    int bound = bound_for(operation, std::max(size - most_passed, 0));
    if (operation.defines && !fates_[index].is_looked_at)
        bound = bound_for_expression(index, bound);

    const int64_t count = operation.count();
    int chosen = size;
    for (int at = size - 1, passed = 0; at >= bound && passed <= kMostLargePassed; --at) {
        if (can_join(fusions_[at], operation)) chosen = at;
        passed += fusions_[at].count >= count / 2 && !fusions_[at].first->is_message();
    }
    if (chosen == size) add_fusion(operation, count);
    Fusion& fusion = fusions_[chosen];
    fusion.operations.push_back(index);
    if (operation.fixes_blocks()) fusion.fixes_blocks = &operation;
    return chosen;
}

void Plan::add_fusion(const Operation& first, int64_t count) {
    fusions_.push_back(
        {.operations = std::pmr::vector<uint32_t>(&room_), .first = &first, .count = count});
    fusions_.back().operations.reserve(8);
}

void Plan::add_use(const Operation& operation, const Operand& operand, int fusion) {
    Notes& notes = notes_of(*operand.buffer);
    const bool is_pointwise = operation.is_pointwise(operand);
    notes.is_local &= is_pointwise;
    int last_fusion = fusion;
    if (notes.latest_use >= 0) {
        const Use& latest = uses_[notes.latest_use];
        const bool is_alike = latest.fusion == fusion && operand.is_same_view(*latest.operand) &&
                              is_pointwise && latest.operation->is_pointwise(*latest.operand);
        if (is_alike && (&operand != &operation.out || latest.operand == &latest.operation->out))
            return;
        notes.is_local &= is_alike;
        last_fusion = std::max(fusion, latest.last_fusion);
        // Each view of a buffer is compared with the others, so a fusion must not have many.
        if (latest.fusion == fusion && !is_alike && notes.is_changed) fusions_[fusion].views += 32;
    }
    uses_.push_back({&operation, &operand, fusion, notes.latest_use, last_fusion});
    notes.latest_use = uses_.size() - 1;
}

void Plan::describe(Fusion& fusion) {
    auto mix = [&](uint64_t word) {
        fusion.id = std::rotl((fusion.id ^ word) * 0x9e3779b97f4a7c15, 29);
    };
    double each_ns = 0;
    auto add = [&](const Operand& operand) {
        const bool is_in_memory = operand.buffer && !is_unstored(*operand.buffer);
        mix((operand.cast ? operand.cast->id : 0) + operand.size * 2 + is_in_memory);
        if (operand.cast) each_ns += operand.cast->nanoseconds;
        // Further views of an array come from the cache.
        if (!is_in_memory ||
            std::exchange(notes_[operand.buffer->notes].counted_in, &fusion) == &fusion)
            return;
        each_ns += bytes_moved(operand, fusion.first->ndim) * kNanosecondsPerByte;
        ++fusion.arrays;
    };
    for (uint32_t index : fusion.operations) {
        const Operation& operation = log_[index];
        mix((operation.loop ? operation.loop->id : 0) + uint64_t(operation.kind));
        if (operation.loop) each_ns += operation.loop->nanoseconds;
        if (operation.kind >= Kind::Reduce) each_ns += operation.kind == Kind::Reduce ? 0.1 : 0.5;
        add(operation.out);
        for (const Operand& input : operation.inputs()) add(input);
    }
    fusion.nanoseconds = each_ns * fusion.count + kNanosecondsToStart * fusion.operations.size();
}

}  // namespace starloom::array
