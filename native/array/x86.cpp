#include "array/x86.hpp"

#include <sys/mman.h>

#include <type_traits>
#include <unordered_map>

#include "array/assembler_avx2.hpp"
#include "array/assembler_avx512.hpp"
#include "array/operation.hpp"

namespace starloom::array {
namespace {

constexpr size_t kMostFunctions = 4096;  // each takes a page or a few

// No page is ever both writable and executable. A system may refuse even so.
ChainFunction install(const std::vector<uint8_t>& code) {
    void* pages = mmap(nullptr, code.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    std::memcpy(pages, code.data(), code.size());
    if (mprotect(pages, code.size(), PROT_READ | PROT_EXEC) == 0)
        return reinterpret_cast<ChainFunction>(pages);
    munmap(pages, code.size());
    return nullptr;
}

}  // namespace

int vector_bytes() {
#ifdef __x86_64__
    const bool has_avx512 =
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
    return std::min(has_avx512 ? 64 : __builtin_cpu_supports("avx2") ? 32 : 0, limits.vector_bytes);
#else
    return 0;
#endif
}

ChainFunction function_for(std::span<const Step> steps, int width, int operands) {
    static_assert(std::has_unique_object_representations_v<Step>);
    static auto& known = *new std::unordered_map<std::string, ChainFunction>;
    static std::string& key = *new std::string;  // it keeps its memory
    key.assign(reinterpret_cast<const char*>(steps.data()), steps.size_bytes());
    key += {char(width), char(vector_bytes())};
    if (const auto found = known.find(key); found != known.end()) return found->second;
    if (known.size() >= kMostFunctions) return nullptr;
    return known[key] =
               install(vector_bytes() == 64 ? Avx512Assembler(steps, width).assemble(operands)
                                            : Avx2Assembler(steps, width).assemble(operands));
}

}  // namespace starloom::array
