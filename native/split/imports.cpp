#include "split/imports.hpp"

#include <stdexcept>

#if defined(__linux__) && defined(__LP64__)

#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <vector>

namespace starloom::split {
namespace {

struct Library {
    std::string name;  // empty for the program itself
    uintptr_t base;
    std::span<const Elf64_Phdr> segments;

    const Elf64_Phdr* segment(uint32_t type, uintptr_t address) const {
        const auto found = std::ranges::find_if(segments, [&](const Elf64_Phdr& each) {
            return each.p_type == type && address - base - each.p_vaddr < each.p_memsz;
        });
        return found == segments.end() ? nullptr : &*found;
    }
};

std::vector<Library> new_libraries(std::set<std::string>& seen) {
    std::vector<Library> all;
    dl_iterate_phdr(
        [](dl_phdr_info* info, size_t, void* into) {
            static_cast<std::vector<Library>*>(into)->push_back(
                {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
            return 0;
        },
        &all);
    std::erase_if(all, [&](const Library& each) { return !seen.insert(each.name).second; });
    return all;
}

void write_slot(const Library& library, uintptr_t slot, void* function) {
    const Elf64_Phdr* loaded = library.segment(PT_LOAD, slot);
    if (!loaded || !(loaded->p_flags & PF_W)) return;
    // The loader has made the whole pages of this segment read-only.
    const uintptr_t size = sysconf(_SC_PAGESIZE), page = slot / size * size;
    const Elf64_Phdr* sealed = library.segment(PT_GNU_RELRO, slot);
    const bool is_sealed =
        sealed && page + size <= library.base + sealed->p_vaddr + sealed->p_memsz;
    if (is_sealed && mprotect(reinterpret_cast<void*>(page), size, PROT_READ | PROT_WRITE)) return;
    __atomic_store_n(reinterpret_cast<void**>(slot), function, __ATOMIC_RELEASE);
    if (is_sealed) mprotect(reinterpret_cast<void*>(page), size, PROT_READ);
}

void replace(const Library& library, const std::map<std::string_view, void*>& replacements) {
    const auto dynamic = std::ranges::find(library.segments, PT_DYNAMIC, &Elf64_Phdr::p_type);
    if (dynamic == library.segments.end()) return;
    std::map<int64_t, uintptr_t> values;
    for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(library.base + dynamic->p_vaddr);
         entry->d_tag != DT_NULL; ++entry)
        values[entry->d_tag] = entry->d_un.d_val;
    // Some loaders add the base to these, and some don't.
    auto address = [&](int64_t tag) {
        return values[tag] + (values[tag] < library.base ? library.base : 0);
    };
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
    const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
    for (const auto& [table, bytes] :
         {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
        const auto* first = reinterpret_cast<const Elf64_Rela*>(address(table));
        for (const Elf64_Rela& each : std::span(first, values[bytes] / sizeof *first)) {
            const Elf64_Sym& symbol = symbols[ELF64_R_SYM(each.r_info)];
            if (!symbol.st_name || symbol.st_shndx != SHN_UNDEF || each.r_addend) continue;
            if (const auto found = replacements.find(names + symbol.st_name);
                found != replacements.end())
                write_slot(library, library.base + each.r_offset, found->second);
        }
    }
}

}  // namespace

Imports::Imports(std::map<std::string_view, void*> replacements)
    : replacements_(std::move(replacements)) {}

void Imports::replace_in_new() {
    const auto own = reinterpret_cast<uintptr_t>(&new_libraries);
    for (const Library& library : new_libraries(seen_)) {
        if (library.segment(PT_LOAD, own) || library.segment(PT_LOAD, getauxval(AT_SYSINFO_EHDR)))
            continue;
        // This waits if another thread is still loading it, and keeps it loaded.
        if (library.name.empty() || dlopen(library.name.c_str(), RTLD_NOLOAD | RTLD_LAZY))
            replace(library, replacements_);
    }
}

void Imports::leave_new_alone() { new_libraries(seen_); }

}  // namespace starloom::split

#else

namespace starloom::split {

Imports::Imports(std::map<std::string_view, void*>) {
    throw std::runtime_error(
        "arrays can be split among ranks only on 64-bit Linux. To run each rank as a program of "
        "its "
        "own, set STARLOOM_SPLIT=0.");
}
void Imports::replace_in_new() {}
void Imports::leave_new_alone() {}

}  // namespace starloom::split

#endif
