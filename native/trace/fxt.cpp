// Picks fields out of FxT events. What the fields mean is decided in Python.
//
// The input is untrusted. Every read lies inside one event, and `feed` looks at an event only
// after checking that all of it is in the buffer.

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <cstring>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

namespace nb = nanobind;
using namespace nb::literals;

namespace {

constexpr size_t kWord = 8;
constexpr size_t kHeaderWords = 3;  // time, thread, code and parameter count
constexpr size_t kCodes = 1 << 16;
constexpr int64_t kAbsent = -1;

enum class Field { kTime, kCount, kNumber, kText };
using Pick = std::tuple<Field, size_t>;  // with the position of a number, or of a text's start

uint64_t word_at(const char* event, size_t index) {
    uint64_t word;
    std::memcpy(&word, event + index * kWord, kWord);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word;
}

class EventFilter {
  public:
    explicit EventFilter(const std::vector<std::tuple<uint16_t, std::vector<Pick>>>& wanted)
        : selections_(wanted.size()), by_code_(kCodes) {
        for (size_t i = 0; i < wanted.size(); ++i) {
            selections_[i].picks = std::get<1>(wanted[i]);
            by_code_[std::get<0>(wanted[i])] = &selections_[i];
        }
    }
    EventFilter(const EventFilter&) = delete;

    // Returns how many bytes were whole events.
    size_t feed(const nb::bytes& buffer) {
        const char* const data = buffer.c_str();
        const size_t size = buffer.size();
        size_t offset = 0;
        while (size - offset >= kHeaderWords * kWord) {
            const char* event = data + offset;
            const uint64_t word = word_at(event, 2);
            const auto time = static_cast<int64_t>(word_at(event, 0));
            if ((word & 0xff) == 0 || time < 0) {
                damaged = true;
                break;
            }
            const size_t count = (word & 0xff) - 1;
            const size_t length = (kHeaderWords + count) * kWord;
            if (size - offset < length) break;
            if (events++ == 0) first_time = time;
            const uint64_t code = word >> 8;
            if (code < kCodes && by_code_[code]) keep(*by_code_[code], event, time, count);
            offset += length;
        }
        return offset;
    }

    // The rows kept since the last call, as int64, for each wanted code.
    nb::list take() {
        nb::list all;
        for (Selection& selection : selections_) {
            all.append(nb::bytes(selection.rows.data(), selection.rows.size() * kWord));
            selection.rows.clear();
        }
        return all;
    }

    nb::object texts() const { return texts_.attr("copy")(); }

    uint64_t events = 0;
    int64_t first_time = 0;
    bool damaged = false;

  private:
    struct Selection {
        std::vector<Pick> picks;
        std::vector<int64_t> rows;
    };

    void keep(Selection& selection, const char* event, int64_t time, size_t count) {
        const char* parameters = event + kHeaderWords * kWord;
        for (const auto& [field, at] : selection.picks) {
            int64_t value = kAbsent;
            if (field == Field::kTime) {
                value = time;
            } else if (field == Field::kCount) {
                value = static_cast<int64_t>(count);
            } else if (at < count && field == Field::kNumber) {
                value = static_cast<int64_t>(word_at(parameters, at));
            } else if (at < count) {
                const std::string_view padded(parameters + at * kWord, (count - at) * kWord);
                value = intern(padded.substr(0, padded.find('\0')));
            }
            selection.rows.push_back(value);
        }
    }

    int64_t intern(std::string_view text) {
        if (text.empty()) return kAbsent;
        if (const auto found = numbers_.find(text); found != numbers_.end()) return found->second;
        const auto number = static_cast<int64_t>(texts_.size());
        const nb::bytes kept(text.data(), text.size());
        texts_.append(kept);
        numbers_.emplace(std::string_view(kept.c_str(), kept.size()), number);
        return number;
    }

    std::vector<Selection> selections_;
    std::vector<Selection*> by_code_;
    nb::list texts_;  // of bytes, which `numbers_` points into
    std::unordered_map<std::string_view, int64_t> numbers_;
};

}  // namespace

NB_MODULE(_fxt, module) {
    nb::enum_<Field>(module, "Field")
        .value("TIME", Field::kTime)
        .value("COUNT", Field::kCount)
        .value("NUMBER", Field::kNumber)
        .value("TEXT", Field::kText);

    nb::class_<EventFilter>(module, "EventFilter")
        .def(nb::init<const std::vector<std::tuple<uint16_t, std::vector<Pick>>>&>(), "wanted"_a)
        .def("feed", &EventFilter::feed, "buffer"_a)
        .def("take", &EventFilter::take)
        .def("texts", &EventFilter::texts)
        .def_ro("events", &EventFilter::events)
        .def_ro("first_time", &EventFilter::first_time)
        .def_ro("damaged", &EventFilter::damaged);
}
