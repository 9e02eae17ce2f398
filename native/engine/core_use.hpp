// What a profile's calls have done with the idle cores that were lent to them.
#pragma once

#include <cstdint>

namespace starloom {

class Profile;

struct CoreUse {
    enum class Verdict : uint8_t { Unknown, Uses, Ignores };

    Verdict verdict = Verdict::Unknown;  // going by the latest loan
    int loans_used = 0;
    // Threads can slow a call down, above all if other programs have the cores, and a loan that is
    // ignored only delays later tasks. Each such loan is followed by twice as many calls without.
    int refusals_left = 0;
    int refusals = 0;
    // The same calls on several cores, if any has used them. The profile itself is for one core.
    Profile* wide = nullptr;
    int wide_cores = 0;
};

}  // namespace starloom
