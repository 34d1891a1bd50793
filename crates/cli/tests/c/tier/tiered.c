/* Programs that check their memory while it is tiered: `tiered CASE [SEED]`.
 *
 * They learn from mincore that pages have left. Some print a line, and then wait for SIGUSR1. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition), _exit(1)))

enum { PAGE = 4096, WORDS = PAGE / 8, MIB = 256, MOST = 32 * MIB };
typedef uint64_t page[WORDS];

static page *map(size_t pages) {
    page *at = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(at != MAP_FAILED);
    return at;
}

/* A mark of zero stands for zeroes. */
static void mark(page at, uint64_t value) {
    for (int word = 0; word < WORDS; word++)
        at[word] = value * (2 * word + 1);
}

static int has(const page at, uint64_t value) {
    uint64_t wrong = 0;
    for (int word = 0; word < WORDS; word++)
        wrong |= at[word] ^ value * (2 * word + 1);
    return !wrong;
}

static page *marked(size_t pages) {
    page *at = map(pages);
    for (size_t index = 0; index < pages; index++)
        mark(at[index], index + 1);
    return at;
}

static void verify(page *at, size_t pages) {
    for (size_t index = 0; index < pages; index++)
        CHECK(has(at[index], index + 1));
}

static size_t absent(page *at, size_t pages) {
    unsigned char present[MOST];
    size_t count = 0;
    CHECK(!mincore(at, pages * PAGE, present));
    while (pages--)
        count += !(present[pages] & 1);
    return count;
}

static void await_cold(page *at, size_t pages) {
    while (absent(at, pages) < pages)
        usleep(1000);
}

static void pause_at(const char *line) {
    sigset_t wanted;
    sigemptyset(&wanted), sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    printf("%s %d\n", line, getpid()), fflush(stdout);
    CHECK(!sigwait(&wanted, &(int){0}));
}

