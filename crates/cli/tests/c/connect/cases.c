/* The C API, between processes. The first argument names a case. */
#include <cordage/connect.h>
#include <cordage/memory.h>
#include <errno.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                          \
    ((condition) ? (void)0                                                                        \
                 : (fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, cordage_error()), \
                    exit(1)))

enum { PORT = 7000, SIZE = 4096, LARGE = 1 << 20, PATIENCE_MS = 50000 };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static char memory[2 * LARGE];

static void open_device(void) {
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    CHECK(context && (pd = ibv_alloc_pd(context)));
    CHECK((cq = ibv_create_cq(context, 64, NULL, NULL, 0)));
    CHECK((mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE)));
}

static struct ibv_qp_init_attr *wanted(void) {
    static struct ibv_qp_init_attr init;
    init = (struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .cap = {8, 8, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    return &init;
}

static struct ibv_sge piece(size_t at, uint32_t length) {
    return (struct ibv_sge){(uintptr_t)memory + at, length, mr->lkey};
}

static int receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge) {
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad;
    return ibv_post_recv(qp, &wr, &bad);
}

static int post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_sge sge, uint32_t rkey) {
    struct ibv_send_wr *bad, wr = {.sg_list = &sge,
                                   .num_sge = 1,
                                   .opcode = opcode,
                                   .send_flags = IBV_SEND_SIGNALED,
                                   .wr.rdma.rkey = rkey};
    return ibv_post_send(qp, &wr, &bad);
}

static struct ibv_wc next(void) {
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 0)
        ;
    return wc;
}

static struct cordage_event expect(struct ibv_qp *bound, enum cordage_event_type type) {
    struct cordage_event event;
    CHECK(!cordage_pop(bound, &event, PATIENCE_MS) && event.type == type);
    return event;
}

static struct ibv_qp *bind_port(void) {
    struct ibv_qp *bound;
    CHECK(!cordage_bind(pd, &(uint16_t){PORT}, NULL, 0, &bound));
    CHECK(!receive(bound, 1, piece(0, SIZE)));
    return bound;
}

static struct ibv_qp *call(void) {
    struct ibv_qp *qp;
    CHECK(!cordage_connect(pd, NULL, PORT, wanted(), &qp) && qp->state == IBV_QPS_RTS);
    return qp;
}

/* Runs `role` in a child with a device of its own. */
static pid_t start(void (*role)(void)) {
    pid_t child = fork();
    if (child == 0) {
        alarm(100);
        open_device();
        role();
        _exit(0);
    }
    return child;
}

static void finish(pid_t child, int expected) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == expected);
}

static void asker(void) {
    struct ibv_qp *qp = call();
    memcpy(memory, "ping", 4);
    CHECK(!receive(qp, 2, piece(SIZE, SIZE)) && !post(qp, IBV_WR_SEND, piece(0, 4), 0));
    CHECK(next().status == IBV_WC_SUCCESS);
    struct ibv_wc wc = next();
    CHECK(wc.wr_id == 2 && wc.qp_num == qp->qp_num && !memcmp(memory + SIZE, "pong", 4));
    memset(memory, 'x', LARGE);
    CHECK(!post(qp, IBV_WR_SEND, piece(0, LARGE), 0) && next().status == IBV_WC_SUCCESS);
    CHECK(!ibv_destroy_qp(qp));
}

static void conversation(void) {
    struct ibv_qp *bound = bind_port();
    struct pollfd ready = {.events = POLLIN};
    CHECK(!cordage_arm(bound, &ready.fd) && poll(&ready, 1, 0) == 0);
    pid_t child = start(asker);
    CHECK(poll(&ready, 1, PATIENCE_MS) == 1);

    struct cordage_event first = expect(bound, CORDAGE_MESSAGE);
    CHECK(first.wc.wr_id == 1 && first.wc.byte_len == 4 && !memcmp(memory, "ping", 4));
    struct cordage_identity who;
    CHECK(!cordage_identify(first.qp, &who) && who.pid == child && who.uid == geteuid());
    printf("tenant %s\n", who.tenant ? who.tenant : "none");
    memcpy(memory, "pong", 4);
    CHECK(!post(first.qp, IBV_WR_SEND, piece(0, 4), 0));

    /* The reply's acknowledgement and the next message may come in either order. */
    struct cordage_event events[2];
    for (int index = 0; index < 2; index++)
        CHECK(!cordage_pop(bound, &events[index], PATIENCE_MS) && events[index].qp == first.qp);
    int large = events[1].type == CORDAGE_LARGE;
    CHECK(events[large].wc.byte_len == LARGE && events[!large].type == CORDAGE_COMPLETED);
    struct ibv_sge sge = piece(LARGE, LARGE - 1);
    CHECK(cordage_fetch(first.qp, 3, &sge, 1) == EMSGSIZE);
    sge.length++;
    CHECK(!cordage_fetch(first.qp, 3, &sge, 1) && expect(bound, CORDAGE_MESSAGE).wc.wr_id == 3);
    CHECK(memory[LARGE] == 'x' && !memcmp(memory + LARGE, memory + LARGE + 1, LARGE - 1));
    CHECK(expect(bound, CORDAGE_CLOSED).qp == first.qp && !ibv_destroy_qp(first.qp));
    finish(child, 0);
    CHECK(!ibv_destroy_qp(bound) && !ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd));
}

