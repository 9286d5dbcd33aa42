/* Finds the real driver's functions, and hides our own of the names that it lacks. */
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

/* Under `enable`, the path may have gained a driver since our links were chosen, such as a
 * forward-compatibility one. The loader has bound the program to the links' driver before any of our code
 * runs, and a process must not have two. So we can only say so. */
static void report_passed_over(void *linked) {
    const char *search = getenv("LD_LIBRARY_PATH");
    char path[PATH_MAX];
    Dl_info self;
    if (!search || !dladdr((void *)report_passed_over, &self) || !strstr(self.dli_fname, ENABLED_FOLDER) ||
        !find_driver(search, path) || dlopen(path, RTLD_LAZY | RTLD_NOLOAD) == linked)
        return;
    char text[PATH_MAX + 256];
    snprintf(text, sizeof text,
             "elbowroom: %s is not used, since it was added to LD_LIBRARY_PATH after the shell had started.\n"
             "  If this program needs it, run `eval \"$(elbowroom enable --print)\"` after adding it.\n",
             path);
    write_stderr(text);
}

/* Returns the driver's function of that name, or one that says that there is none. For constructors only. */
void *driver_symbol(const char *name) {
    static void *library;
    if (!library && (library = dlopen(PLACEHOLDER_SONAME, RTLD_LAZY | RTLD_NOLOAD)))
        report_passed_over(library);
    void *function = library ? dlsym(library, name) : NULL;
    if (library && !function) unexport(name);
    dlerror(); /* an older driver lacks some, and that is not the program's error */
    return function ? function : (void *)not_found;
}
