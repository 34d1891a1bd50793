/*
 * The hooks that keep remapped pages behaving as private ones. They are not in the stand-in,
 * because UCX and others patch these two functions, and without --remap they are to find libc's.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Null in a child that has dropped the stand-in from its environment. */
__attribute__((weak)) int __cordage_before_madvise(void *address, size_t length, int advice);
__attribute__((weak)) bool __cordage_before_mremap(void *address, size_t length, size_t new_length,
                                                   int flags);

/* An allocator may call before these are known, and looking them up could call it back. */
static __typeof__(madvise) *next_madvise;
static __typeof__(mremap) *next_mremap;

__attribute__((constructor)) static void find_next(void) {
    next_madvise = dlsym(RTLD_NEXT, "madvise");
    next_mremap = dlsym(RTLD_NEXT, "mremap");
}

int madvise(void *address, size_t length, int advice) {
    if (__cordage_before_madvise)
        advice = __cordage_before_madvise(address, length, advice);
    return next_madvise ? next_madvise(address, length, advice)
                        : syscall(SYS_madvise, address, length, advice);
}

void *mremap(void *address, size_t length, size_t new_length, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *to = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (__cordage_before_mremap && !__cordage_before_mremap(address, length, new_length, flags)) {
        errno = ENOMEM;
        return MAP_FAILED;
    }
    return next_mremap ? next_mremap(address, length, new_length, flags, to)
                       : (void *)syscall(SYS_mremap, address, length, new_length, flags, to);
}
