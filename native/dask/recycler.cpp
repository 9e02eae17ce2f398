// A NumPy allocator that hands the memory of a freed chunk to the next one of about its size.
//
// malloc gives such blocks back to the system, which must then map and clear their pages again.
// Tuning malloc would change the whole process for good, while NumPy's allocator is a context
// variable, and so reaches the tasks of one graph alone.
#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace nb = nanobind;

namespace {

constexpr const char* kCapsuleName = "mem_handler";

PyDataMem_Handler* handler_in(PyObject* capsule) {
    return static_cast<PyDataMem_Handler*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

// Lets the system take the pages if it runs short. Until then they are reused without a fault.
void offer_to_system([[maybe_unused]] void* data, [[maybe_unused]] size_t size) {
#ifdef MADV_FREE
    const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    const auto address = reinterpret_cast<uintptr_t>(data);
    const uintptr_t first = (address + page - 1) / page * page;
    const uintptr_t end = (address + size) / page * page;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_FREE);
#endif
}

// Every block comes from NumPy's default allocator, so an array may outlive the recycling. Spare
// blocks never raise the total above the most that has been in use at once.
class Recycler {
  public:
    explicit Recycler(size_t most_spares) : most_spares_(most_spares) {
        spares_.reserve(most_spares + 1);
    }

    ~Recycler() { drop_spares_above(0); }

    void* allocate(size_t size, bool zeroed) {
        if (!recycles(size)) return fresh(size, zeroed);
        // Fresh zeros take no memory until they are written, so a spare would be no gain.
        Block block = zeroed ? Block{} : take_spare(size);
        if (!block.data) {
            drop_spares_while([&] { return used_ + spare_ + size > peak_; });
            block = {fresh(size, zeroed), size};
            while (!block.data && drop_spare_if([] { return true; })) {
                block.data = fresh(size, zeroed);
            }
        }
        if (block.data) note_used(block);
        return block.data;
    }

    void* resize(void* data, size_t size) {
        forget(data);
        void* moved = system_.realloc(system_.ctx, data, size);
        forget(moved);  // in case other code has freed a block there behind NumPy's back
        return moved;
    }

    void release(void* data, size_t size) {
        if (!recycles(size) || !keep(data)) return system_.free(system_.ctx, data, size);
        drop_spare_if([&] { return spares_.size() > most_spares_; });
    }

    // Returns whether any spares are left.
    bool close(size_t kept_bytes) {
        {
            std::lock_guard guard(mutex_);
            open_ = false;
            sizes_ = {};
        }
        drop_spares_above(kept_bytes);
        std::lock_guard guard(mutex_);
        for (Block spare : spares_) offer_to_system(spare.data, spare.size);
        return !spares_.empty();
    }

    // Before the first allocation.
    void inherit_spares(Recycler& closed) {
        closed.drop_spares_while([&] { return closed.spares_.size() > most_spares_; });
        std::lock_guard guard(closed.mutex_);
        spares_.assign(closed.spares_.begin(), closed.spares_.end());
        closed.spares_.clear();
        peak_ = spare_ = std::exchange(closed.spare_, 0);
    }

    void drop_spares_above(size_t bytes) {
        drop_spares_while([&] { return spare_ > bytes; });
    }

    PyDataMem_Handler handler{
        "starloom_recycler",
        1,
        {this, [](void* self, size_t size) { return of(self).allocate(size, false); },
         [](void* self, size_t count, size_t item) {
             size_t size;
             return __builtin_mul_overflow(count, item, &size) ? nullptr
                                                               : of(self).allocate(size, true);
         },
         [](void* self, void* data, size_t size) { return of(self).resize(data, size); },
         [](void* self, void* data, size_t size) { of(self).release(data, size); }}};

    static Recycler& of(void* context) { return *static_cast<Recycler*>(context); }

  private:
    struct Block {
        void* data = nullptr;
        size_t size = 0;
    };

    static constexpr size_t kSmallest = 128 << 10;  // malloc keeps smaller blocks by itself
    static constexpr size_t kSlackDivisor = 32;     // a block may be about 3% too large

    bool recycles(size_t size) const { return size >= kSmallest && open_; }

