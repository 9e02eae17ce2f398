// What starloom.arrays.ranks builds on. arrays.pyi describes it.
#include "python/arrays/ranks/bind.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "python/arrays/ranks/gathering.hpp"
#include "python/arrays/ranks/splitting.hpp"
#include "python/arrays/settle.hpp"

namespace starloom::arrays::ranks {
namespace {

constexpr uint64_t kOwnPart = 3000;

void join(nb::dict given, int64_t room, nb::object describe) {
    if (job) throw std::runtime_error("a process joins its ranks only once");
    split::Mpi mpi;
    auto read = [&]<class Field>(Field& field, const char* name) {
        field = (Field)PyLong_AsUnsignedLongLongMask(nb::int_(given[name]).ptr());
    };
    read(mpi.isend, "MPI_Isend"), read(mpi.issend, "MPI_Issend"), read(mpi.irecv, "MPI_Irecv");
    read(mpi.iprobe, "MPI_Iprobe"), read(mpi.iallreduce, "MPI_Iallreduce");
    read(mpi.ibcast, "MPI_Ibcast"), read(mpi.test, "MPI_Test"), read(mpi.abort, "MPI_Abort");
    read(mpi.comm, "comm"), read(mpi.byte, "BYTE"), read(mpi.int64, "INT64_T");
    read(mpi.maximum, "MAX"), read(mpi.bitwise_or, "BOR"), read(mpi.any_source, "ANY_SOURCE");
    read(mpi.rank, "rank"), read(mpi.ranks, "ranks");
    job = new Job(mpi, room, std::move(describe));
    has_joined_ranks = true;
    pthread_atfork(nullptr, nullptr, [] { job->forget(); });
}

Job& usable_job() {
    if (!splits_here()) throw std::runtime_error("this thread splits no arrays");
    return *job;
}

nb::object own_part(nb::handle object, bool writes) {
    usable_job();
    if (!as_lazy(object) || !is_split(lazy(object))) return nb::none();
    Array& array = lazy(object);
    const array::Buffer& buffer = array.storage->buffer;
    split::Record& record = *buffer.split;
    if (!array.is_contiguous() || array.count * array.item_size != int64_t(buffer.bytes))
        return nb::none();
    int axis = 0;
    while (axis < array.ndim && (array.shape[axis] != record.home.rows.length ||
                                 array.strides()[axis] != record.home.row_bytes))
        ++axis;
    if (axis == array.ndim || record.open_views) return nb::none();
    job->mix(kOwnPart + writes), job->mix(record.number);
    job->end_step();
    if (writes) record.note_write(array.layout());
    settle_here(array, writes, "each rank works on its own part");
    array.storage->buffer.note_read();
    const split::Range own = record.home.rows.share(job->rank);
    const int64_t begin = own.empty() ? 0 : own.begin, end = own.empty() ? 0 : own.end;
    return nb::make_tuple(plain_view_at(array, array.data()), axis, begin, end);
}

nb::object split_empty(const std::vector<intptr_t>& shape, nb::handle dtype, bool is_by_rows) {
    usable_job();
    const int type = type_number(dtype, NPY_DOUBLE);
    if (type < 0 || shape.empty() || shape.size() > array::kMaxAxes || std::ranges::min(shape) < 1)
        return nb::none();
    make_room_for_allocation();
    const nb::object made = make_array(type, shape.size(), shape.data());
    return made && split_new(lazy(made), false, is_by_rows) ? made : nb::none();
}

}  // namespace

void bind(nb::module_& module) {
    auto def = [&](const char* name, auto function) { module.def(name, function, locked); };
    def("join_ranks", join);
    def("leave_ranks", [] { job->close(); });
    def("splits_here", splits_here);
    def("is_split", [](nb::handle array) { return as_lazy(array) && is_split(lazy(array)); });
    def("smallest_split", [] { return split::smallest_split(usable_job().ranks); });
    def("split_empty", split_empty);
    def("own_part", own_part);
    def("make_all_whole",
        [](std::string cause, bool must) { usable_job(), make_all_whole(cause.c_str(), must); });
    def("compare_later", [](nb::bytes bytes) {
        usable_job().mix_bytes(bytes.c_str(),
                               Layout::of({nullptr, int64_t(bytes.size()), 0, nullptr, nullptr}));
    });
    def("meet", [](std::string place, int64_t vote) {
        usable_job().end_step(place);
        return job->meet(vote);
    });
    def("report_failure", [](std::string text) {
        job->network.watch.report(split::Watch::Cause::Exception, std::move(text));
        job->network.watch.poll();
    });
    def("traffic", [] {
        return nb::make_tuple(job ? job->network.messages_sent.load() : 0,
                              job ? job->network.bytes_sent.load() : 0);
    });
}

}  // namespace starloom::arrays::ranks
