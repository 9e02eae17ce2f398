#include "python/arrays/sites.hpp"

#include <cfenv>
#include <unordered_map>

#include "python/calls/call_site.hpp"

namespace starloom::arrays {
namespace {

constexpr size_t kMostLines = 1 << 16;  // a program may make code without end

// What starloom.arrays.warning has made of the current error state and filters, and the objects
// by which a change to those shows.
class Settings {
  public:
    void refresh() {
        if (is_current()) return;
        const nb::tuple fields(array_hook("warning_settings")());
        Settings now;
        now.object = fields[0];
        now.timing = Timing(nb::cast<int>(fields[1]));
        for (int flag : {FE_DIVBYZERO, FE_OVERFLOW, FE_UNDERFLOW, FE_INVALID})
            now.watched |= numpy_flags(flag) & nb::cast<int>(fields[2]) ? flag : 0;
        now.names_ = fields[3];
        now.filters_ = fields[4];
        for (nb::handle variable : fields[5])
            now.variables_.emplace_back(nb::borrow(variable), value_of(variable));
        now.module_filters_ = nb::borrow(now.module_filters());
        now.filter_count_ = PyList_GET_SIZE(now.filters_.ptr());
        now.first_filter_ = nb::borrow(now.first_filter());
        std::swap(*this, now);
    }

    nb::object object;
    Timing timing = Timing::Later;
    int watched = 0;

  private:
    static nb::object value_of(nb::handle variable) {
        PyObject* value;
        if (PyContextVar_Get(variable.ptr(), nullptr, &value) < 0) throw nb::python_error();
        return nb::steal(value);
    }
    PyObject* module_filters() const {
        static Name filters("filters");
        return PyDict_GetItem(names_.ptr(), filters.get());
    }
    PyObject* first_filter() const {
        return filter_count_ ? PyList_GET_ITEM(filters_.ptr(), 0) : nullptr;
    }
    bool is_current() const {
        return object && module_filters() == module_filters_.ptr() &&
               PyList_GET_SIZE(filters_.ptr()) == filter_count_ &&
               first_filter() == first_filter_.ptr() &&
               std::ranges::all_of(variables_, [](const auto& variable) {
                   return value_of(variable.first).is(variable.second);
               });
    }

    nb::object names_, module_filters_, filters_, first_filter_;
    Py_ssize_t filter_count_ = 0;
    std::vector<std::pair<nb::object, nb::object>> variables_;
};

struct Key {
    PyObject *code, *settings;
    int instruction;
    bool operator==(const Key&) const = default;
};
struct KeyHash {
    size_t operator()(const Key& key) const {
        return reinterpret_cast<uintptr_t>(key.code) * 31 + key.instruction +
               reinterpret_cast<uintptr_t>(key.settings);
    }
};

Settings& settings = *new Settings;
auto& lines = *new std::unordered_map<Key, Line, KeyHash>;

struct Caller {
    PyObject *code, *globals;  // its frame keeps them alive
    int instruction;
    bool is_set;
};
thread_local Caller outermost;

bool is_ours(PyObject* globals) {
    PyObject* name = globals ? PyDict_GetItemString(globals, "__package__") : nullptr;
    return name && PyUnicode_Check(name) &&
           !PyUnicode_CompareWithASCIIString(name, "starloom.arrays");
}

// Some methods of sl.Array are written in Python, and their time belongs to their caller.
Caller find_caller_outside() {
    for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));;) {
        auto* own = reinterpret_cast<PyFrameObject*>(frame.ptr());
        const nb::object globals = nb::steal(PyFrame_GetGlobals(own));
        nb::object outer = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(own)));
        if (!outer || !is_ours(globals.ptr()))
            return {frame.attr("f_code").ptr(), globals.ptr(), PyFrame_GetLasti(own), true};
        frame = std::move(outer);
    }
}

Caller find_caller() {
    if (log.times_lines && is_ours(PyEval_GetGlobals())) return find_caller_outside();
    nb::object code;
    int instruction = 0;
    read_call_site(code, instruction);
    return {code.ptr(), PyEval_GetGlobals(), instruction, true};
}

}  // namespace

OnBehalfOfCaller::OnBehalfOfCaller() : is_outermost_(!outermost.is_set) {
    if (is_outermost_) outermost = find_caller();
}

OnBehalfOfCaller::~OnBehalfOfCaller() {
    if (is_outermost_) outermost.is_set = false;
}

nb::object as_from_caller(nb::object function) {
    if (!outermost.is_set || !outermost.code) return function;
    return array_hook("called_from")(function, nb::handle(outermost.code), outermost.instruction,
                                     nb::handle(outermost.globals));
}

Line& current_line() {
    settings.refresh();
    const Caller caller = outermost.is_set ? outermost : find_caller();
    Key key{caller.code, settings.object.ptr(), caller.instruction};
    static std::pair<Key, Line*> recent[1024];  // a loop's lines, without the map's cache misses
    auto& [recent_key, recent_line] = recent[KeyHash()(key) / 2 % std::size(recent)];
    if (recent_key == key) return *recent_line;
    if (const auto known = lines.find(key); known != lines.end())
        return recent_key = key, *(recent_line = &known->second);
    if (lines.size() >= kMostLines) key.code = nullptr, key.instruction = 0;
    Line& line = lines[key];
    if (line.settings) return line;
    line.code = nb::borrow(key.code);
    line.instruction = key.instruction;
    line.settings = settings.object;
    line.timing = settings.timing;
    line.watched = settings.watched;
    if (key.code) line.module = nb::borrow(PyDict_GetItemString(caller.globals, "__name__"));
    return line;
}

void report_warnings() {
    while (!log.warnings.empty()) {
        const auto [site, name, raised] = log.warnings.front();
        log.warnings.erase(log.warnings.begin());
        Line& line = static_cast<Line&>(*site);
        if (!line.settings) {
            line.raised |= numpy_flags(raised);
            continue;
        }
        array_hook("warn")(line.settings, name, numpy_flags(raised), or_none(line.code),
                           line.instruction, or_none(line.module));
    }
}

int numpy_flags(int exceptions) {
    return bool(exceptions & FE_DIVBYZERO) | bool(exceptions & FE_OVERFLOW) << 1 |
           bool(exceptions & FE_UNDERFLOW) << 2 | bool(exceptions & FE_INVALID) << 3;
}

void bind_sites(nb::module_& module) {
    module.def("time_lines", [](bool wanted) { log.times_lines = wanted; }, locked);
    module.def(
        "line_times",
        [] {
            std::vector<Line*> all;
            for (auto& [key, line] : lines) all.push_back(&line);
            nb::list rows;
            for (Line* line : all) {
                nb::list delays;
                for (const auto& [cause, delay] : std::map(line->delays))
                    delays.append(nb::make_tuple(cause.c_str(), delay.count, delay.wait_ns,
                                                 delay.numpy_ns, delay.gathered_bytes));
                if (line->code)
                    rows.append(nb::make_tuple(line->code, line->instruction, line->busy_ns.load(),
                                               delays));
            }
            return rows;
        },
        locked);
}

}  // namespace starloom::arrays