    // Never under the mutex, since NumPy's calloc lets go of the GIL.
    void* fresh(size_t size, bool zeroed) const {
        return zeroed ? system_.calloc(system_.ctx, size, 1) : system_.malloc(system_.ctx, size);
    }

    // The latest is the likeliest to be in the cache.
    Block take_spare(size_t size) {
        std::lock_guard guard(mutex_);
        const auto found = std::find_if(spares_.rbegin(), spares_.rend(), [&](Block spare) {
            return spare.size >= size && spare.size - size <= size / kSlackDivisor;
        });
        return found == spares_.rend() ? Block{} : remove_spare(found.base() - 1);
    }

    template <class Condition>
    bool drop_spare_if(Condition&& holds) {
        std::unique_lock guard(mutex_);
        if (spares_.empty() || !holds()) return false;
        const Block oldest = remove_spare(spares_.begin());
        guard.unlock();
        system_.free(system_.ctx, oldest.data, oldest.size);
        return true;
    }

    template <class Condition>
    void drop_spares_while(Condition&& holds) {
        while (drop_spare_if(holds)) {
        }
    }

    Block remove_spare(std::vector<Block>::iterator place) {
        const Block block = *place;
        spares_.erase(place);
        spare_ -= block.size;
        return block;
    }

    void note_used(Block block) try {
        std::lock_guard guard(mutex_);
        if (!open_) return;
        size_t& size = sizes_[block.data];
        used_ += block.size - size;
        size = block.size;
        peak_ = std::max(peak_, used_);
    } catch (const std::bad_alloc&) {  // then the block is not recycled
    }

    // Returns 0 for a block that was not noted.
    size_t note_unused(void* data) {
        const auto entry = sizes_.extract(data);
        const size_t size = entry ? entry.mapped() : 0;
        used_ -= size;
        return size;
    }

    void forget(void* data) {
        if (!open_) return;
        std::lock_guard guard(mutex_);
        note_unused(data);
    }

    bool keep(void* data) {
        std::lock_guard guard(mutex_);
        const size_t size = note_unused(data);
        if (!size || spares_.size() > most_spares_) return false;
        spares_.push_back({data, size});
        spare_ += size;
        return true;
    }

    const PyDataMemAllocator system_ = handler_in(PyDataMem_DefaultHandler)->allocator;
    const size_t most_spares_;
    std::atomic<bool> open_ = true;
    std::mutex mutex_;                         // guards what follows
    std::vector<Block> spares_;                // oldest first
    std::unordered_map<void*, size_t> sizes_;  // of the blocks in use
    size_t used_ = 0, spare_ = 0, peak_ = 0;   // bytes
};

nb::object checked(PyObject* result) {
    if (!result) throw nb::python_error();
    return nb::steal(result);
}

Recycler& recycler_in(PyObject* capsule) {
    return Recycler::of(handler_in(capsule)->allocator.ctx);
}

// Arrays keep the capsule alive, and it owns the recycler.
nb::object start(size_t most_spares, nb::handle earlier) {
    if (checked(PyDataMem_GetHandler()).ptr() != PyDataMem_DefaultHandler) return nb::none();
    auto recycler = std::make_unique<Recycler>(most_spares);
    nb::object capsule = checked(PyCapsule_New(&recycler->handler, kCapsuleName,
                                               [](PyObject* self) { delete &recycler_in(self); }));
    Recycler* owned = recycler.release();
    if (!earlier.is_none())
        owned->inherit_spares(recycler_in(nb::cast<nb::capsule>(earlier).ptr()));
    checked(PyDataMem_SetHandler(capsule.ptr()));
    return capsule;
}

bool stop(nb::capsule started, size_t kept_bytes) {
    const bool has_spares = recycler_in(started.ptr()).close(kept_bytes);
    checked(PyDataMem_SetHandler(nullptr));
    return has_spares;
}

void release(nb::capsule stopped) { recycler_in(stopped.ptr()).drop_spares_above(0); }

}  // namespace

NB_MODULE(_recycler, module) {
    if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
    module.def("start", start, nb::arg(), nb::arg().none());
    module.def("stop", stop);
    module.def("release", release);
}
