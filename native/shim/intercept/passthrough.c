/* Stubs that do nothing but pass the park barrier, for every call that entries.def leaves out.
 *
 * They are in assembly because they know no signatures: they must leave every argument where it is.
 * Other processors have no stubs, and so no parking. */
#include <dlfcn.h>

#include "intercept/intercept.h"

#ifdef __x86_64__

#define SLOTS 2048
#define STUB_SIZE 32
#define TEXT(value) #value
#define NUMBER(value) TEXT(value)
#define FOR_ASSEMBLY HIDDEN __attribute__((used))
#define LANDING ".byte 0xf3, 0x0f, 0x1e, 0xfa\n" /* endbr64, which older assemblers do not know */

/* clang-format off */

/* Each stub has a jump of its own, which the processor predicts better than a shared one. */
#define STUB(slot) \
        LANDING "mov " slot "(%rip), %r11\ncmpb $0, barrier_is_closed(%rip)\njne wait_at_barrier\njmp *%r11\n"

/* The slow path of every stub. The driver's function is in r11. */
__asm__(".pushsection .text\n"
        "wait_at_barrier:\n"
        ".cfi_startproc\n"
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, r11\n"
        "  push %\\register\n"
        "  .cfi_adjust_cfa_offset 8\n"
        ".endr\n"
        "  sub $16, %rsp\n"
        "  .cfi_adjust_cfa_offset 16\n"
        "  movq %xmm0, (%rsp)\n"
        "  movq %xmm1, 8(%rsp)\n" /* no call has more than two floats */
        "  call barrier_wait\n"
        "  movq (%rsp), %xmm0\n"
        "  movq 8(%rsp), %xmm1\n"
        "  add $16, %rsp\n"
        "  .cfi_adjust_cfa_offset -16\n"
        ".irp register, r11, r9, r8, rcx, rdx, rsi, rdi\n"
        "  pop %\\register\n"
        "  .cfi_adjust_cfa_offset -8\n"
        ".endr\n"
        "  test %eax, %eax\n"
        "  jnz 1f\n"
        "  jmp *%r11\n"
        "1: ret\n"
        ".cfi_endproc\n"

#define PASS(name) \
        ".globl " #name "\n.type " #name ", @function\n" #name ":\n" \
        STUB("real_" #name) ".size " #name ", . - " #name "\n"
#include "passthrough.def"
#undef PASS

        ".balign " NUMBER(STUB_SIZE) "\n"
        "passthrough_stubs:\n"
        ".set .Lslot, 0\n"
        ".rept " NUMBER(SLOTS) "\n"
        STUB("passthrough_slots + 8 * .Lslot")
        ".balign " NUMBER(STUB_SIZE) "\n"
        ".set .Lslot, .Lslot + 1\n"
        ".endr\n"
        ".popsection");

/* clang-format on */

static int not_found(void) { return CUDA_ERROR_NOT_FOUND; }

#define PASS(name) FOR_ASSEMBLY void *real_##name;
#include "passthrough.def"
#undef PASS

static void *find(const char *name) {
    void *real = driver_symbol(name);
    return real ? real : (void *)not_found;
}

__attribute__((constructor)) static void find_passthroughs(void) {
#define PASS(name) real_##name = find(#name);
#include "passthrough.def"
#undef PASS
    dlerror();
}

FOR_ASSEMBLY void *_Atomic passthrough_slots[SLOTS];
extern HIDDEN const char passthrough_stubs[];

driver_function passthrough_wrap(driver_function real) {
    size_t first = (word)real * 0x9e3779b97f4a7c15ull >> 32;
    for (size_t step = 0; step < SLOTS; step++) {
        size_t slot = (first + step) % SLOTS;
        void *found = NULL;
        if (atomic_compare_exchange_strong(&passthrough_slots[slot], &found, (void *)real) ||
            found == (void *)real)
            return (driver_function)((word)passthrough_stubs + slot * STUB_SIZE);
    }
    park_rule_out(BLOCKER_UNSUPPORTED);
    return real;
}

#else

__attribute__((constructor)) static void rule_out_parking(void) { park_rule_out(BLOCKER_UNSUPPORTED); }

driver_function passthrough_wrap(driver_function real) { return real; }

#endif
