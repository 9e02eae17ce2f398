// Running a job on an accelerator. Launching it releases the tasks that follow its data, which the
// device's events keep in order; its future, and the tasks that need that, wait until it lands.
#include "bind/delivery.hpp"
#include "bind/session.hpp"

namespace starloom {

nb::object Session::launch(Job& job, int place, Outcome& outcome) {
    InsideTask inside(devices_.kind_of(place));
    nb::handle worker = devices_.worker(place);
    Delivery delivery(job, &reductions_, &devices_);
    std::span<const Leaf> leaves = delivery.collect();
    if (job.binds_late) {
        const Places places = devices_.narrow(job.places, leaves, job.body->name);
        if (!(places & place_bit(place))) {
            outcome.retry_at = places;
            return {};
        }
    }

    nb::object staged = delivery.stage_on(worker, place);
    nb::object result;
    try {
        result = job.call_body(job.body->functions[devices_.kind_of(place)], delivery,
                               outcome.result_bytes);
    } catch (const std::exception&) {
        worker.attr("end")(staged, 0);
        throw;
    }
    job.result = result;
    outcome.in_flight = true;
    return staged;
}

// The last step of a launch: from here on the job may land at any time.
void Session::let_fly(Job& job, int place, nb::handle staged) {
    static PyObject* end = PyUnicode_InternFromString("end");
    nb::object token = nb::int_(reinterpret_cast<uintptr_t>(&job));
    checked(PyObject_CallMethodObjArgs(devices_.worker(place).ptr(), end, staged.ptr(), token.ptr(),
                                       nullptr));
}

void Session::land(uintptr_t token, nb::handle error) {
    Job& job = *reinterpret_cast<Job*>(token);
    if (!error.is_none()) fail(job, error);
    if (executor_->land(job)) retire(job);
}

}  // namespace starloom
