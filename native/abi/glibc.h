/* glibc 2.34 gave these functions new versions. Binding the old ones lets libraries that were built on a
 * new system load into a job in an older container. */
#pragma once
#include <features.h>

#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
#if defined(__x86_64__)
#define OLDEST(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5");
#elif defined(__aarch64__)
#define OLDEST(name) __asm__(".symver " #name "," #name "@GLIBC_2.17");
#endif
#endif

#ifdef OLDEST
OLDEST(dladdr)
#ifdef __x86_64__
__asm__(".symver dladdr1,dladdr1@GLIBC_2.3.3");
__asm__(".symver dlinfo,dlinfo@GLIBC_2.3.3");
#else
OLDEST(dladdr1)
OLDEST(dlinfo)
#endif
OLDEST(dlclose)
OLDEST(dlerror)
OLDEST(dlopen)
OLDEST(dlsym)
OLDEST(pthread_create)
OLDEST(pthread_detach)
OLDEST(pthread_getcpuclockid)
OLDEST(pthread_getspecific)
OLDEST(pthread_key_create)
OLDEST(pthread_setspecific)
OLDEST(pthread_once)
OLDEST(pthread_sigmask)
#endif
