#include "array/kernel_order.hpp"

#include <utility>

namespace starloom::array {
namespace {

constexpr size_t kMostWaiting = 64;

// A kernel that writes a new array waits until a later one conflicts with it. One that is the last
// to use a dead array keeps its place, so no memory is held for longer than before.
class KernelOrder {
  public:
    KernelOrder(std::vector<Fusion>& fusions, std::span<const Operation> log,
                std::span<const Life> lives)
        : fusions_(fusions), uses_(fusions.size()) {
        std::vector<int> last(lives.size(), -1);
        for (int i = 0; i < int(fusions.size()); ++i) {
            auto add = [&](const Buffer* buffer, bool writes) {
                if (!buffer || lives[buffer->notes] == Life::Unstored) return;
                if (std::exchange(last[buffer->notes], i) != i || writes)
                    uses_[i].push_back({buffer->notes, writes, writes && !buffer->memory});
            };
            for (uint32_t index : fusions[i].operations) {
                for (const Operand& input : log[index].inputs()) add(input.buffer, false);
                add(log[index].out.buffer, true);
            }
        }
        for (int i = 0; i < int(fusions.size()); ++i) {
            for (Use& use : uses_[i]) use.frees = lives[use.id] == Life::Ends && last[use.id] == i;
        }
    }

    void apply() {
        for (int i = 0; i < int(fusions_.size()); ++i) {
            const bool can_wait = std::ranges::none_of(uses_[i], &Use::frees) &&
                                  std::ranges::any_of(uses_[i], &Use::writes_new);
            can_wait ? waiting_.push_back(i) : emit(i);
            if (waiting_.size() > kMostWaiting) emit(waiting_.front());
        }
        while (!waiting_.empty()) emit(waiting_.front());
        fusions_ = std::move(ordered_);
    }

  private:
    struct Use {
        int id;
        bool writes, writes_new, frees = false;
    };

    bool must_follow(int later, int earlier) const {
        return std::ranges::any_of(uses_[later], [&](const Use& own) {
            return std::ranges::any_of(uses_[earlier], [&](const Use& other) {
                return own.id == other.id && (own.writes || other.writes || own.frees);
            });
        });
    }

    void emit(int fusion) {
        std::erase(waiting_, fusion);
        for (size_t at = 0; at < waiting_.size() && waiting_[at] < fusion;) {
            const int other = waiting_[at];
            if (must_follow(fusion, other)) emit(other);
            at = std::ranges::upper_bound(waiting_, other) - waiting_.begin();
        }
        ordered_.push_back(std::move(fusions_[fusion]));
    }

    std::vector<Fusion>& fusions_;
    std::vector<std::vector<Use>> uses_;  // by fusion
    std::vector<int> waiting_;            // in their old order
    std::vector<Fusion> ordered_;
};

}  // namespace

void order_kernels(std::vector<Fusion>& fusions, std::span<const Operation> log,
                   std::span<const Life> lives) {
    KernelOrder(fusions, log, lives).apply();
}

}  // namespace starloom::array
