#include "python/session/launcher.hpp"

#include "engine/launches.hpp"
#include "python/arguments/delivery.hpp"
#include "python/arguments/overlaps.hpp"

namespace starloom {
namespace {

constexpr int kTimingsBeforeSampling = 3;
enum Timing { Long, Sampled, Untimed };  // as in starloom.memory.worker

BoundOption& option_of(const Work& work) { return *static_cast<BoundOption*>(work.option); }

// A job's arrays on a device, from before its body until the device's worker has its launch.
class Staging {
  public:
    Staging(nb::handle worker, LaunchBatch& batch, const Job& job, Delivery& delivery, int place)
        : worker_(worker),
          batch_(batch),
          name_(job.body->name),
          placed_(delivery.place_on(worker, place)) {
        const BoundOption& option = option_of(job);
        const Timing timing = !(option.short_s >= 0) || batch_.time_all ? Long
                              : batch_.budget <= 0 || job.is_trial      ? Sampled
                                                                        : Untimed;
        if (timing == Untimed) {
            --batch_.budget;
            batch_.estimated_s += option.short_s;
            if (continue_batch(delivery)) return;
        }
        nb::list arrays;
        staged_ =
            worker_.attr("begin")(name_, wanted(), arrays, int{timing}, job.sequence, option.id);
        for (size_t i = 0; i < placed_.size(); ++i) placed_[i].on_device = delivery.keep(arrays[i]);
    }

    // `token` is 0 if the body raised. Otherwise the job may complete at any time from here on.
    void end(uintptr_t token) {
        nb::object number = nb::int_(token);
        if (!staged_) {
            if (token && batch_.generation == generation_ && batch_.join(number)) {
                return mark_replicas_used(Py_False);
            }
            nb::list replicas;
            for (PyObject* replica : replicas_) replicas.append(nb::handle(replica));
            staged_ = worker_.attr("begin_late")(name_, wanted(), replicas);
        }
        worker_.attr("end")(staged_, number);
    }

  private:
    nb::list wanted() const {
        nb::list wanted;
        for (const Delivery::Placed& array : placed_) {
            nb::handle host = reinterpret_cast<PyObject*>(array.host);
            wanted.append(nb::make_tuple(view_key(array.host), host, reads(array.mode),
                                         writes(array.mode), array.is_fresh));
        }
        return wanted;
    }

    bool continue_batch(Delivery& delivery) {
        if (!batch_.tokens) return false;
        for (Delivery::Placed& array : placed_) {
            LaunchBatch::Ready* ready = batch_.find(array.host);
            if (!ready || (writes(array.mode) && !ready->writable)) return false;
            array.on_device = delivery.keep(ready->device_array);
            replicas_.push_back(delivery.keep(ready->replica));
        }
        generation_ = batch_.generation;
        mark_replicas_used(Py_True);
        // Without the GIL, marking can let in a thread that drops a replica.
        if (batch_.generation == generation_) return true;
        mark_replicas_used(Py_False);
        return false;
    }

    void mark_replicas_used(PyObject* used) {
        PyObject* slot = batch_.used_slot.ptr();
        for (PyObject* replica : replicas_) Py_TYPE(slot)->tp_descr_set(slot, replica, used);
    }

