// Running a job on an accelerator. Launching it releases the tasks that follow its data, which the
// device's events keep in order; its future, and the tasks that need that, wait until it lands.
#include "bind/delivery.hpp"
#include "bind/session.hpp"

namespace starloom {
namespace {

// A job's arrays on a device, from before its body until the device's worker has its launch.
class Staging {
  public:
    Staging(nb::handle worker, Streak& streak, nb::handle name, Delivery& delivery, int place)
        : worker_(worker), streak_(streak), name_(name), placed_(delivery.place_on(worker, place)) {
        if (continue_streak(delivery)) return;
        nb::list arrays;
        staged_ = worker_.attr("begin")(name_, wanted(), arrays);
        for (size_t i = 0; i < placed_.size(); ++i) placed_[i].on_device = delivery.keep(arrays[i]);
    }

    // `token` is 0 if the body raised. Otherwise the job may land at any time from here on.
    void end(uintptr_t token) {
        nb::object number = nb::int_(token);
        if (!staged_) {
            if (token && streak_.generation == generation_ && streak_.join(number)) {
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
            wanted.append(
                nb::make_tuple(view_key(array.host), host, reads(array.mode), writes(array.mode)));
        }
        return wanted;
    }

    bool continue_streak(Delivery& delivery) {
        int64_t bytes = 0;
        for (const Delivery::Placed& array : placed_) bytes += PyArray_NBYTES(array.host);
        nb::object footprint = nb::make_tuple(name_, bytes);
        // Nothing below runs Python, so no other thread can disturb the streak meanwhile.
        PyObject* seconds = PyDict_GetItem(streak_.short_s.ptr(), footprint.ptr());
        if (!seconds || !streak_.tokens || streak_.budget <= 0) return false;
        for (Delivery::Placed& array : placed_) {
            Streak::Ready* ready = streak_.find(array.host);
            if (!ready || (writes(array.mode) && !ready->writable)) return false;
            array.on_device = delivery.keep(ready->device_array);
            replicas_.push_back(delivery.keep(ready->replica));
        }
        mark_replicas_used(Py_True);
        generation_ = streak_.generation;
        streak_.estimated_s += PyFloat_AsDouble(seconds);
        --streak_.budget;
        return true;
    }

    void mark_replicas_used(PyObject* used) {
        static PyObject* attribute = PyUnicode_InternFromString("used");
        for (PyObject* replica : replicas_) PyObject_SetAttr(replica, attribute, used);
    }

    nb::handle worker_;
    Streak& streak_;
    nb::handle name_;
    std::span<Delivery::Placed> placed_;
    SmallVector<PyObject*, 8> replicas_;
    nb::object staged_;  // null while it is part of the streak
    uint64_t generation_ = 0;
};

}  // namespace

void Session::launch(Job& job, int place, Outcome& outcome) {
    InsideTask inside(devices_.kind_of(place));
    nb::handle worker = devices_.worker(place);
    Delivery delivery(job, &reductions_, &devices_);
    std::span<const Leaf> leaves = delivery.collect();
    if (job.binds_late) {
        const Places places = devices_.narrow(job.places, leaves, job.body->name);
        if (!(places & place_bit(place))) {
            outcome.retry_at = places;
            return;
        }
    }

    Staging staging(worker, devices_.streak(place), job.body->name, delivery, place);
    try {
        job.result = job.call_body(job.body->functions[devices_.kind_of(place)], delivery,
                                   outcome.result_bytes);
    } catch (const std::exception&) {
        staging.end(0);
        throw;
    }
    staging.end(reinterpret_cast<uintptr_t>(&job));
    outcome.in_flight = true;
}

void Session::land(nb::list tokens, nb::handle error) {
    std::vector<Work*> jobs;
    for (nb::handle token : tokens) {
        auto* job = static_cast<Job*>(PyLong_AsVoidPtr(token.ptr()));
        if (!error.is_none()) fail(*job, error);
        jobs.push_back(job);
    }
    executor_->land(jobs);
    retire_all(jobs);
}

}  // namespace starloom
