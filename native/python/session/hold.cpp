#include "python/session/hold.hpp"

#include "python/arguments/claims.hpp"
#include "python/arguments/delivery.hpp"
#include "python/arguments/holders.hpp"
#include "python/arguments/opener.hpp"
#include "python/session/session.hpp"

namespace starloom {

PythonHold::PythonHold(Session& session, nb::handle data, const Parameter& parameter, bool checked,
                       std::optional<double> timeout_s, nb::handle substitutes)
    : session_(session), session_object_(nb::borrow(session.object())) {
    Executor& executor = session.core().usable_executor();
    try {
        // Once the tasks that it waited for have ended, its holders may have other contents.
        for (bool is_final = false; !is_final;) {
            release();
            references_ = Job::make();
            Description& description = references_->description;
            Opener opener(description, &session,
                          checked ? Opener::Purpose::Acquire : Opener::Purpose::Order);
            opener.substitute(substitutes);
            opener.add_argument(data, parameter);
            opener.finish();
            if (opener.met_moved_data() && !timeout_s) {
                session.wait_for_submitted();
                continue;
            }
            const Claims claims(*references_, &session);
            hold_ = &executor.request(claims.accesses());
            if (!timeout_s)
                session.help([&] { return executor.take_for_caller(hold_, hold_->sequence); });
            {
                Wait grant(executor, Wait::For::Grant, hold_);
                session.waiter().block(grant, timeout_s);
            }
            if (PyObject* cause = hold_->fault ? cause_of(hold_->fault)
                                  : checked    ? references_->failed_dependency()
                                               : nullptr) {
                if (checked) session.failures().mark_seen(cause);
                raise(hook("dependency_error")(parameter.label, nb::handle(cause)));
            }
            is_final = !late_holders_changed(description);
            if (is_final) opener.commit();
        }
        if (Simulation* simulation = session.simulation()) simulation->fetch(hold_);
        session.recording().record_request(
            [&](Recorder& recorder, Engine&) { recorder.held(*hold_); });
        const Description& description = references_->description;
        if (checked) {
            Delivery delivery(description, nullptr, nullptr, &session.devices());
            delivery.prepare();
            value = nb::borrow(delivery.root(0));
        }
        for (const Node& node : description.nodes) {
            if (node.array()) arrays.append(nb::handle(node.object));
        }
        used_ = true;
    } catch (const std::exception&) {
        release();
        throw;
    }
}

void PythonHold::release() {
    if (!hold_) return;
    Hold& hold = *std::exchange(hold_, nullptr);
    if (!session_.core().inherited()) session_.core().executor().release(hold, used_);
    references_.reset();
    arrays.clear();
    free_dropped_faults();
}

void wait_for_writers(Session& session, nb::handle value, std::optional<double> timeout_s) {
    if (!session.core().is_usable() || is_scalar(value)) return;
    Parameter reader;
    reader.label = nb::str("result()");
    reader.declared = true;
    PythonHold hold(session, value, reader, false, timeout_s);
    if (nb::handle coherence = session.devices().coherence())
        coherence.attr("settle")(hold.arrays, false);
}

bool wait_for_holders(Session& session, const Description& description, bool with_arrays) {
    if (description.edges.empty() && !description.binds_late) return false;
    std::vector<Access> accesses;
    for (const Node& node : description.nodes) {
        if (node.has(kLate) && node.is_mutable())
            accesses.push_back({claimed_by(node), Mode::In, nullptr});
        if (with_arrays && node.kind == Kind::Array && PyArray_SIZE(node.array()) &&
            PyDataType_REFCHK(PyArray_DESCR(node.array())))
            accesses.push_back({claimed_by(node), Mode::In, nullptr});
    }
    if (accesses.empty()) return false;
    Executor& executor = session.core().usable_executor();
    struct Release {
        Executor& executor;
        Hold& hold;
        ~Release() { executor.release(hold, false); }
    } held{executor, executor.request(accesses)};
    Wait grant(executor, Wait::For::Grant, &held.hold);
    session.waiter().block(grant);
    return true;
}

}  // namespace starloom