    nb::handle worker_;
    LaunchBatch& batch_;
    nb::handle name_;
    std::span<Delivery::Placed> placed_;
    SmallVector<PyObject*, 8> replicas_;
    nb::object staged_;  // null while it is part of the batch
    uint64_t generation_ = 0;
};

// Only where it is: a future must not keep arrays alive. The program can't see sl.empty data.
void note_written(const Job& job) {
    const Description& description = job.current();
    std::vector<Layout>*& written = job.future().written_on_device;
    for (const Node& node : description.nodes) {
        if (node.kind != Kind::Array || !writes(node.mode) || !node.has(kArgument)) continue;
        if (node.parent >= 0 && description.nodes[node.parent].kind == Kind::Data) continue;
        if (!written) written = new std::vector<Layout>;
        written->push_back(layout_of(node.array()));
    }
}

// Has the layout's bytes as its elements, which must never be touched.
nb::object footprint_of(const Layout& layout) {
    npy_intp shape[Layout::kMaxAxes + 1] = {layout.run}, strides[Layout::kMaxAxes + 1] = {1};
    for (int i = 0; i < layout.axis_count; ++i) {
        shape[i + 1] = layout.axes[i].count;
        strides[i + 1] = layout.axes[i].stride;
    }
    return checked(PyArray_New(&PyArray_Type, layout.axis_count + 1, shape, NPY_UINT8, strides,
                               reinterpret_cast<void*>(layout.start), 0, 0, nullptr));
}

}  // namespace

void Launcher::show_writes(Future& future) const {
    if (core_.is_usable() && devices_.hold_anything()) {
        nb::list arrays;
        for (const Layout& layout : std::vector(*future.written_on_device))
            arrays.append(footprint_of(layout));
        devices_.coherence().attr("show")(arrays);
    }
    delete std::exchange(future.written_on_device, nullptr);
}

void Launcher::launch(Job& job, int place, Outcome& outcome) {
    InsideTask inside(devices_.kind_of(place));
    nb::handle worker = devices_.worker(place);
    if (job.description.binds_late) {
        job.reopen();
        const Places places = devices_.narrow(job.places, job.current(), job.body->name);
        if (!(places & place_bit(place))) {
            outcome.retry_at = places;
            return;
        }
    }

    profiles_.bind_late(job, core_.executor());
    Delivery delivery(job.current(), &job, &reductions_, &devices_);
    Staging staging(worker, devices_.batch(place), job, delivery, place);
    try {
        job.result = job.invoke(delivery, devices_.kind_of(place), outcome.result_bytes);
        note_written(job);
    } catch (const std::exception&) {
        staging.end(0);
        throw;
    }
    staging.end(reinterpret_cast<uintptr_t>(&job));
    outcome.in_flight = true;
}

// A device says how long a task took, but not when. So the tasks of a launch are laid end to end
// before the moment that it was seen to finish.
void Launcher::note_device_times(std::span<Work* const> jobs, double first_s) {
    int64_t& busy_until = busy_until_ns_[core_.executor().place_of(jobs.front()->worker)];
    const int64_t now = nanoseconds(Clock::now());
    int64_t end = now;
    for (size_t i = jobs.size(); i-- > 0;) {
        Work& job = *jobs[i];
        const bool timed = i == 0 && first_s >= 0;
        const int64_t length =
            std::llround(std::fmax(timed ? first_s : option_of(job).short_s, 0) * 1e9);
        const int64_t earliest = std::max(busy_until, job.taken_ns);
        job.end_ns = std::max(end, earliest);
        end = job.start_ns = std::max(job.end_ns - length, earliest);
        job.estimated = !timed || job.end_ns - job.start_ns < 0.95 * length;
    }
    busy_until = now;
}

void Launcher::complete(nb::list tokens, nb::handle error, double seconds, bool typical) {
    std::vector<Work*> jobs;
    jobs.reserve(tokens.size());
    for (nb::handle token : tokens) {
        jobs.push_back(static_cast<Job*>(PyLong_AsVoidPtr(token.ptr())));
        prefetch(jobs.back(), sizeof(Job));
    }
    if (!error.is_none()) {
        for (Work* job : jobs) failures_.add(static_cast<Job&>(*job), error);
    }
    if (jobs.empty()) return;
    if (core_.recorder()) note_device_times(jobs, seconds);
    if (typical && seconds >= 0) {
        jobs.front()->seconds = static_cast<float>(seconds);
        BoundOption& option = option_of(*jobs.front());
        const bool is_short = ++option.timings >= kTimingsBeforeSampling && seconds < kShortLaunchS;
        option.timings = std::min(option.timings, kTimingsBeforeSampling);
        option.short_s = is_short ? seconds : kUnknown;
    }
    core_.executor().complete_launches(jobs);
    retirement_.retire_all(jobs);
}

}  // namespace starloom