static void succeed(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

/* Each thing that a program does to its memory, done to pages that are cold. */
static void calls(void) {
    page *sent = marked(MIB), *filled = marked(MIB), *forked = marked(MIB), *moved = marked(MIB);
    page *discarded = marked(MIB), *replaced = marked(MIB), *wiped = marked(MIB), *sealed = marked(MIB);
    page *all[] = {sent, filled, forked, moved, discarded, replaced, wiped, sealed};
    for (size_t index = 0; index < sizeof all / sizeof *all; index++)
        await_cold(all[index], MIB);
    CHECK(wait(NULL) < 0 && errno == ECHILD);
    for (int fd = 0; fd < 64; fd++) {
        char path[32], target[64] = "";
        sprintf(path, "/proc/self/fd/%d", fd);
        CHECK(readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "userfaultfd"));
    }

    int file = memfd_create("tiered", 0);
    CHECK(write(file, sent, MIB * PAGE) == MIB * PAGE && pread(file, filled[1], PAGE, 8 * PAGE) == PAGE);
    CHECK(has(filled[0], 1) && has(filled[1], 9) && has(filled[2], 3));

    page *room = map(3 * MIB);
    moved = mremap(moved, MIB * PAGE, 2 * MIB * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, room + 3);
    CHECK(moved == room + 3 && has(moved[MIB], 0));
    verify(moved, MIB);

    CHECK(!madvise(discarded + 1, 100 * PAGE, MADV_DONTNEED));
    CHECK(has(discarded[0], 1) && has(discarded[1], 0) && has(discarded[100], 0) && has(discarded[101], 102));
    CHECK(mmap(replaced, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == replaced);
    CHECK(has(replaced[0], 0) && has(replaced[1], 2));
    CHECK(!mprotect(sealed, 100 * PAGE, PROT_READ));
    verify(sealed, MIB);

    CHECK(!madvise(wiped, MIB * PAGE, MADV_WIPEONFORK));
    int order[2];
    CHECK(!pipe(order));
    pid_t child = fork();
    if (!child) {
        CHECK(read(order[0], &(char){0}, 1) == 1 && has(wiped[7], 0));
        pid_t grandchild = fork();
        verify(forked, MIB);
        if (grandchild)
            succeed(grandchild);
        _exit(0);
    }
    mark(forked[5], 99);
    CHECK(write(order[1], "", 1) == 1);
    succeed(child);
    verify(wiped, MIB);
    /* What was shared with a child can leave again. */
    await_cold(moved, MIB);
    CHECK(has(forked[5], 99));
}

/* A READ from a cold region into another. */
static void verbs(void) {
    page *from = marked(MIB), *to = marked(MIB);
    struct ibv_context *device = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *domain = ibv_alloc_pd(device);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
    struct ibv_mr *source = ibv_reg_mr(domain, from, MIB * PAGE, access);
    struct ibv_mr *sink = ibv_reg_mr(domain, to, MIB * PAGE, access);
    struct ibv_cq *queue = ibv_create_cq(device, 4, NULL, NULL, 0);
    struct ibv_qp *pair = ibv_create_qp(domain, &(struct ibv_qp_init_attr){
        .send_cq = queue, .recv_cq = queue, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1});
    struct ibv_port_attr port;
    CHECK(source && sink && pair && !ibv_query_port(device, 1, &port));
    struct ibv_qp_attr state = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = access, .path_mtu = IBV_MTU_4096,
        .dest_qp_num = pair->qp_num, .ah_attr = {.dlid = port.lid, .port_num = 1},
        .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 20, .retry_cnt = 7};
    CHECK(!ibv_modify_qp(pair, &state, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    state.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(pair, &state, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                       IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    state.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(pair, &state, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
    for (int len = PAGE; len < MIB * PAGE; len *= 128) {
        await_cold(from, MIB), await_cold(to, MIB);
        struct ibv_send_wr *bad, request = {
            .sg_list = &(struct ibv_sge){(uintptr_t)to[1], len, sink->lkey}, .num_sge = 1,
            .opcode = IBV_WR_RDMA_READ, .wr.rdma = {(uintptr_t)from[9], source->rkey}};
        struct ibv_wc done;
        CHECK(!ibv_post_send(pair, &request, &bad));
        while (!ibv_poll_cq(queue, 1, &done))
            ;
        int last = len / PAGE;
        CHECK(done.status == IBV_WC_SUCCESS && has(to[last], last + 9) && has(to[last + 1], last + 2));
    }
}

/* Uses one quarter until the rest has left, and then another. */
static void moving(void) {
    enum { PART = 2 * MIB };
    page *at = marked(4 * PART);
    for (int hot = 0; hot < 4; hot += 3) {
        page *used = at + hot * PART, *rest = hot ? at : at + PART;
        for (int is_settled = 0; !is_settled; usleep(500)) {
            /* Whatever was evicted of the hot part since the last round shows here. */
            is_settled = absent(rest, 3 * PART) >= 3 * PART * 9 / 10 && absent(used, PART) <= PART / 10;
            for (int index = 0; index < PART; index++)
                CHECK(used[index][0] == (uint64_t)(hot * PART + index + 1));
        }
    }
    verify(at, 4 * PART);
    pause_at("followed");
}

enum { THREADS = 3, AREAS = 4, LONGEST = 300, ROUNDS = 10, STEPS = 60 };

struct area {
    page *at;
    size_t pages;
    uint64_t model[LONGEST];
};

static void *verify_area(void *given) {
    struct area *area = given;
    for (size_t index = 0; index < area->pages; index++)
        CHECK(has(area->at[index], area->model[index]));
    return NULL;
}

static void step(struct area *area, unsigned *seed, int file) {
    size_t first = rand_r(seed) % area->pages, count = 1 + rand_r(seed) % (area->pages - first);
    size_t pages = 1 + rand_r(seed) % LONGEST;
    pthread_t thread;
    switch (rand_r(seed) % 16) {
    case 0:
        CHECK(!munmap(area->at, area->pages * PAGE));
        *area = (struct area){map(pages), pages, {0}};
        break;
    case 1:
    case 2:
        CHECK((area->at = mremap(area->at, area->pages * PAGE, pages * PAGE, MREMAP_MAYMOVE)) != MAP_FAILED);
        while (area->pages < pages)
            area->model[area->pages++] = 0;
        area->pages = pages;
        break;
    case 3:
        CHECK(!madvise(area->at + first, count * PAGE, MADV_DONTNEED));
        memset(area->model + first, 0, count * sizeof *area->model);
        break;
    case 4:
        CHECK(pwrite(file, area->at[first], PAGE, 0) == PAGE && pread(file, area->at[count - 1], PAGE, 0) == PAGE);
        area->model[count - 1] = area->model[first];
        break;
    case 5:
        if (pages % 8 == 0) {
            pid_t child = fork();
            if (!child)
                verify_area(area), _exit(0);
            mark(area->at[first], area->model[first] = rand_r(seed));
            succeed(child);
        }
        break;
    case 6:
        CHECK(!pthread_create(&thread, NULL, verify_area, area) && !pthread_join(thread, NULL));
        break;
    case 7 ... 10:
        for (size_t index = first; index < first + count; index++)
            mark(area->at[index], area->model[index] = rand_r(seed));
        break;
    default:
        CHECK(has(area->at[first], area->model[first]));
    }
}

/* Every round begins with pages in the cold tier. */
static void *stress(void *given) {
    unsigned seed = (uintptr_t)given;
    struct area *areas = calloc(AREAS, sizeof *areas);
    int file = memfd_create("tiered", 0);
    page *block = malloc(64 * PAGE);
    for (int index = 0; index < 64; index++)
        mark(block[index], index + 1);
    for (int index = 0; index < AREAS; index++)
        areas[index] = (struct area){map(LONGEST), LONGEST, {0}};
    for (int round = 0; round < ROUNDS; round++) {
        page *canary = marked(8);
        await_cold(canary, 8);
        for (int count = 0; count < STEPS; count++) {
            step(&areas[rand_r(&seed) % AREAS], &seed, file);
            if (count % 20 == 0)
                CHECK((block = realloc(block, (64 + rand_r(&seed) % LONGEST) * PAGE)));
        }
        verify(block, 64);
        verify(canary, 8);
        CHECK(!munmap(canary, 8 * PAGE));
    }
    for (int index = 0; index < AREAS; index++)
        verify_area(&areas[index]);
    return NULL;
}

static void beside_a_stopped_child(void) {
    int status;
    pid_t child = fork();
    CHECK(child || execl("/proc/self/exe", "tiered", "stopping", NULL) == 0);
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    await_cold(marked(32 * MIB), 32 * MIB);
    CHECK(!kill(child, SIGCONT));
    succeed(child);
}

int main(int argc, char **argv) {
    const char *name = argv[1];
    if (!strcmp(name, "calls")) {
        calls();
    } else if (!strcmp(name, "verbs")) {
        verbs();
    } else if (!strcmp(name, "moving")) {
        moving();
    } else if (!strcmp(name, "stress") && argc == 3) {
        pthread_t threads[THREADS];
        for (long index = 0; index < THREADS; index++)
            CHECK(!pthread_create(&threads[index], NULL, stress, (void *)(atol(argv[2]) * THREADS + index)));
        for (int index = 0; index < THREADS; index++)
            CHECK(!pthread_join(threads[index], NULL));
    } else if (!strcmp(name, "stopping")) {
        page *at = marked(32 * MIB);
        /* It stops while its pages are leaving. */
        while (absent(at, 32 * MIB) < MIB)
            ;
        raise(SIGSTOP);
        verify(at, 32 * MIB);
    } else if (!strcmp(name, "stopped")) {
        beside_a_stopped_child();
    } else if (!strcmp(name, "orphan")) {
        page *at = marked(MIB);
        await_cold(at, MIB);
        if (fork())
            pause();
        pause_at("forked");
        verify(at, MIB);
    } else {
        CHECK(!strcmp(name, "hold"));
        page *at = marked(16 * MIB);
        pause_at("filled");
        verify(at, 16 * MIB);
    }
    puts("verified");
    return 0;
}
