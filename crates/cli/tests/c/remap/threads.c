/* Threads that use the pages while they are moved. */
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#include "remap.h"

static atomic_bool ending;
static atomic_ulong rounds;

/* Counts in a word of every page, with no signal to help it. */
static void *count(void *pages) {
    sigset_t all;
    sigfillset(&all);
    OK(pthread_sigmask(SIG_SETMASK, &all, NULL));
    for (; !ending; rounds++)
        for (size_t at = 0; at < 64 * LENGTH; at += PAGE)
            EQUAL((*(volatile uint64_t *)(pages + at))++, rounds);
    return NULL;
}

static bool has_userfaultfd(void) {
    int fd = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    return fd >= 0 && !close(fd);
}

CASE(no_write_is_lost_and_no_read_sees_a_hole, SOLO) {
    uint8_t *pages = map_pages(64 * LENGTH);
    struct ibv_mr *mrs[16];
    pthread_t thread;
    long threads = usage().threads;
    OK(pthread_create(&thread, NULL, count, pages));
    EACH(mr, mrs) {
        for (unsigned long seen = rounds; rounds == seen;)
            sched_yield();
        *mr = enlist(pages + (mr - mrs) * 4 * LENGTH, 4 * LENGTH);
        EQUAL(is_moved((*mr)->addr), has_userfaultfd());
    }
    EACH(mr, mrs)
        OK(ibv_dereg_mr(*mr));
    EQUAL(is_moved(pages), has_userfaultfd());
    ending = true;
    OK(pthread_join(thread, NULL));
    await_threads(threads);

    /* With the thread gone, later calls bring them back. */
    while (is_moved(pages) || is_moved(pages + 64 * LENGTH - 1))
        OK(ibv_dereg_mr(enlist(&thread, sizeof thread)));
    for (size_t at = 0; at < 64 * LENGTH; at += PAGE)
        EQUAL(*(uint64_t *)(pages + at), rounds);
}

static void *idle(void *nothing) {
    for (;;)
        pause();
    return nothing;
}

CASE(pages_that_cannot_come_back_behave_and_are_freed_once_unmapped, SOLO) {
    long descriptors = usage().descriptors;
    struct ibv_mr *mr = moved_pages(1);
    uint8_t *pages = mr->addr;
    OK(pthread_create(&(pthread_t){0}, NULL, idle, NULL));
    OK(ibv_dereg_mr(mr));
    CHECK(is_moved(pages));
    pid_t child = fork();
    if (child == 0) {
        fill(pages, LENGTH, 2);
        _exit(0);
    }
    check_child(child);
    CHECK(holds(pages, LENGTH, 1));
    OK(madvise(pages, LENGTH, MADV_DONTNEED));
    CHECK(is_zero(pages, LENGTH));
    /* Another thread may be using what is to stay in place. */
    CHECK(mremap(pages, LENGTH, 2 * LENGTH, 0) == MAP_FAILED && errno == ENOMEM);
    pages = mremap(pages, LENGTH, 2 * LENGTH, MREMAP_MAYMOVE);
    CHECK(pages != MAP_FAILED && is_zero(pages, 2 * LENGTH) && !is_moved(pages));
    while (usage().descriptors > descriptors)
        OK(ibv_dereg_mr(enlist(&child, sizeof child)));
}

CASE(pages_that_stayed_moved_serve_the_next_region, SOLO) {
    struct ibv_mr *mr = moved_pages(1);
    uint8_t *pages = mr->addr;
    OK(pthread_create(&(pthread_t){0}, NULL, idle, NULL));
    OK(ibv_dereg_mr(mr));
    check_write(enlist(pages, LENGTH), 2);
    CHECK(is_moved(pages));
}
