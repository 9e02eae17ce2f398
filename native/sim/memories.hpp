// Where each region's bytes are in a simulation. The rules are those of starloom.memory: many
// readers or one writer, written back late, and evicted when a device is full.
#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "engine/region.hpp"
#include "sim/timeline.hpp"

namespace starloom {

class Memories {
  public:
    Memories(const Platform& platform, Timeline& timeline);

    // Brings what the task reads to its node, and adds the messages to `after`.
    void send_inputs(const Task& task, bool to_every_node, Steps& after);
    // Starts those messages early for the tasks that wait for this one.
    void send_outputs(const Task& task);
    // Brings the task's data to a place of its node, and adds what it must wait for to `after`.
    void prepare(const Task& task, int place, Steps& after);
    void commit(const Task& task, int place, const StepPtr& step, bool on_every_node);
    // The program's own access, which counts as that of the first node.
    void lend(const Task& hold, Steps& after);
    // Writes everything back and empties the devices.
    void hand_back(Steps& after);
    void forget(Region& region);
    // Keeps the region, and so its links, until it is forgotten.
    void keep(Region& region) { data_of(region).kept = true; }

  private:
    struct Datum;
    struct Replica {
        bool valid = false;
        bool allocated = false;
        StepPtr source;  // what gives it its contents
        StepPtr last_use;
        StepPtr copied_out;  // all the copies that read it
        std::list<Datum*>::iterator age;
    };
    // One region on one node.
    struct Datum {
        Region* region;
        int node;
        std::vector<Replica> at;  // by place
        uint64_t wanted_by = 0;   // the task that is being prepared
    };
    struct Data {
        int home = -1;  // the node that wrote it last; -1 if all have it
        bool kept = false;
        std::vector<std::unique_ptr<Datum>> nodes;
        std::map<int, StepPtr> partials;  // of a reduction, by the other nodes that hold one
    };
    struct Memory {
        std::list<Datum*> by_age;  // least recently used first
        int64_t used = 0;
    };

    bool needs_tracking(const Region& region, int place) const;
    Data& data_of(Region& region);
    Datum* find(Region& region, int node);
    Datum& datum(Region& region, int node, uint64_t task);
    void copy(Datum& datum, int from, int to, uint64_t task, Steps after);
    void reduce(const Task& task, Region& region, int place, StepPtr step, bool on_every_node);
    void drop_overlapping_copies(const Region& written);
    void make_sole(Datum& own, int place);
    void hand_over(Region& region, Mode mode, Steps& after);
    void combine(Region& region, uint64_t task);
    const StepPtr& on_host(Datum& datum, uint64_t task);
    void fill(Datum& datum, int place, uint64_t task, Steps after);
    void allocate(Datum& datum, int place, Steps& after);
    bool evict(int node, int place, uint64_t task, Steps& after);
    void drop(Datum& datum, int place);
    void drop_from_devices(Datum& datum, int except = kHost);
    void resize(int node, int place, int64_t change);

    const Platform& platform_;
    Timeline& timeline_;
    const int places_;
    std::unordered_map<Region*, Data> data_;
    std::vector<Region*> reduced_;  // those with partials, in order
    std::vector<Memory> memories_;
};

}  // namespace starloom
