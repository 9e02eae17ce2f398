// Decides whether a kernel runs on the CPUs or on the device. All times are in nanoseconds.
//
// No single kernel pays for moving its arrays, so the choice is made for stretches of the program.
// On the CPUs it adds up what the device would have saved. When that covers a stake, the work moves
// over, and stays until transfers and slow kernels have used up the stake and all that was gained.
// Each loss doubles the next stake, and makes the wait for it four times as long.
#pragma once

#include <algorithm>
#include <optional>

namespace starloom::array {

class Placement {
  public:
    struct Offer {
        double on_cpus;
        std::optional<double> on_device;  // none if it can't run there, or not yet
        double to_device = 0;             // the transfers that it needs to run there
        double to_cpus = 0;               // those that it needs, and causes later, to run here
        double round_trip = 0;            // of all its arrays
    };

    bool is_on_device() const { return is_on_device_; }

    bool chooses_device(const Offer& offer) {
        const double saving = offer.on_device ? offer.on_cpus - *offer.on_device : 0;
        if (!is_on_device_) {
            balance_ = std::max(balance_ + (offer.on_device ? saving : -offer.round_trip), 0.0);
            stake_ = std::max(least_stake_, kKernelsInStake * offer.to_device);
            if (saving <= 0 || balance_ < stake_ * patience_) return false;
            is_on_device_ = true;
            balance_ = stake_;
        } else if (!offer.on_device || saving + offer.to_cpus < offer.to_device / kUsesOfUpload) {
            return false;
        }
        charge(-saving);
        return true;
    }

    // For each transfer, whatever asked for it.
    void charge(double loss) {
        if (!is_on_device_) return;
        balance_ = std::min(balance_ - loss, std::max(kMostSaved, 2 * stake_));
        if (balance_ >= 2 * stake_) patience_ = 1, least_stake_ = kLeastStake;
        if (balance_ >= 0) return;
        is_on_device_ = false;
        least_stake_ = 2 * (stake_ - balance_);
        patience_ = std::min(2 * patience_, kMostPatience);
        balance_ = 0;
    }

  private:
    static constexpr double kLeastStake = 20e6, kMostSaved = 2e9, kMostPatience = 64;
    static constexpr double kKernelsInStake = 4;  // the next ones need other arrays
    static constexpr double kUsesOfUpload = 8;

    bool is_on_device_ = false;
    double balance_ = 0;
    double stake_ = kLeastStake, least_stake_ = kLeastStake, patience_ = 1;
};

}  // namespace starloom::array
