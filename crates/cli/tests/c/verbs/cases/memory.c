/* Registered memory of every kind, and memory that changes under its region. */
#include <setjmp.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "../harness/harness.h"

/* Collective: the initiator writes the target's copy of the region and reads it back. */
static void write_and_read(struct ibv_qp *qp, struct region region, unsigned seed) {
    size_t length = region.mr->length;
    barrier();
    if (!is_target) {
        fill(region.bytes, length, seed);
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, length), region.peer);
        DONE(qp, 1);
        memset(region.bytes, 0, length);
        post(qp, IBV_WR_RDMA_READ, 2, piece(region, 0, length), region.peer);
        DONE(qp, 2);
    }
    barrier();
    CHECK(holds(region.bytes, length, seed));
}

static uint8_t *map_file(size_t length, int flags, int *fd) {
    *fd = memfd_create("region", 0);
    OK(ftruncate(*fd, length));
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, *fd, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

CASE(any_kind_of_memory_can_be_registered, EVERY_PATH) {
    enum { SIZE = 20001 };
    static uint8_t bss[SIZE], data[SIZE] = {1};
    uint8_t stack[SIZE];
    int fd;
    uint8_t *kinds[] = {bss,
                        data,
                        stack,
                        (uint8_t *)malloc(SIZE + 1) + 1,
                        map_file(SIZE, MAP_SHARED, &fd),
                        map_file(SIZE, MAP_PRIVATE, &fd)};
    struct ibv_qp *qp = connected(OPTIONS());
    EACH(bytes, kinds) {
        step("kind %td", bytes - kinds);
        write_and_read(qp, share(ibv_reg_mr(pd, *bytes, SIZE, ALL_RIGHTS)), bytes - kinds);
    }

    static const char constant[] = "read-only data";
    struct region text =
        share(ibv_reg_mr(pd, (void *)constant, sizeof constant, IBV_ACCESS_REMOTE_READ));
    struct region copy = new_region(sizeof constant);
    if (!is_target) {
        post(qp, IBV_WR_RDMA_READ, 1, piece(copy, 0, sizeof constant), text.peer);
        DONE(qp, 1);
        CHECK(!strcmp((char *)copy.bytes, constant));
    }
}

CASE(deregistering_does_not_touch_the_range, SOLO) {
    struct region region = new_region(MIB);
    CHECK(mmap(region.bytes, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
          region.bytes);
    OK(ibv_dereg_mr(region.mr));
    region = new_region(MIB);
    OK(munmap(region.bytes, MIB));
    OK(ibv_dereg_mr(region.mr));
}

/*
 * Hardware would go on using the pinned pages. Here nothing is pinned, so it is an error. The hole
 * is inaccessible (SIGSEGV) or beyond the end of a file (SIGBUS); a real gap could be filled by the
 * next mapping that anything makes.
 */
static void lose_memory(enum ibv_wr_opcode opcode, size_t length, bool on_target, bool truncate) {
    step("opcode %d of %zu bytes, target %d, truncated %d", opcode, length, on_target, truncate);
    struct ibv_qp *qp = connected(OPTIONS());
    size_t page = getpagesize(), kept = (length - 1) / page * page;
    int fd;
    struct region region =
        share(ibv_reg_mr(pd, map_file(length, MAP_SHARED, &fd), length, ALL_RIGHTS));
    if (is_target)
        post_receive(qp, 1, piece(region, 0, length));
    if (is_target == on_target && truncate)
        OK(ftruncate(fd, kept));
    else if (is_target == on_target)
        CHECK(mmap(region.bytes + kept, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
                   -1, 0) != MAP_FAILED);
    barrier();
    if (!is_target) {
        post(qp, opcode, 1, piece(region, 0, length), region.peer);
        enum ibv_wc_status remote =
            opcode == IBV_WR_SEND ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR;
        EXPECT(qp, 1, on_target ? remote : IBV_WC_LOC_PROT_ERR);
    }
    barrier();
    if (is_target && on_target && opcode == IBV_WR_SEND)
        EXPECT(qp, 1, IBV_WC_LOC_PROT_ERR);
    destroy_qp(qp);
    OK(ibv_dereg_mr(region.mr));
    close(fd);
}

CASE(memory_gone_from_under_a_region_is_a_protection_error, EVERY_PATH | CORDAGE_ONLY) {
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    for (int on_target = 0; on_target < 2; on_target++) {
        for (int truncate = 0; truncate < 2; truncate++) {
            EACH(opcode, opcodes) {
                lose_memory(*opcode, 8, on_target, truncate);
                lose_memory(*opcode, 256 * KIB, on_target, truncate);
            }
            lose_memory(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, on_target, truncate);
        }
    }
}

static sigjmp_buf recovery;
static void *volatile fault_address;

static void on_fault(int signal, siginfo_t *info, void *machine) {
    (void)signal, (void)machine;
    fault_address = info->si_addr;
    siglongjmp(recovery, 1);
}

static void send_from_unmapped_memory(void) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(8);
    post_receive(qp, 2, piece(new_region(8), 0, 8));
    /* A real gap could be filled by a mapping of another thread's. */
    OK(mprotect(region.bytes, 8, PROT_NONE));
    post_send(qp, 1, piece(region, 0, 8));
    EXPECT(qp, 1, IBV_WC_LOC_PROT_ERR);
}

static void check_own_handler(bool install_first) {
    struct sigaction mine = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, seen;
    if (install_first)
        OK(sigaction(SIGSEGV, &mine, NULL));
    open_device();
    send_from_unmapped_memory();
    if (!install_first) {
        OK(sigaction(SIGSEGV, &mine, &seen));
        CHECK(seen.sa_handler == SIG_DFL);
    }

    volatile uint8_t *forbidden = map_pages(1);
    OK(mprotect((void *)forbidden, 1, PROT_NONE));
    if (!sigsetjmp(recovery, 1))
        *forbidden = 1;
    CHECK(fault_address == forbidden);

    if (sigsetjmp(recovery, 1))
        FAIL("the program's handler got the device's fault");
    send_from_unmapped_memory();
    OK(sigaction(SIGSEGV, NULL, &seen));
    CHECK(seen.sa_sigaction == on_fault);
    EQUAL(seen.sa_flags & (SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART), SA_SIGINFO);
}

CASE(a_fault_handler_set_before_opening_is_kept, UNOPENED | CORDAGE_ONLY) {
    check_own_handler(true);
}
CASE(a_fault_handler_set_after_opening_is_kept, UNOPENED | CORDAGE_ONLY) {
    check_own_handler(false);
}

static int wait_for(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    return status;
}

CASE(the_programs_own_fault_still_kills_it, UNOPENED | CORDAGE_ONLY) {
    pid_t child = fork();
    if (child == 0) {
        OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
        open_device();
        send_from_unmapped_memory();
        uint8_t *forbidden = map_pages(1);
        OK(mprotect(forbidden, 1, PROT_NONE));
        _exit(*(volatile uint8_t *)forbidden);
    }
    int status = wait_for(child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

CASE(a_child_gets_a_private_copy_and_the_parents_region_goes_on, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS());
    uint8_t *page = map_pages(4 * KIB);
    struct region region = share(ibv_reg_mr(pd, page + 100, 1000, ALL_RIGHTS));
    fill(page, 100, 7);
    write_and_read(qp, region, 1);

    int go[2];
    OK(pipe(go));
    pid_t child = fork();
    if (child == 0) {
        close(go[1]);
        CHECK(is_readable(go[0], 60000));
        CHECK(holds(page, 100, 7) && holds(region.bytes, 1000, 1));
        memset(page, 0, 4 * KIB);
        /* Not _exit: the library's own farewells must leave the parent alone. */
        exit(0);
    }
    write_and_read(qp, region, 2);
    close(go[1]);
    OK(wait_for(child));
    CHECK(holds(page, 100, 7) && holds(region.bytes, 1000, 2));
    write_and_read(qp, region, 3);
}

CASE(a_child_can_open_the_device_anew_and_reach_its_parent, SOLO) {
    struct ibv_qp *inherited = connected(OPTIONS());
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t child = fork();
    is_target = child == 0;
    peer_socket = sockets[is_target];
    close(sockets[!is_target]);
    if (is_target)
        open_device();
    write_and_read(connected(OPTIONS()), new_region(MIB), 1);
    if (is_target)
        exit(0);
    OK(wait_for(child));
    OK(try_post(inherited, request(IBV_WR_RDMA_WRITE, 1, NULL, (struct remote){0})));
    DONE(inherited, 1);
}
