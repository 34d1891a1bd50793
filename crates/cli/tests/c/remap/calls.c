/* The calls that a file would take otherwise than private memory. */
#include <malloc.h>
#include <sys/resource.h>

#include "remap.h"

static void check_fork(uint8_t *pages, size_t length, unsigned seed) {
    int go[2];
    OK(pipe(go));
    pid_t child = fork();
    if (child == 0) {
        EQUAL(read(go[0], &(char){0}, 1), 1);
        CHECK(holds(pages, length, seed) && !is_moved(pages));
        fill(pages, length, seed + 1);
        _exit(0);
    }
    fill(pages, length, seed + 2);
    EQUAL(write(go[1], "", 1), 1);
    check_child(child);
    CHECK(holds(pages, length, seed + 2));
}

CASE(a_child_gets_a_copy_and_the_parent_keeps_the_file, SOLO) {
    struct ibv_mr *mr = moved_pages(1);
    check_fork(mr->addr, LENGTH, 1);
    CHECK(is_moved(mr->addr));
    check_write(mr, 7);
    check_fork(mr->addr, LENGTH, 7);
}

CASE(a_child_keeps_holes_and_protections_and_can_remap_for_itself, SOLO) {
    uint8_t *pages = moved_pages(1)->addr, first = pages[0];
    OK(mprotect(pages, PAGE, PROT_NONE));
    OK(munmap(pages + PAGE, PAGE));
    pid_t child = fork();
    if (child == 0) {
        int ends[2];
        OK(pipe(ends));
        CHECK(write(ends[1], pages, 1) < 0 && msync(pages + PAGE, PAGE, MS_ASYNC) < 0);
        OK(mprotect(pages, PAGE, PROT_READ));
        EQUAL(pages[0], first);
        open_device();
        check_write(moved_pages(2), 3);
        _exit(0);
    }
    check_child(child);
}

CASE(a_child_gets_a_copy_when_no_descriptor_is_free, SOLO) {
    uint8_t *pages = moved_pages(1)->addr;
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, 100}));
    while (dup(0) >= 0) {
    }
    pid_t child = fork();
    if (child == 0) {
        fill(pages, LENGTH, 2);
        _exit(0);
    }
    check_child(child);
    CHECK(holds(pages, LENGTH, 1));
}

CASE(discarded_pages_read_as_zeros, SOLO) {
    const int advice[] = {MADV_DONTNEED, MADV_FREE};
    uint8_t *pages = map_pages(LENGTH);
    struct ibv_mr *mr = enlist(pages + 2 * PAGE, LENGTH - 2 * PAGE);
    EACH(each, advice) {
        memset(pages, 1, LENGTH);
        OK(madvise(pages + PAGE, 3 * PAGE - 1, *each));
        CHECK(is_zero(pages + PAGE, 3 * PAGE) && pages[PAGE - 1] && pages[4 * PAGE]);
        CHECK(is_moved(pages + 2 * PAGE));
        check_write(mr, *each);
    }
    CHECK(madvise(pages + 2 * PAGE + 1, PAGE, MADV_DONTNEED) < 0 && errno == EINVAL);
    CHECK(holds(mr->addr, mr->length, MADV_FREE));
}

CASE(another_file_at_a_moved_address_is_not_emptied, SOLO) {
    uint8_t *pages = moved_pages(1)->addr;
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED;
    CHECK(mmap(pages, LENGTH, PROT_READ | PROT_WRITE, flags, -1, 0) == pages);
    fill(pages, LENGTH, 2);
    OK(madvise(pages, LENGTH, MADV_DONTNEED));
    CHECK(holds(pages, LENGTH, 2));
}

CASE(a_mapping_grows_in_place_and_its_key_still_reaches_it, SOLO) {
    uint8_t *pages = map_pages(2 * LENGTH);
    struct ibv_mr *mr = enlist(pages + PAGE, LENGTH - PAGE);
    check_write(mr, 1);
    CHECK(is_moved(pages + PAGE));
    OK(munmap(pages + LENGTH, LENGTH));
    CHECK(mremap(pages, LENGTH, 2 * LENGTH, 0) == pages);
    CHECK(holds(mr->addr, mr->length, 1) && is_zero(pages + LENGTH, LENGTH));
    check_write(mr, 2);
    OK(ibv_dereg_mr(mr));
    CHECK(holds(pages + PAGE, LENGTH - PAGE, 2));
}

CASE(a_mapping_grows_elsewhere, SOLO) {
    struct ibv_mr *mr = moved_pages(1);
    uint8_t *place = map_pages(4 * LENGTH);
    CHECK(mremap(mr->addr, LENGTH, 4 * LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, place) == place);
    OK(ibv_dereg_mr(mr));
    CHECK(holds(place, LENGTH, 1) && is_zero(place + LENGTH, 3 * LENGTH));
    check_fork(place, LENGTH, 1);
}

CASE(a_registered_block_can_be_reallocated, SOLO) {
    CHECK(mallopt(M_MMAP_THRESHOLD, 64 * KIB));
    for (int is_rounded = 0; is_rounded < 2; is_rounded++) {
        uint8_t *block = MADE(malloc(MIB));
        fill(block, MIB, 1);
        /* Registration caches round outward to whole pages. */
        struct ibv_mr *mr = is_rounded ? enlist((void *)((uintptr_t)block & -PAGE), MIB + PAGE)
                                       : enlist(block, MIB);
        CHECK(is_moved(block + MIB / 2));
        block = MADE(realloc(block, 8 * MIB));
        CHECK(holds(block, MIB, 1));
        fill(block, 8 * MIB, 2);
        OK(ibv_dereg_mr(mr));
        CHECK(holds(block, 8 * MIB, 2));
        free(block);
    }
}

CASE(no_write_is_lost_while_a_mapping_grows, PAIR) {
    enum { WORDS = 20000, SIZE = 64 << 20 };
    uint64_t *words = (uint64_t *)map_pages(2 * SIZE);
    struct region region = share(enlist(words, SIZE));
    struct ibv_qp *qp = connected(OPTIONS());
    if (is_target) {
        OK(munmap(region.bytes + SIZE, SIZE));
        while (!((volatile uint64_t *)words)[0])
            ;
        CHECK(mremap(words, SIZE, SIZE + PAGE, 0) == words || errno == ENOMEM);
    }
    for (size_t at = 0; at < WORDS && !is_target; at++) {
        words[at] = at + 1;
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 8 * at, 8), remote_at(region, 8 * at));
        DONE(qp, 1);
    }
    barrier();
    for (size_t at = 0; at < WORDS; at++)
        EQUAL(words[at], at + 1);
}

CASE(pages_are_mended_where_proc_cannot_be_read, SOLO) {
    uint8_t *pages = moved_pages(1)->addr;
    /* With every descriptor's number forbidden, no file opens in the child either. */
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}));
    pid_t child = fork();
    if (child == 0) {
        CHECK(holds(pages, LENGTH, 1));
        fill(pages, LENGTH, 2);
        _exit(0);
    }
    check_child(child);
    CHECK(holds(pages, LENGTH, 1));
    OK(madvise(pages + PAGE, PAGE, MADV_FREE));
    CHECK(is_zero(pages + PAGE, PAGE) && !is_zero(pages, PAGE) && !is_zero(pages + 2 * PAGE, PAGE));
}
