/* When pages are moved, and when they come back. */
#include <linux/io_uring.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "remap.h"

/* No other way reaches a stopped process with this much. */
CASE(a_stopped_target_is_written_and_read, PAIR) {
    struct region region = new_region(4 * MIB);
    struct ibv_qp *qp = connected(OPTIONS());
    pid_t own = getpid(), peer;
    exchange(&own, &peer, sizeof own);
    if (!is_target) {
        OK(kill(peer, SIGSTOP));
        for (unsigned seed = 1; seed < 4; seed++) {
            fill(region.bytes, 4 * MIB, seed);
            post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 4 * MIB), region.peer);
            DONE(qp, 1);
            memset(region.bytes, 0, 4 * MIB);
            post(qp, IBV_WR_RDMA_READ, 2, piece(region, 0, 4 * MIB), region.peer);
            DONE(qp, 2);
            CHECK(holds(region.bytes, 4 * MIB, seed));
        }
        OK(kill(peer, SIGCONT));
    }
    barrier();
    CHECK(holds(region.bytes, 4 * MIB, 3));
}

CASE(a_change_of_the_targets_rights_ends_the_copies, PAIR) {
    struct region region = new_region(LENGTH);
    struct ibv_qp *qp = connected(OPTIONS());
    for (int round = 0; round < 100 && !is_target; round++) {
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 8), region.peer);
        DONE(qp, 1);
    }
    barrier();
    if (is_target)
        OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_access_flags = IBV_ACCESS_REMOTE_READ},
                         IBV_QP_ACCESS_FLAGS));
    barrier();
    if (!is_target) {
        fill(region.bytes, 8, 1);
        post(qp, IBV_WR_RDMA_WRITE, 2, piece(region, 0, 8), region.peer);
        EXPECT(qp, 2, IBV_WC_REM_INV_REQ_ERR);
    }
    barrier();
    CHECK(!is_target || is_zero(region.bytes, 8));
}

CASE(only_whole_pages_move_and_they_come_back_as_they_were, SOLO) {
    uint8_t *pages = map_pages(LENGTH);
    fill(pages, LENGTH, 1);
    check_write(enlist(malloc(100), 100), 1);
    struct usage before = usage();
    struct ibv_mr *mr = enlist(pages + 1, LENGTH - 2);
    CHECK(!is_moved(pages) && is_moved(pages + PAGE) && !is_moved(pages + LENGTH - 1));
    CHECK(holds(pages, LENGTH, 1));
    check_write(mr, 2);
    OK(ibv_dereg_mr(mr));
    CHECK(!is_moved(pages + PAGE) && holds(pages + 1, LENGTH - 2, 2));
    EQUAL(usage().descriptors, before.descriptors);
    /* The kernel grows nothing but a single mapping. */
    pages = (uint8_t *)syscall(SYS_mremap, pages, LENGTH, 2 * LENGTH, MREMAP_MAYMOVE);
    CHECK(pages != MAP_FAILED && holds(pages + 1, LENGTH - 2, 2));
    CHECK(is_zero(pages + LENGTH, LENGTH));
}

CASE(pages_stay_moved_while_any_region_has_them, SOLO) {
    struct ibv_mr *first = moved_pages(1);
    uint8_t *pages = first->addr;
    struct ibv_mr *second = enlist(pages + PAGE + 5, 3 * PAGE);
    OK(ibv_dereg_mr(first));
    CHECK(is_moved(pages + 2 * PAGE));
    check_write(second, 2);
    OK(ibv_dereg_mr(second));
    CHECK(!is_moved(pages + 2 * PAGE) && holds(pages + PAGE + 5, 3 * PAGE, 2));
}

/* As a registration cache does, which deregisters late. */
CASE(new_memory_at_a_registered_address_is_not_taken_for_the_old, SOLO) {
    struct ibv_mr *old = moved_pages(1);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    CHECK(mmap(old->addr, LENGTH, PROT_READ | PROT_WRITE, flags, -1, 0) == old->addr);
    struct ibv_mr *fresh = enlist(old->addr, LENGTH);
    check_write(fresh, 2);
    OK(ibv_dereg_mr(old));
    check_write(fresh, 3);
    uint8_t *pages = fresh->addr;
    OK(ibv_dereg_mr(fresh));
    CHECK(holds(pages, LENGTH, 3));
}