static void greet_and_linger(void) {
    CHECK(!post(call(), IBV_WR_SEND, piece(0, 1), 0));
    pause();
}

static void killed_caller(void) {
    struct ibv_qp *bound = bind_port();
    pid_t child = start(greet_and_linger);
    struct ibv_qp *reply = expect(bound, CORDAGE_MESSAGE).qp;
    kill(child, SIGKILL);
    CHECK(expect(bound, CORDAGE_CLOSED).qp == reply);
    finish(child, SIGKILL);
}

static void serve_and_stop(void) {
    struct cordage_publication *publication;
    memcpy(memory, "published", 9);
    CHECK(!cordage_publish(mr, "table", IBV_ACCESS_REMOTE_READ, &publication));
    bind_port();
    pause();
}

static void killed_server(void) {
    pid_t child = start(serve_and_stop);
    struct ibv_qp *waiting;
    while (cordage_connect(pd, "localhost", PORT, wanted(), &waiting))
        CHECK(errno == ECONNREFUSED && !usleep(1000));
    struct ibv_qp *unused = call();
    struct cordage_region region;
    CHECK(!cordage_look_up(pd, "", "table", wanted(), &region) && region.length == sizeof memory);
    CHECK(!post(region.qp, IBV_WR_RDMA_READ, piece(0, 9), region.rkey));
    CHECK(next().status == IBV_WC_SUCCESS && !memcmp(memory, "published", 9));
    CHECK(!receive(waiting, 4, piece(0, SIZE)));
    kill(child, SIGKILL);
    finish(child, SIGKILL);
    struct ibv_wc wc = next();
    CHECK(wc.wr_id == 4 && wc.status == IBV_WC_WR_FLUSH_ERR);

    /* Its port and its name are free, and what was connected to it does not reach their next owner.
     */
    CHECK(cordage_connect(pd, NULL, PORT, wanted(), &waiting) == ECONNREFUSED);
    struct cordage_publication *publication;
    CHECK(!cordage_publish(mr, "table", IBV_ACCESS_REMOTE_READ, &publication));
    struct ibv_qp *bound = bind_port();
    CHECK(!post(unused, IBV_WR_SEND, piece(0, 1), 0) && next().status == IBV_WC_WR_FLUSH_ERR);
    CHECK(!post(region.qp, IBV_WR_RDMA_READ, piece(0, 9), region.rkey) && next().status);
    CHECK(cordage_pop(bound, &(struct cordage_event){0}, 0) == EAGAIN);
}

static void mistakes(void) {
    struct ibv_qp *qp, *bound;
    struct cordage_event event;
    struct cordage_publication *publication;
    struct cordage_region region;
    CHECK(cordage_connect(pd, NULL, PORT, wanted(), &qp) == ECONNREFUSED && errno == ECONNREFUSED);
    CHECK(!strcmp(cordage_error(), "nobody has bound port 7000 on this host"));
    CHECK(cordage_connect(NULL, NULL, PORT, wanted(), &qp) == EINVAL);
    CHECK(strstr(cordage_error(), "Invalid argument"));
    CHECK(cordage_bind(pd, &(uint16_t){0}, NULL, 255, &bound) == EINVAL);
    bound = bind_port();
    CHECK(cordage_bind(pd, &(uint16_t){PORT}, NULL, 0, &qp) == EADDRINUSE);
    CHECK(receive(bound, 0, piece(0, SIZE - 1)) == EINVAL);
    CHECK(post(bound, IBV_WR_SEND, piece(0, 1), 0) == EINVAL);
    CHECK(cordage_pop(bound, &event, 1) == EAGAIN && cordage_pop(call(), &event, 0) == EINVAL);
    struct ibv_qp_init_attr *datagram = wanted();
    datagram->qp_type = IBV_QPT_UD;
    CHECK(cordage_connect(pd, NULL, PORT, datagram, &qp) == EINVAL);

    CHECK(cordage_look_up(pd, NULL, "table", wanted(), &region) == ENOENT);
    CHECK(cordage_publish(mr, NULL, IBV_ACCESS_REMOTE_READ, &publication) == EINVAL);
    CHECK(!cordage_publish(mr, "table", IBV_ACCESS_REMOTE_READ, &publication));
    CHECK(ibv_dereg_mr(mr) == EBUSY && !cordage_withdraw(publication) && !ibv_dereg_mr(mr));
}

