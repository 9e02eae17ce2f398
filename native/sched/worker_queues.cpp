#include "sched/worker_queues.hpp"

namespace starloom {

// These policies are defined on tasks whose predecessors have ended, not merely been launched.
void WorkerQueues::push(Task& task, int) {
    if (forecast_.fetch(task, kHost).in_flight || !place(task)) waiting_.push_back(&task);
}

void WorkerQueues::place_waiting() {
    for (Task* task : std::exchange(waiting_, {})) push(*task, kNoWorker);
}

void WorkerQueues::assign(Task& task, int worker, double priority) {
    const int place = platform_.place_of(worker);
    const double seconds = platform_.seconds(task, place);
    forecast_.claim(task, place);
    queues_[worker].tasks.emplace(priority, Queued{&task, seconds});
    queues_[worker].seconds += seconds;
}

Task* WorkerQueues::pop(int worker) {
    Queue& queue = queues_[worker];
    if (queue.tasks.empty()) return nullptr;
    const Queued next = queue.tasks.extract(queue.tasks.begin()).mapped();
    queue.seconds = queue.tasks.empty() ? 0 : queue.seconds - next.seconds;
    return next.task;
}

// Time lost waiting for data is left out. Counting it makes tasks flee a device whose link is
// busy, which only adds transfers.
double WorkerQueues::free_at(int worker, double now) const {
    if (forecast_.is_stalled(worker)) return forecast_.free_at(worker, now);
    const Queue& queue = queues_[worker];
    if (queue.begun.empty()) return now + queue.seconds;
    // A worker whose task is overdue must still lose to an idle one.
    constexpr double kSoonestS = 1e-9;
    return std::max(now + kSoonestS, queue.since + queue.begun.front()) + queue.begun_s -
           queue.begun.front() + queue.seconds;
}

void WorkerQueues::started(Task& task, int worker) {
    ForecastingPolicy::started(task, worker);
    Queue& queue = queues_[worker];
    if (queue.begun.empty()) queue.since = platform_.now(), queue.begun_s = 0;
    queue.begun_s += queue.begun.emplace_back(platform_.seconds(task, platform_.place_of(worker)));
}

void WorkerQueues::finished(Task& task, int worker, bool in_flight) {
    ForecastingPolicy::finished(task, worker, in_flight);
    if (in_flight) return;
    Queue& queue = queues_[worker];
    queue.begun_s -= queue.begun.back();
    queue.begun.pop_back();
    place_waiting();
}

void WorkerQueues::completed(Task& task, int worker) {
    ForecastingPolicy::completed(task, worker);
    Queue& queue = queues_[worker];
    queue.begun_s -= queue.begun.front();
    queue.begun.pop_front();
    queue.since = platform_.now();
    place_waiting();
}

void WorkerQueues::stalled(int worker) {
    ForecastingPolicy::stalled(worker);
    while (Task* task = pop(worker)) waiting_.push_back(task);
    place_waiting();
}

bool Dmda::place(Task& task) {
    const double now = platform_.now();
    const Places trials = trial_places(task, task.places);
    // Where devices share a link, every one is taken to be copying both ways at once, as in StarPU,
    // and a transfer counts against a worker even if it is hidden behind other work.
    const bool shares_link = platform_.host_bytes_per_s != kNever && platform_.devices() > 1;
    const double contention = shares_link ? 2 * platform_.devices() : 1;
    int best = kNoWorker;
    double best_end = kNever;
    for_each_place(trials ? trials : task.places, [&](int place) {
        const double transfer_s = contention * forecast_.fetch(task, place).seconds;
        const double run_s = platform_.seconds(task, place);
        const int first = place == kHost ? 0 : platform_.worker_at(place);
        for (int worker = first; worker < first + platform_.workers_at(place); ++worker) {
            const double end = std::max(free_at(worker, now), now + transfer_s) + run_s +
                               (shares_link ? transfer_s : 0);
            if (end < best_end) best = worker, best_end = end;
        }
    });
    if (trials) {
        reserve_trial(task, platform_.place_of(best));
    } else if (task.profile && task.profile->resolved().calibrating() && assigned(best)) {
        return false;  // a queue filled on a guess could not be undone
    }
    assign(task, best, sorted_ ? static_cast<double>(task.priority) : 0);
    return true;
}

}  // namespace starloom
