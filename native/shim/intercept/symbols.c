/* Chooses the real driver and finds its functions. Symbol tables are changed where a look-up by name would
 * otherwise give a program something that the driver alone would not. */
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "intercept/driver.h"
#include "os/driver_search.h"

#define ENABLED_FOLDER "/elbowroom-shim-links/" /* as in _enable/scripts.py */
#define SEARCH_VARIABLE "LD_LIBRARY_PATH="

static int not_found(void) { return CUDA_ERROR_NOT_FOUND; }

/* Has a loaded symbol stand for that address. With NULL, the loader passes over it. */
static void redirect(const ElfW(Sym) * symbol, const void *address) {
    Dl_info library;
    if (!dladdr(symbol, &library)) return;
    const ElfW(Ehdr) *start = library.dli_fbase;
    const ElfW(Phdr) *part = (const void *)((const char *)start + start->e_phoff);
    for (const ElfW(Phdr) *end = part + start->e_phnum; part < end; part++) {
        if (part->p_type != PT_LOAD || (word)symbol - (word)start - part->p_vaddr >= part->p_memsz) continue;
        int access =
            PROT_READ | (part->p_flags & PF_X ? PROT_EXEC : 0) | (part->p_flags & PF_W ? PROT_WRITE : 0);
        void *page = (void *)((word)&symbol->st_value & -(word)getpagesize());
        if (mprotect(page, 1, access | PROT_WRITE)) return;
        ((ElfW(Sym) *)symbol)->st_value = address ? (word)address - (word)start : 0;
        mprotect(page, 1, access);
    }
}

/* Takes a name out of our own exports. Programs probe for newer calls with dlsym, and would take ours for a
 * sign that the driver has them. */
static void unexport(const char *name) {
    static void *self;
    Dl_info found;
    if (!self && dladdr((void *)unexport, &found)) self = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void *own = self ? dlsym(self, name) : NULL;
    ElfW(Sym) *symbol = NULL;
    if (own && dladdr1(own, &found, (void **)&symbol, RTLD_DL_SYMENT) && symbol &&
        !strcmp(found.dli_sname, name))
        redirect(symbol, NULL);
}

static const void *dynamic_table(const struct link_map *library, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return (const void *)entry->d_un.d_ptr;
    return NULL;
}

static uint32_t count_symbols(const struct link_map *library) {
    const uint32_t *hash = dynamic_table(library, DT_HASH);
    if (hash) return hash[1];
    if (!(hash = dynamic_table(library, DT_GNU_HASH))) return 0;
    /* Its header has the number of buckets, the first symbol that they hold, and the size of a filter. */
    const uint32_t *buckets = hash + 4 + hash[2] * (sizeof(word) / sizeof *hash), *chains = buckets + hash[0];
    uint32_t last = 0;
    for (const uint32_t *bucket = buckets; bucket < chains; bucket++) last = *bucket > last ? *bucket : last;
    while (last && !(chains[last - hash[1]] & 1)) last++;
    return last + 1;
}

/* Has each of a driver's calls stand for the same call of the other. */
static void redirect_all(const struct link_map *library, void *other) {
    const ElfW(Sym) *symbol = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    for (const ElfW(Sym) *end = symbol + count_symbols(library); symbol < end; symbol++)
        if (symbol->st_shndx != SHN_UNDEF && !strncmp(names + symbol->st_name, "cu", 2))
            redirect(symbol, dlsym(other, names + symbol->st_name));
}

/* Opens the driver on the path that the process began with, which is the one that the loader goes by. */
static void *open_from_search_path(void) {
    FILE *file = fopen("/proc/self/environ", "re");
    if (!file) return NULL;
    char *entry = NULL, path[PATH_MAX];
    bool is_found = false;
    for (size_t size = 0; !is_found && getdelim(&entry, &size, '\0', file) > 0;)
        is_found = !strncmp(entry, SEARCH_VARIABLE, strlen(SEARCH_VARIABLE)) &&
                   find_driver(entry + strlen(SEARCH_VARIABLE), path);
    free(entry);
    fclose(file);
    return is_found ? dlopen(path, RTLD_LAZY) : NULL;
}

/* Under `enable`, the path may have gained a driver since our links were chosen, such as a
 * forward-compatibility one. The loader has given us the links' driver by now, and finds in that whatever we
 * do not export. So its names are made to lead to the other, and it is never initialised. */
static void *open_driver(void) {
    void *linked = dlopen(PLACEHOLDER_SONAME, RTLD_LAZY | RTLD_NOLOAD);
    Dl_info self;
    if (!linked || !dladdr((void *)open_driver, &self) || !strstr(self.dli_fname, ENABLED_FOLDER))
        return linked;
    void *wanted = open_from_search_path();
    if (!wanted || wanted == linked) return linked;
    redirect_all(linked, wanted); /* glibc's handle is the link map */
    return wanted;
}

/* Returns the driver's function of that name, or one that says that there is none. For constructors only. */
void *driver_symbol(const char *name) {
    static void *library;
    if (!library) library = open_driver();
    void *function = library ? dlsym(library, name) : NULL;
    if (library && !function) unexport(name);
    dlerror(); /* an older driver lacks some, and that is not the program's error */
    return function ? function : (void *)not_found;
}
