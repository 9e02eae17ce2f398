// How far a device's worker runs ahead of its device, in a run and in a simulation alike.
#pragma once

namespace starloom {

// Two events cost as much as a kernel this short, so only a sample of those is timed, and a device
// takes them by the thousand.
constexpr double kShortLaunchS = 200e-6;

// A short launch has a load of one. Running ahead lets the next tasks' inputs arrive during this
// one, but running further would take tasks that another device could start sooner.
constexpr int kLongLoad = 1024;
constexpr int kMaxLoad = 4 * kLongLoad;

}  // namespace starloom
