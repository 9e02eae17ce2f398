// What an open `acquire` blocks, on any rank.
//
// A rank's own engine sees only its share of a chain of tasks that passes through other ranks. But
// every rank sees every call, so each can tell by itself which of them must wait for the block.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "mpi/survey.hpp"
#include "python/arguments/overlaps.hpp"
#include "python/arguments/owned.hpp"

namespace starloom::mpi {

class BlockedCalls {
  public:
    explicit BlockedCalls(const Survey& held) : thread(PyThread_get_thread_ident()) { add(held); }

    // With `takes_all`, as if it wrote everything that it reaches.
    bool blocks(const Description& description, bool takes_all = false) const {
        return std::ranges::any_of(description.nodes, [&](const Node& node) {
            if (!is_ordered(node)) return false;
            const Mode mode = takes_all ? Mode::InOut : mode_of(node);
            auto conflicts = [&](Mode other) {
                return mode != other || mode == Mode::Out || mode == Mode::InOut;
            };
            auto conflicts_with = [&](int other) { return conflicts(Mode(other)); };
            if (node.array()) return memory_.any(claimed_by(node), conflicts_with);
            if (node.kind == Kind::Data) {
                auto parts = data_.find(whole_of(node.object).ptr());
                return parts != data_.end() &&
                       parts->second.any(elements_of(node.object), conflicts_with);
            }
            auto known = objects_.find(node.identity());
            return blocks_future(node.object) ||
                   (known != objects_.end() && conflicts(known->second));
        });
    }
    bool blocks_future(nb::handle future) const { return futures_.contains(future.ptr()); }
    bool blocks_calls() const { return !futures_.empty(); }

    // For a call that it blocks.
    void add_call(const Survey& call, nb::handle future) {
        add(call);
        futures_.insert(future.ptr());
        kept_futures_.push_back(nb::borrow(future));
        for (const Node& node : call->description.nodes) {
            if (node.kind == Kind::Future && writes(node.mode)) futures_.insert(node.object);
        }
    }

    const unsigned long thread;

  private:
    static bool is_ordered(const Node& node) {
        return node.array() || node.is_mutable() || node.kind == Kind::Data ||
               node.kind == Kind::Future || node.kind == Kind::Generator;
    }
    static Mode mode_of(const Node& node) { return node.is_written() ? node.mode : Mode::In; }

    void add(const Survey& survey) {
        kept_.push_back(survey);
        for (const Node& node : survey->description.nodes) {
            if (node.array()) {
                memory_.add(claimed_by(node), int(mode_of(node)));
            } else if (node.kind == Kind::Data) {
                data_[whole_of(node.object).ptr()].add(elements_of(node.object),
                                                       int(mode_of(node)));
            } else if (is_ordered(node) && (node.kind != Kind::Variable || node.is_written())) {
                Mode& mode = objects_.try_emplace(node.identity(), mode_of(node)).first->second;
                if (mode != mode_of(node)) mode = Mode::InOut;
            }
        }
    }

    Overlaps memory_;
    std::unordered_map<PyObject*, Overlaps> data_;  // by the whole sl.Data
    std::unordered_map<const void*, Mode> objects_;
    std::unordered_set<PyObject*> futures_;
    // So that nothing else gets their addresses.
    std::vector<Survey> kept_;
    std::vector<nb::object> kept_futures_;
};

}  // namespace starloom::mpi