CASE(memory_that_was_freed_and_used_again_survives_deregistration, SOLO) {
    void *buffer = MADE(malloc(100000)), *fence = MADE(malloc(1));
    struct ibv_mr *mr = enlist(buffer, 100000);
    CHECK(is_moved(mr->addr + 50000));
    free(buffer);
    uint8_t *blocks[200];
    EACH(block, blocks)
        fill(*block = MADE(malloc(1000)), 1000, block - blocks);
    OK(ibv_dereg_mr(mr));
    EACH(block, blocks) {
        CHECK(holds(*block, 1000, block - blocks) && !is_moved(*block));
        free(*block);
    }
    free(fence);
}

static void stays(void *bytes, size_t length, int access) {
    struct ibv_mr *mr = MADE(ibv_reg_mr(pd, bytes, length, access));
    CHECK(!is_moved(bytes + length / 2));
    if (access & IBV_ACCESS_REMOTE_WRITE)
        check_write(mr, 1);
    OK(ibv_dereg_mr(mr));
}

static pthread_barrier_t meeting;

static void *lend_stack(void *place) {
    uint8_t bytes[LENGTH];
    stays(bytes, LENGTH, ALL_RIGHTS);
    *(void **)place = bytes;
    pthread_barrier_wait(&meeting);
    pthread_barrier_wait(&meeting);
    return *(void **)place = NULL;
}

CASE(no_stack_is_moved, SOLO) {
    uint8_t own[LENGTH];
    stays(own, LENGTH, ALL_RIGHTS);
    OK(pthread_barrier_init(&meeting, NULL, 2));
    for (int given = 0; given < 2; given++) {
        pthread_t thread;
        pthread_attr_t attributes;
        void *others;
        OK(pthread_attr_init(&attributes));
        if (given)
            OK(pthread_attr_setstack(&attributes, map_pages(16 * LENGTH), 16 * LENGTH));
        OK(pthread_create(&thread, &attributes, lend_stack, &others));
        pthread_barrier_wait(&meeting);
        stays(others, LENGTH, ALL_RIGHTS);
        pthread_barrier_wait(&meeting);
        OK(pthread_join(thread, NULL));
    }
}

CASE(memory_that_is_not_plain_or_not_for_peers_stays, SOLO) {
    const int advice[] = {MADV_WIPEONFORK, MADV_DONTFORK, MADV_DONTDUMP};
    EACH(each, advice) {
        uint8_t *pages = map_pages(LENGTH);
        OK(madvise(pages, LENGTH, *each));
        stays(pages, LENGTH, ALL_RIGHTS);
    }
    uint8_t *locked = map_pages(PAGE);
    OK(mlock(locked, PAGE));
    stays(locked, PAGE, ALL_RIGHTS);
    int rights = PROT_READ | PROT_WRITE;
    stays(mmap(NULL, LENGTH, rights, MAP_SHARED | MAP_ANONYMOUS, -1, 0), LENGTH, ALL_RIGHTS);
    stays(map_pages(LENGTH), LENGTH, IBV_ACCESS_LOCAL_WRITE);
    stays(map_pages(LENGTH), LENGTH, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND);

    uint8_t *pages = map_pages(LENGTH);
    MADE(ibv_reg_mr(pd, pages + PAGE, 1, IBV_ACCESS_LOCAL_WRITE));
    stays(pages, LENGTH, ALL_RIGHTS);
    moved_pages(1);

    /* Beyond it, a file raises a signal. */
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * MIB, 64 * MIB}));
    stays(map_pages(65 * MIB), 65 * MIB, IBV_ACCESS_REMOTE_READ);
}

CASE(pages_that_something_has_pinned_stay, SOLO) {
    struct iovec buffer = {map_pages(PAGE), PAGE};
    int ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    /* Where io_uring is forbidden, nothing is pinned, and the pages move. */
    bool pinned = !syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1);
    enlist(buffer.iov_base, PAGE);
    EQUAL(is_moved(buffer.iov_base), !pinned);
}

CASE(brief_regions_are_soon_left_alone_and_nothing_leaks, SOLO) {
    uint8_t *pages = map_pages(LENGTH);
    OK(ibv_dereg_mr(enlist(pages, LENGTH)));
    struct usage before = usage();
    int moves = 0;
    for (int round = 0; round < 2000; round++) {
        struct ibv_mr *mr = enlist(pages, LENGTH);
        /* Reading the mappings would take as long as a move. Only a file's pages can be removed. */
        moves += !madvise(pages, PAGE, MADV_REMOVE);
        OK(ibv_dereg_mr(mr));
    }
    CHECK(moves > 0 && moves < 1000);
    check_no_growth(before);
}

CASE(regions_beyond_the_limit_work_unmoved, SOLO) {
    for (int index = 0; index < 66; index++) {
        struct ibv_mr *mr = enlist(map_pages(PAGE), PAGE);
        EQUAL(is_moved(mr->addr), index < 64);
        check_write(mr, index);
    }
}