/* No other way reaches a stopped process with this much. */
static void allocated(void) {
    const unsigned remote = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    struct ibv_mr *own;
    struct cordage_publication *publication;
    struct cordage_region region;
    CHECK(cordage_alloc_mr(pd, SIZE_MAX / 4, 0, &own) == ENOMEM);
    CHECK(cordage_alloc_mr(pd, SIZE, remote, &own) == EINVAL && strstr(cordage_error(), "local"));
    CHECK(cordage_alloc_mr(pd, SIZE, 0, NULL) == EINVAL);

    int status, ready[2];
    CHECK(!pipe(ready));
    pid_t child = fork();
    if (child == 0) {
        open_device();
        CHECK(!cordage_alloc_mr(pd, LARGE, IBV_ACCESS_LOCAL_WRITE | remote, &own));
        char *bytes = own->addr;
        CHECK(own->length == LARGE && (uintptr_t)bytes % 4096 == 0 && !bytes[LARGE - 1]);
        CHECK(!cordage_publish(own, "table", remote, &publication) && write(ready[1], "", 1) == 1);
        while (((volatile char *)bytes)[LARGE - 1] != 7)
            sched_yield();
        CHECK(bytes[0] == 7 && !cordage_withdraw(publication) && !ibv_dereg_mr(own));
        CHECK(msync(bytes, 1, MS_ASYNC) < 0 && errno == ENOMEM);
        _exit(0);
    }
    CHECK(!close(ready[1]) && read(ready[0], &status, 1) == 1);
    CHECK(!cordage_look_up(pd, NULL, "table", wanted(), &region));
    /* Meeting the owner and mapping its memory close descriptors, and must not act on this. */
    CHECK(!pthread_cancel(pthread_self()));
    /* This has the owner make its end of the connection, and is too much for its mailbox. */
    CHECK(!post(region.qp, IBV_WR_RDMA_WRITE, piece(0, LARGE), region.rkey) && !next().status);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    CHECK(!kill(child, SIGSTOP) && waitpid(child, &status, WUNTRACED) == child);
    memset(memory, 7, LARGE);
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    CHECK(!post(region.qp, IBV_WR_RDMA_WRITE, piece(0, LARGE), region.rkey) && !next().status);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    CHECK(!kill(child, SIGCONT) && waitpid(child, &status, 0) == child && status == 0);
}

/* A rule fails the process's second registration. */
static void refused(void) {
    struct ibv_mr *own;
    CHECK(cordage_alloc_mr(pd, SIZE, 0, &own) == EPERM && strstr(cordage_error(), "fault rule"));
    CHECK(!cordage_alloc_mr(pd, SIZE, 0, &own));
}

/* The heap in use, which unlike resident memory does not depend on the size of pages. */
static size_t heap(void) {
    struct mallinfo2 now = mallinfo2();
    return now.uordblks + now.hblkhd;
}

static void idle(void) {
    bind_port();
    size_t before = heap();
    for (int count = 1; count <= 50000; count++) {
        call();
        if (count == 5000 || count == 50000) {
            printf("%d connections take %zu bytes\n", count, heap() - before);
            CHECK(heap() - before < count * 600u);
        }
    }
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"conversation", conversation},   {"killed_caller", killed_caller},
                 {"killed_server", killed_server}, {"mistakes", mistakes},
                 {"allocated", allocated},         {"idle", idle},
                 {"refused", refused}};
    for (size_t index = 0; argc == 2 && index < sizeof cases / sizeof *cases; index++)
        if (!strcmp(argv[1], cases[index].name)) {
            open_device();
            cases[index].run();
            return 0;
        }
    CHECK(cordage_connect(NULL, NULL, PORT, NULL, NULL) == ENODEV);
    puts(cordage_error());
    return 2;
}
