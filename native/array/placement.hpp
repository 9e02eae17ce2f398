// Decides whether a kernel runs on the CPUs or on the device. All times are in nanoseconds.
//
// No single kernel pays for moving its arrays, so the first choice is made for stretches of the
// program. On the CPUs it adds up what the device would have saved, and would save on the kernels
// that are already planned. When that covers a stake, the work moves over, and stays until
// transfers and slow kernels have used up the stake and all that was gained. Each loss doubles the
// next stake, and makes the wait for it four times as long.
//
// Within such a stretch each kernel takes the side that is quicker, transfers included. It may be
// there only because its arrays are, so it changes sides once it has lost what moving them costs.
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
        double shared = 0;       // a round trip of the arrays that it shares with kernels that gain
        double ahead = 0;        // the gain of the planned kernels that follow it
        double paid_before = 0;  // what an earlier run gained on the device, with this kernel

        // In a stretch on the device, where it may still choose the CPUs.
        double gain() const {
            return on_device ? std::max(on_cpus - *on_device, -shared) : -shared;
        }
    };
    // Of one kind of kernel.
    struct Regret {
        double lost = 0, patience = 1;
    };

    bool is_on_device() const { return is_on_device_; }
    double gained() const { return gained_; }

    bool chooses_device(const Offer& offer, Regret& regret) {
        if (!(is_on_device_ ? suits_device(offer, regret) : begins_stretch(offer))) return false;
        charge(*offer.on_device - offer.on_cpus);
        return true;
    }

    // For each transfer, whatever asked for it.
    void charge(double loss) {
        if (!is_on_device_) return;
        gained_ -= loss;
        balance_ = std::min(balance_ - loss, std::max(kMostSaved, 2 * stake_));
        if (balance_ >= 2 * stake_) patience_ = 1, least_stake_ = kLeastStake;
        if (balance_ >= 0) return;
        is_on_device_ = trusts_earlier_run_ = false;
        least_stake_ = 2 * (stake_ - balance_);
        patience_ = std::min(2 * patience_, kMostPatience);
        balance_ = 0;
    }

  private:
    static constexpr double kLeastStake = 20e6, kMostSaved = 2e9, kMostPatience = 64;
    static constexpr double kKernelsInStake = 4;  // the next ones need other arrays
    static constexpr double kUsesOfUpload = 8;

    bool begins_stretch(const Offer& offer) {
        balance_ = std::max(balance_ + offer.gain(), 0.0);
        stake_ = std::max(least_stake_, kKernelsInStake * offer.to_device);
        const double credit = trusts_earlier_run_ ? std::min(offer.paid_before, kMostSaved) : 0;
        if (offer.gain() <= 0 || balance_ + offer.ahead + credit < stake_ * patience_) return false;
        balance_ = std::max(stake_, credit / 2);
        return is_on_device_ = true;
    }

    static bool suits_device(const Offer& offer, Regret& regret) {
        if (!offer.on_device) return false;
        const double saving = offer.on_cpus - *offer.on_device;
        const bool is_quicker =
            saving + offer.to_cpus >= offer.to_device / (saving > 0 ? kUsesOfUpload : 1);
        const double loss = is_quicker ? -saving : saving + offer.to_cpus;
        const double move = is_quicker ? offer.to_cpus : offer.to_device;
        if (loss <= 0 || (regret.lost += loss) < regret.patience * move) return is_quicker;
        regret = {0, 4 * regret.patience};  // other kernels may bring its arrays straight back
        return !is_quicker;
    }

    bool is_on_device_ = false, trusts_earlier_run_ = true;
    double balance_ = 0, gained_ = 0;
    double stake_ = kLeastStake, least_stake_ = kLeastStake, patience_ = 1;
};

}  // namespace starloom::array
