#include "sim/simulator.hpp"

#include <numbers>

#include "engine/launches.hpp"

namespace starloom {
namespace {

int load_of(const Step& step) { return step.seconds < kShortLaunchS ? 1 : kLongLoad; }

uint64_t mix(uint64_t x) {  // SplitMix64
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// Log-normal with mean 1. It depends on the task alone, so every scheduler sees the same noise.
double noise_factor(double deviation, uint64_t seed, uint64_t task) {
    const uint64_t bits = mix(mix(seed + 1) + task * 0x9e3779b97f4a7c15);
    const double u = ((bits >> 32) + 0.5) / 0x1p32, v = (bits & 0xFFFFFFFF) / 0x1p32;
    const double normal = std::sqrt(-2 * std::log(u)) * std::cos(2 * std::numbers::pi * v);
    const double variance = std::log1p(deviation * deviation);
    return std::exp(std::sqrt(variance) * normal - variance / 2);
}

}  // namespace

Simulator::Simulator(Platform& platform, Settings settings)
    : platform_(platform),
      settings_(settings),
      timeline_(platform),
      memories_(platform, timeline_),
      workers_(platform.workers()),
      busy_s_(platform.places.size()) {
    platform.is_simulated = true;
    platform.has_serial_queue = platform.nodes == 1;  // for profiles that are declared serial
    platform.now = [this] { return timeline_.now(); };
}

std::unique_ptr<Policy> Simulator::combine(std::vector<std::unique_ptr<Policy>> policies) {
    if (policies.size() == 1) return std::move(policies[0]);
    auto cluster = std::make_unique<NodePolicies>(
        platform_, std::move(policies), [this](Task& task) { return hold_for_messages(task); });
    cluster_ = cluster.get();
    return cluster;
}

void Simulator::attach(Executor& executor, Host& host) {
    executor_ = &executor;
    host_ = &host;
    timeline_.recorder = executor.recorder_;
    executor.virtual_now_ = [this] { return time_point(timeline_.now_ns()); };
}

bool Simulator::hold_for_messages(Task& task) {
    Steps messages;
    memories_.send_inputs(task, static_cast<Work&>(task).on_every_node, messages);
    if (messages.empty()) return false;
    timeline_.add({.kind = Step::Kind::Arrival, .work = static_cast<Work*>(&task)}, messages);
    return true;
}

double Simulator::duration(const Work& work, int place) const {
    if (!work.option) return 0;
    const bool replayed = work.replayed_s >= 0 && (work.replayed_on & place_bit(place));
    double seconds = replayed ? work.replayed_s : work.option->prior_s;
    if (settings_.noise > 0)
        seconds *= noise_factor(settings_.noise, settings_.seed, work.sequence);
    // The replayed time of a serial task includes its own overhead.
    return Timeline::rounded(seconds + (replayed && work.serial ? 0 : settings_.task_overhead_s));
}

bool Simulator::start_next(Lock& guard, int index) {
    Worker& worker = workers_[index];
    Work* work = worker.taken ? worker.taken : executor_->start_next(index);
    if (!work) return false;
    Engine& engine = executor_->engine_;
    CoreBudget& cores = engine.cores(index);
    if (work->cores == CoreBudget::kUndecided) cores.decide_loan(*work, engine.rivals_of(*work));
    if (cores.awaits_reservation(*work)) {
        progressed_ |= !std::exchange(worker.taken, work);
        return false;
    }
    progressed_ = true;
    worker.taken = worker.load >= kMaxLoad ? work : nullptr;
    if (worker.taken) return true;
    const int place = platform_.place_of(index);
    const Clock::time_point now = executor_->now();

    if (!work->option || work->cancelled || work->fault || work->needs_futures) {
        guard.unlock();
        Outcome outcome = host_->simulate(*work);
        guard.lock();
        if (outcome.fault || !work->option) {
            if (executor_->apply_outcome(*work, index, outcome, now))
                executor_->defer_retirement(*work);
            return true;
        }
    }

    after_.clear();
    if (moves_data()) memories_.prepare(*work, place, after_);
    after_.push_back(worker.last);
    const StepPtr step = timeline_.add(
        {.kind = Step::Kind::Compute, .seconds = duration(*work, place), .work = work}, after_);
    if (moves_data()) memories_.commit(*work, place, step, work->on_every_node);
    if (cluster_) memories_.send_outputs(*work);
    if (!worker.load && timeline_.recorder) {
        timeline_.recorder->paused(index, Recorder::Pause::Idle, Timeline::to_ns(worker.idle_since),
                                   timeline_.now_ns());
        worker.idle_since = timeline_.now();
    }
    if (work->serial) {
        serial_s_ += step->seconds;
        serial_end_ = timeline_.now() + step->seconds;
    }
    worker.last = step;
    worker.load += place == kHost ? kMaxLoad : load_of(*step);
    if (place != kHost) {
        Outcome launched{.in_flight = true};
        executor_->apply_outcome(*work, index, launched, now);
    }
    return true;
}

void Simulator::end(const Step& step) {
    if (step.kind == Step::Kind::Arrival) return cluster_->deliver(*step.work);
    if (step.kind != Step::Kind::Compute) return;
    Work& work = *step.work;
    Worker& worker = workers_[work.worker];
    const int place = platform_.place_of(work.worker);
    work.start_ns = Timeline::to_ns(step.start);
    work.end_ns = timeline_.now_ns();
    if (timeline_.recorder) {
        timeline_.recorder->paused(work.worker, Recorder::Pause::Transfer,
                                   Timeline::to_ns(worker.idle_since), work.start_ns);
    }
    worker.idle_since = timeline_.now();
    worker.load -= place == kHost ? kMaxLoad : load_of(step);
    busy_s_[place] += step.seconds;
    if (work.option->joules > 0) {
        const double nominal_s = work.option->prior_s;
        joules_ += work.option->joules * (nominal_s > 0 ? step.seconds / nominal_s : 1);
    }
    if (place == kHost) {
        Outcome outcome;
        executor_->apply_outcome(work, work.worker, outcome, executor_->now());
    } else {
        executor_->event_ns_ = work.end_ns;
        executor_->engine_.complete(work);
        executor_->note_finished(work, executor_->now(), true);
    }
    executor_->defer_retirement(work);
}

void Simulator::dispatch_node(Lock& guard, int node) {
    const int first = node * platform_.node_workers();
    // One task for each device in turn, as their threads would take them.
    for (int worker = first + platform_.cpus; worker < first + platform_.node_workers(); ++worker) {
        const Worker& device = workers_[worker];
        if (device.load < kMaxLoad || (takes_when_full_ && !device.taken))
            start_next(guard, worker);
    }
    const bool ask_each = executor_->engine_.policy().assigns_to_workers() ||
                          executor_->engine_.cores(first).has_claims();
    for (int worker = first; worker < first + platform_.cpus; ++worker) {
        if (!workers_[worker].load && !start_next(guard, worker) && !ask_each) break;
    }
}

void Simulator::dispatch(Lock& guard) {
    do {
        progressed_ = false;
        if (executor_->engine_.policy().awaits_decision()) {
            guard.unlock();
            host_->decide();
            guard.lock();
        }
        if (!cluster_) dispatch_node(guard, 0);
        for (int node : cluster_ ? std::exchange(cluster_->changed, {}) : std::set<int>()) {
            const bool before = std::exchange(progressed_, false);
            dispatch_node(guard, node);
            if (progressed_) cluster_->changed.insert(node);
            progressed_ |= before;
        }
    } while (progressed_);
}

bool Simulator::step(double until) {
    if (std::exchange(stepping_, true)) return false;  // another thread is stepping
    struct Reset {
        bool& flag;
        ~Reset() { flag = false; }
    } reset{stepping_};

    Lock guard = executor_->lock();
    const uint64_t pending = executor_->pending_;
    dispatch(guard);
    if (executor_->pending_ != pending) return true;
    const double next = timeline_.next_end();
    if (next == kNever) return false;
    Policy& policy = executor_->engine_.policy();
    // Reviews get rarer while nothing ends, or simulating a long wait would itself take long.
    const double least_s = std::max((timeline_.now() - last_end_) / 64, 1e-9);
    if (const double review =
            Timeline::rounded(timeline_.now() + std::max(policy.review_after(), least_s));
        timeline_.now() < review && review < std::min(next, until)) {
        timeline_.advance_to(review);
        policy.review();
        return true;
    }
    if (next > until) return false;
    while (timeline_.next_end() <= next) end(*timeline_.end_next());
    last_end_ = next;
    return true;
}

void Simulator::advance_to(double time) {
    while (step(time)) {
    }
    timeline_.advance_to(time);
}

void Simulator::run_program(double seconds) {
    double until = std::max(timeline_.now(), serial_end_) + seconds;
    for (;;) {
        const double before_s = serial_s_;
        advance_to(until);
        if (serial_s_ == before_s) return;
        until += serial_s_ - before_s;
    }
}

void Simulator::fetch(const Task* hold) {
    if (!moves_data()) return;
    Lock guard = executor_->lock();
    hold ? memories_.lend(*hold, fetches_) : memories_.hand_back(fetches_);
}

bool Simulator::has_fetched() {
    while (!fetches_.empty() && is_over(fetches_.back())) fetches_.pop_back();
    return fetches_.empty();
}

}  // namespace starloom
