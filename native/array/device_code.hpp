// A fusion as a device runs it: steps, which are the same for each round of a time loop, and the
// numbers that are not. starloom.devices.kernels.source turns the steps into a kernel.
#pragma once

#include <string>
#include <vector>

#include "array/planner.hpp"
#include "array/ranges.hpp"

namespace starloom::array {

struct DeviceCode {
    static constexpr int kGroupBits = 8;  // a group has 256 threads
    // Among a fusion's words. The last three are of its first axis.
    static constexpr int kBoxes = 1, kTeamBits = 3, kLength = 5, kAlong = 6, kSide = 8;

    // A step's number names its value. It has no padding, since its bytes are compared.
    struct Step {
        enum class Code : uint8_t { Load, Constant, Call, Take, Expand, Store, Reduce, Compress };

        const Loop* loop = nullptr;
        Code code;
        bool warns = false;  // so it has the next alarm
        int16_t size = 0;
        int16_t inputs[kMostInputs] = {-1, -1, -1};
        int16_t pointer = -1;
        int16_t word = -1;  // the first of its strides, of its constant, or a stride and a length
        int16_t extra =
            -1;  // the first word of a roll's shifts, or the pointer to a mask's offsets
    };
    struct Pointer {
        Memory* memory;
        int64_t offset;
        int64_t stride = 0;      // along the first axis; zero if each row may use all of it
        bool is_by_box = false;  // the stride is for each box along that axis, and not each row
    };
    struct Touch {
        Memory* memory;
        Range range;
        bool needs_values;  // false if it overwrites every byte unread
        bool writes;
    };
    struct Alarm {
        Site* site;
        const char* name;
    };

    // Call it while the plan is being committed.
    DeviceCode(const Fusion& fusion, std::span<const Operation> log, const Plan& plan);
    // For a matrix product, which has no steps.
    DeviceCode() = default;
    // Equal for two that can share a kernel.
    std::string structure() const;
    void set_boxes(int64_t boxes);

    // Larger kernels need 64-bit indices. Tests lower it.
    static inline int64_t most_narrow = (int64_t(1) << 31) - (1 << kGroupBits);

    int ndim = 0;
    bool has_teams = false, is_wide = false;
    bool is_divisible = false;  // along its first axis
    bool suits_device = true;   // otherwise only `touches` is of use
    int64_t groups = 0;
    std::vector<Step> steps;
    std::vector<Pointer> pointers;
    std::vector<int64_t> words;  // the first is left for the number of its first alarm
    std::vector<Touch> touches;  // one for each pointer
    std::vector<Alarm> alarms;
};

}  // namespace starloom::array
