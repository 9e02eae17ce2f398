// Decides which recorded operations run, which of them are fused, and which results are stored.
//
// A result that the program still has a name for need not be stored: its operation can stay in the
// log as a recipe, for as long as nothing changes its inputs. Most such results die unread.
#pragma once

#include <memory_resource>
#include <vector>

#include "array/operation.hpp"

namespace starloom::array {

struct Demand {
    Buffer* buffer;
    bool for_writing;  // so what reads it must run too
};

struct Request {
    std::span<const Demand> demands;
    size_t look_ahead = 0;  // so many of the latest operations stay in the log
    bool keeps_recipes = true;
};

// Operations of one shape that run together, block by block.
struct Fusion {
    std::pmr::vector<uint32_t> operations;  // positions in the log, in order
    const Operation* first;                 // any of them
    const Operation* fixes_blocks = nullptr;
    int64_t count;
    int views = 0;
    int arrays = 0;          // that it reads or writes in memory
    uint64_t id = 0;         // of its structure, without sizes and constants
    double nanoseconds = 0;  // a guess
};

// It changes nothing but scratch space, and is valid until the log or a buffer changes.
class Plan {
  public:
    // False while kernels may run on a device, where such a recipe could give other bits.
    static inline bool repeats_inexact = true;

    void make(std::span<const Operation> log, const Request& request);

    std::span<const Fusion> fusions() const { return fusions_; }  // in the order that they run
    bool runs(size_t operation) const { return fates_[operation].runs; }
    bool stays(size_t operation) const { return fates_[operation].stays; }
    // Its elements never leave the registers of one kernel.
    bool is_unstored(const Buffer& buffer) const { return notes_[buffer.notes].is_unstored; }
    // It is stored only in case the program reads it later.
    bool is_stored_for_program(const Buffer& buffer) const {
        return notes_[buffer.notes].is_for_program;
    }

  private:
    struct Fate {
        bool runs = false, stays = false;
        bool is_looked_at = false;  // as part of its reader's expression
        uint32_t effects_before = 0;
    };
    // What the operations after the current one do with a buffer.
    struct Notes {
        int definition = -1;
        int latest_use = -1;
        bool is_demanded = false, is_changed = false;
        bool is_read_now = false, is_read_later = false;
        bool is_local = true;  // all uses are of the same view, in one fusion
        bool is_unstored = false, is_for_program = false;
        bool has_handles = false;
        const Fusion* counted_in = nullptr;
    };
    struct Use {
        const Operation* operation;
        const Operand* operand;
        int fusion;
        int next;
        int last_fusion;  // of this use and those that follow `next`
        int layout = -1;
    };

    Notes& notes_of(Buffer& buffer);
    void decide(int index, const Request& request);
    bool can_stay(const Operation& operation, const Request& request);
    const Layout& layout_of(Use& use);
    int bound_for(const Operation& operation, int bound);
    int bound_for_expression(int index, int bound);
    int place(int index);
    void add_fusion(const Operation& first, int64_t count);
    void add_use(const Operation& operation, const Operand& operand, int fusion);
    void describe(Fusion& fusion);
    void order();

    std::span<const Operation> log_;
    uint64_t number_ = 0;
    int messages_ = 0;  // among the fusions
    std::vector<Fate> fates_;
    std::vector<Notes> notes_;
    std::vector<Use> uses_;
    std::vector<Layout> layouts_;  // of the uses that have been compared
    char first_room_[16 << 10];    // for the fusions' lists
    std::pmr::monotonic_buffer_resource room_{first_room_, sizeof first_room_};
    std::vector<Fusion> fusions_;  // the last to run comes first, until the plan is made
    std::vector<int> stack_;
};

}  // namespace starloom::array
