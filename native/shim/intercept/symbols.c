/* Finds the real driver's functions, and hides our own of the names that it lacks. */
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "intercept/driver.h"
#include "os/driver_search.h"

#define ENABLED_FOLDER "/elbowroom-shim-links/" /* as in _enable/scripts.py */

static int not_found(void) { return CUDA_ERROR_NOT_FOUND; }

/* Has the loader pass over one of the shim's own symbols, as it does any whose value is 0. */
static void hide(ElfW(Sym) * symbol) {
    extern HIDDEN const ElfW(Ehdr) __ehdr_start;
    const ElfW(Ehdr) *start = &__ehdr_start;
    const ElfW(Phdr) *part = (const void *)((const char *)start + start->e_phoff);
    for (const ElfW(Phdr) *end = part + start->e_phnum; part < end; part++) {
        if (part->p_type != PT_LOAD || (word)symbol - (word)start - part->p_vaddr >= part->p_memsz) continue;
        int access =
            PROT_READ | (part->p_flags & PF_X ? PROT_EXEC : 0) | (part->p_flags & PF_W ? PROT_WRITE : 0);
        void *page = (void *)((word)&symbol->st_value & -(word)getpagesize());
        if (mprotect(page, 1, access | PROT_WRITE)) return;
        symbol->st_value = 0;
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
        hide(symbol);
}

/* Returns whether the loader's search leads to that driver. It keeps the LD_LIBRARY_PATH that the program
 * began with. */
static bool is_searched(void *library, const char *path) {
    Dl_serinfo sizes;
    Dl_serinfo *search = dlinfo(library, RTLD_DI_SERINFOSIZE, &sizes) ? NULL : malloc(sizes.dls_size);
    if (!search) return false;
    *search = sizes;
    bool is_found = false;
    char other[PATH_MAX];
    const Dl_serpath *folders = search->dls_serpath;
    if (!dlinfo(library, RTLD_DI_SERINFO, search))
        for (unsigned index = 0; index < search->dls_cnt && !is_found; index++)
            is_found = find_driver(folders[index].dls_name, other) && !strcmp(other, path);
    free(search);
    return is_found;
}

/* Finds the driver that lies beside its compiler. See the finders in CMakeLists.txt. */
static bool find_beside_compiler(char path[PATH_MAX]) {
    void *compiler = dlopen(COMPILER_SONAME, RTLD_LAZY | RTLD_NOLOAD);
    char folder[PATH_MAX];
    return compiler && !dlinfo(compiler, RTLD_DI_ORIGIN, folder) && find_driver(folder, path);
}

/* Returns the driver that the program would have loaded without us.
 *
 * Under `enable`, our links were chosen when a shell started. Since then the path may have gained a driver,
 * such as a forward-compatibility one, or been taken to another machine. The linked driver is then left
 * uninitialised: our exports hide all of its own, and a driver calls only its own functions. */
static void *open_driver(void) {
    void *linked = dlopen(PLACEHOLDER_SONAME, RTLD_LAZY | RTLD_NOLOAD);
    Dl_info self;
    if (!linked || !dladdr((void *)open_driver, &self) || !strstr(self.dli_fname, ENABLED_FOLDER))
        return linked;
    const char *search = getenv("LD_LIBRARY_PATH");
    char path[PATH_MAX];
    if (!(search && find_driver(search, path) && is_searched(linked, path)) &&
        (dlsym(linked, "cuInit") || !find_beside_compiler(path)))
        return linked;
#ifndef __x86_64__ /* we lack passthrough.c's exports */
    if (dlsym(linked, "cuInit") && dlopen(path, RTLD_LAZY | RTLD_NOLOAD) != linked) {
        write_stderr(
            "elbowroom: a driver that was added to LD_LIBRARY_PATH after the shell had started is not used.\n"
            "  If this program needs it, run `eval \"$(elbowroom enable --print)\"` after adding it.\n");
        return linked;
    }
#endif
    void *wanted = dlopen(path, RTLD_LAZY);
    return wanted ? wanted : linked;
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
