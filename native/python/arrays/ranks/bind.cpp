// What starloom.arrays.ranks builds on. arrays.pyi describes it.
#include "python/arrays/ranks/bind.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <future>

#include "python/arrays/ranks/file_calls.hpp"
#include "python/arrays/ranks/gathering.hpp"
#include "python/arrays/ranks/splitting.hpp"
#include "python/arrays/settle.hpp"
#include "python/arrays/workers.hpp"

namespace starloom::arrays::ranks {
namespace {

constexpr uint64_t kOwnPart = 3000, kCombine = 3002;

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

nb::object set_alarm(double seconds, std::string text, bool exits) {
    const auto cancelled = std::make_shared<std::promise<void>>();
    std::thread([=, future = cancelled->get_future()] {
        if (future.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready)
            return;
        std::fputs(text.c_str(), stderr);
        if (exits) std::_Exit(1);
    }).detach();
    return nb::cpp_function([cancelled] { cancelled->set_value(); });
}

Job& usable_job() {
    if (!splits_here()) throw std::runtime_error("this thread splits no arrays");
    return *job;
}

// The axis that goes from row to row of the buffer while the others stay in a row, or else -1.
int axis_of_rows(const Array& array, const split::Home& home) {
    const int64_t plane = home.plane_bytes(), row = home.row_bytes;
    int64_t low = array.offset % row, high = low + array.item_size;
    int axis = -1;
    for (int d = 0; d < array.ndim; ++d) {
        const int64_t stride = array.strides()[d];
        if (array.shape[d] == 1 || stride % plane == 0) continue;
        if (stride == row && axis < 0) {
            axis = d;
        } else {
            (stride < 0 ? low : high) += stride * (array.shape[d] - 1);
        }
    }
    const bool fits = axis >= 0 && low >= 0 && high <= row &&
                      array.offset % plane / row + array.shape[axis] <= home.rows.length;
    return fits && array.count ? axis : -1;
}

nb::object own_part(nb::handle object, bool writes) {
    usable_job();
    if (!as_lazy(object) || !is_split(lazy(object))) return nb::none();
    Array& array = lazy(object);
    split::Record& record = *array.storage->buffer.split;
    const split::Home& home = record.home;
    const int axis = axis_of_rows(array, home);
    if (axis < 0 || record.open_views) return nb::none();
    job->mix(kOwnPart + writes), job->mix(record.number), job->mix_view(array.layout());
    job->end_step();
    if (writes) record.note_write(array.layout());
    settle_here(array, writes, "each rank works on its own part");
    array.storage->buffer.note_read();
    const split::Spread rows =
        home.rows.slice(array.offset % home.plane_bytes() / home.row_bytes, 1, array.shape[axis]);
    const split::Range own = rows.share(job->rank).empty() ? split::Range{} : rows.share(job->rank);
    return nb::make_tuple(plain_view_at(array, array.data()), axis, own.begin, own.end,
                          nb::make_tuple(rows.offset, rows.step, rows.unit, rows.units));
}

void combine(nb::handle bytes) {
    usable_job();
    if (!PyMemoryView_Check(bytes.ptr())) throw nb::type_error("expected a memoryview");
    const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(bytes.ptr());
    if (buffer.readonly || !PyBuffer_IsContiguous(&buffer, 'C') || buffer.len > INT_MAX)
        throw nb::value_error("expected under 2 GiB of contiguous bytes that can be written");
    job->mix(kCombine), job->mix(buffer.len);
    job->end_step();
    job->meet();
    char* const data = static_cast<char*>(buffer.buf);
    const std::vector<char> own(data, data + buffer.len);
    const WithoutGil unlocked;
    if (buffer.len) job->network.combine_bits(own.data(), data, buffer.len);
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
    bind_file_calls(module);
    def("set_alarm", set_alarm);
    def("join_ranks", join);
    def("leave_ranks", [] { job->close(); });
    def("let_threads_run", [](bool lets) { always_shares = lets; });
    def("splits_here", splits_here);
    def("is_split", [](nb::handle array) { return as_lazy(array) && is_split(lazy(array)); });
    def("smallest_split", [] { return split::smallest_split(usable_job().ranks); });
    def("split_empty", split_empty);
    def("own_part", own_part);
    def("combine", combine);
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
