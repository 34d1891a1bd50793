/* What the device costs the program that it lives in, and what it leaves alone. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <time.h>

#include "../harness/harness.h"

/* Collective: one of each kind of request, small and large, in both directions. */
static void mixed_traffic(struct ibv_qp *qp, struct region region, int rounds) {
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    for (int round = 0; round < rounds; round++) {
        size_t size = round % 8 ? 8 : region.mr->length;
        post_receive(qp, 0, piece(region, 0, size));
        EACH(opcode, opcodes)
            post(qp, *opcode, 0, piece(region, 0, size), region.peer);
        post(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, piece(region, 0, 8), region.peer);
        for (size_t i = 0; i < COUNT(opcodes) + 2; i++)
            DONE(qp, 0);
    }
    barrier();
}

/* How often the other threads have gone to sleep, and so how often they were woken. */
static long background_activity(void) {
    glob_t threads;
    OK(glob("/proc/self/task/*/status", 0, NULL, &threads));
    long total = 0;
    for (char **status = threads.gl_pathv; *status; status++)
        if (proc_value(*status, "Pid") != getpid())
            total += proc_value(*status, "voluntary_ctxt_switches");
    globfree(&threads);
    return total;
}

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

/* Leases and timers take a moment to lapse; a thread that ticks or spins never gets here. */
static void wait_for_silence(void) {
    step("waiting for a second without a wake-up");
    for (;;) {
        long wakeups = background_activity();
        double cpu = cpu_seconds();
        usleep(1000000);
        if (background_activity() == wakeups && cpu_seconds() - cpu < 0.02)
            return;
    }
}

CASE(an_idle_endpoint_uses_no_cpu_and_under_two_mebibytes, PAIR | UNOPENED | CORDAGE_ONLY) {
    struct usage before = usage();
    open_device();
    mixed_traffic(connected(OPTIONS()), new_region(8), 2);
    wait_for_silence();
    long grown = usage().resident_kib - before.resident_kib;
    step("grew by %ld KiB", grown);
    CHECK(grown < 2048);
}

CASE(a_busy_endpoint_falls_silent, PAIR | CORDAGE_ONLY) {
    warm_up();
    wait_for_silence();
}

/* The program's own allocator, which every library in the process therefore uses, counts calls. */
static _Atomic long allocations;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}
void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}
void *realloc(void *old, size_t size) {
    allocations++;
    return __libc_realloc(old, size);
}
int posix_memalign(void **result, size_t alignment, size_t size) {
    allocations++;
    return (*result = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

CASE(the_steady_data_path_allocates_nothing, EVERY_PATH) {
    long at_start = allocations;
    struct ibv_qp *qp = connected(OPTIONS(.min_rnr_timer = 1));
    CHECK(allocations > at_start);
    struct region region = new_region(64 * KIB);
    /* Links are still being set up in the first stretches. */
    for (int stretch = 0;; stretch++) {
        long made = -allocations, by_peer;
        mixed_traffic(qp, region, 200);
        made += allocations;
        exchange(&made, &by_peer, sizeof made);
        if (!made && !by_peer)
            break;
        step("%ld allocations here, %ld in the peer", made, by_peer);
        CHECK(stretch < 16);
    }
}

CASE(calls_that_succeed_leave_errno_alone, EVERY_PATH | CORDAGE_ONLY) {
#define KEEPS_ERRNO(...)    \
    ({                      \
        step(#__VA_ARGS__); \
        errno = EDOM;       \
        __VA_ARGS__;        \
        EQUAL(errno, EDOM); \
    })
    struct ibv_qp *qp;
    struct region region;
    KEEPS_ERRNO(open_device());
    KEEPS_ERRNO(qp = connected(OPTIONS(.cq = new_cq(ibv_create_comp_channel(context)))));
    KEEPS_ERRNO(region = new_region(MIB));
    KEEPS_ERRNO(OK(ibv_req_notify_cq(qp->send_cq, 0)));
    KEEPS_ERRNO(mixed_traffic(qp, region, 10));
    KEEPS_ERRNO(OK(ibv_dereg_mr(region.mr)));
    KEEPS_ERRNO(destroy_qp(qp));
}

CASE(descriptors_close_on_exec_and_the_programs_own_are_untouched, PAIR | UNOPENED) {
    enum { SCANNED = 1024 };
    int flags[SCANNED];
    for (int fd = 0; fd < SCANNED; fd++)
        flags[fd] = fcntl(fd, F_GETFL);
    open_device();
    MADE(ibv_create_comp_channel(context));
    warm_up();
    for (int fd = 0; fd < SCANNED; fd++) {
        step("descriptor %d", fd);
        if (flags[fd] >= 0)
            EQUAL(fcntl(fd, F_GETFL), flags[fd]);
        else
            CHECK(fcntl(fd, F_GETFD) & FD_CLOEXEC); /* A closed one gives -1. */
    }
}

CASE(signals_go_to_the_programs_own_threads, PAIR) {
    mixed_traffic(connected(OPTIONS()), new_region(8), 2);
    sigset_t mask;
    OK(sigprocmask(SIG_BLOCK, NULL, &mask));
    CHECK(sigisemptyset(&mask));

    /* Were it unblocked in any other thread, this signal would end the process. */
    sigaddset(&mask, SIGUSR1);
    OK(sigprocmask(SIG_BLOCK, &mask, NULL));
    OK(kill(getpid(), SIGUSR1));
    barrier();
    EQUAL(sigwaitinfo(&mask, NULL), SIGUSR1);
}
