/* Replaces one function that one loaded library imports, by writing to its global offset table. */
#include "rebind.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct request {
    const char *library, *name;
    void *replacement;
    int slots_written;
};

static int is_named(const char *path, const char *file) {
    const char *slash = strrchr(path, '/');
    return strcmp(slash ? slash + 1 : path, file) == 0;
}

/* The loader makes the whole pages of PT_GNU_RELRO read-only once it has filled them. */
static int write_slot(const struct dl_phdr_info *library, void **slot, void *value) {
    uintptr_t mask = (uintptr_t)getpagesize() - 1, page = (uintptr_t)slot & ~mask;
    int is_read_only = 0;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum;
         part++) {
        uintptr_t start = library->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_GNU_RELRO)
            is_read_only = page >= (start & ~mask) && page < ((start + part->p_memsz) & ~mask);
    }
    if (is_read_only && mprotect((void *)page, mask + 1, PROT_READ | PROT_WRITE)) return 0;
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (is_read_only) mprotect((void *)page, mask + 1, PROT_READ);
    return 1;
}

static uintptr_t dynamic_entry(const struct dl_phdr_info *library, ElfW(Sxword) tag) {
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == PT_DYNAMIC)
            for (const ElfW(Dyn) *entry = (void *)(library->dlpi_addr + part->p_vaddr); entry->d_tag; entry++)
                if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

/* glibc has already added the library's base to these entries, and musl has not. */
static const void *dynamic_table(const struct dl_phdr_info *library, ElfW(Sxword) tag) {
    uintptr_t value = dynamic_entry(library, tag);
    return (void *)(value && value < library->dlpi_addr ? library->dlpi_addr + value : value);
}

static void rebind_table(const struct dl_phdr_info *library, struct request *request, ElfW(Sxword) table_tag,
                         ElfW(Sxword) size_tag) {
    const ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    const ElfW(Rela) *table = dynamic_table(library, table_tag);
    size_t count = table ? dynamic_entry(library, size_tag) / sizeof *table : 0;
    for (size_t index = 0; index < count; index++) {
        const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(table[index].r_info)];
        if (symbol->st_shndx == SHN_UNDEF && strcmp(names + symbol->st_name, request->name) == 0)
            request->slots_written += write_slot(
                library, (void **)(library->dlpi_addr + table[index].r_offset), request->replacement);
    }
}

static int visit(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct request *request = data;
    if (!is_named(library->dlpi_name, request->library)) return 0;
    rebind_table(library, request, DT_JMPREL, DT_PLTRELSZ);
    rebind_table(library, request, DT_RELA, DT_RELASZ);
    return 1;
}

/* In the loader's own order, so that a preloaded library, such as a profiler or an allocator, keeps its
 * place. */
void *imported_by(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD); /* never closed: we keep pointers into it */
    void *function = handle ? dlsym(RTLD_DEFAULT, name) : NULL;
    if (handle && !function) function = dlsym(handle, name);
    dlerror();
    return function;
}

int rebind(const char *library, const char *name, void *replacement, void **original) {
    struct request request = {library, name, replacement, 0};
    if (sizeof(void *) != 8 || !(*original = imported_by(library, name))) return 0;
    dl_iterate_phdr(visit, &request);
    return request.slots_written > 0;
}
