// Running a job on an accelerator. Launching it releases the tasks that follow its data, which the
// device's events keep in order; its future, and the tasks that need that, wait until it lands.
#include "bind/delivery.hpp"
#include "bind/session.hpp"

namespace starloom {
namespace {

// A job's arrays on a device, from before its body until the device's worker has its launch.
class Staging {
  public:
    // `wanted` has a (key, array, reads, writes) for each array.
    Staging(nb::handle worker, Streak& streak, nb::handle name, nb::list wanted)
        : worker_(worker), streak_(streak), name_(name), wanted_(std::move(wanted)) {
        if (!continue_streak()) staged_ = worker_.attr("begin")(name_, wanted_, arrays);
    }

    // `token` is 0 if the body raised. Otherwise the job may land at any time from here on.
    void end(uintptr_t token) {
        nb::object number = nb::int_(token);
        if (!staged_) {
            if (token && streak_.generation == generation_ && streak_.join(number)) {
                return mark_replicas_used(Py_False);
            }
            staged_ = worker_.attr("begin_late")(name_, wanted_, replicas_);
        }
        worker_.attr("end")(staged_, number);
    }

    nb::list arrays;

  private:
    bool continue_streak() {
        if (!streak_.tokens || streak_.budget <= 0) return false;
        generation_ = streak_.generation;
        int64_t bytes = 0;
        for (nb::handle want : wanted_) {
            auto field = [&](int i) { return PyTuple_GET_ITEM(want.ptr(), i); };
            PyObject* entry = PyDict_GetItem(streak_.ready.ptr(), field(0));
            if (!entry || (field(3) == Py_True && PyTuple_GET_ITEM(entry, 2) != Py_True)) {
                return give_up();
            }
            arrays.append(nb::handle(PyTuple_GET_ITEM(entry, 0)));
            replicas_.append(nb::handle(PyTuple_GET_ITEM(entry, 1)));
            bytes += PyArray_NBYTES(as_array(field(1)));
        }
        nb::object footprint = nb::make_tuple(name_, bytes);
        PyObject* seconds = PyDict_GetItem(streak_.short_s.ptr(), footprint.ptr());
        // An allocation above may have let another thread in.
        if (!seconds || streak_.generation != generation_) return give_up();
        mark_replicas_used(Py_True);
        streak_.estimated_s += PyFloat_AsDouble(seconds);
        --streak_.budget;
        return true;
    }

    bool give_up() {
        arrays.clear();
        return false;
    }

    void mark_replicas_used(PyObject* used) {
        static PyObject* attribute = PyUnicode_InternFromString("used");
        for (nb::handle replica : replicas_) PyObject_SetAttr(replica.ptr(), attribute, used);
    }

    nb::handle worker_;
    Streak& streak_;
    nb::handle name_;
    nb::list wanted_;
    nb::list replicas_;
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

    Staging staging(worker, devices_.streak(place), job.body->name, delivery.wanted_on(place));
    delivery.use_device_arrays(worker, staging.arrays);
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
    for (nb::handle token : tokens) {
        Job& job = *reinterpret_cast<Job*>(nb::cast<uintptr_t>(token));
        if (!error.is_none()) fail(job, error);
        if (executor_->land(job)) retire(job);
    }
}

}  // namespace starloom
