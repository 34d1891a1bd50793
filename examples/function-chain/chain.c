/* A chain of short-lived functions, each a process of its own, that pass a payload along.
 *
 *   cordage sdk ~/.local
 *   cc -o chain chain.c $(PKG_CONFIG_PATH=~/.local/lib/pkgconfig pkg-config --cflags --libs
 * cordage) cordage run -- ./chain FUNCTIONS BYTES
 *
 * A function binds a port, takes one payload, adds one to each byte, connects to the next port,
 * sends the payload on and exits. The last port is the driver's, which checks the result. */
#include <cordage/connect.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SMALL = 4096, PATIENCE_MS = 60000 };

extern char **environ;

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *bound;
static struct ibv_mr *small;

static void require(int condition, const char *complaint) {
    if (!condition) {
        fprintf(stderr, "chain: %s\n", complaint);
        exit(1);
    }
}

static void check(int error) { require(!error, cordage_error()); }

static struct ibv_mr *allocate(size_t bytes) {
    void *memory = malloc(bytes + 1);
    struct ibv_mr *mr = memory ? ibv_reg_mr(pd, memory, bytes, IBV_ACCESS_LOCAL_WRITE) : NULL;
    require(mr != NULL, "out of memory");
    return mr;
}

static struct ibv_sge piece(struct ibv_mr *mr, uint32_t bytes) {
    return (struct ibv_sge){(uintptr_t)mr->addr, bytes, mr->lkey};
}

/* Opens the device and binds any port, with one small receive. */
static uint16_t start(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
    require(context != NULL, "there is no device; start it with `cordage run`");
    require((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 1, NULL, NULL, 0)),
            "out of memory");
    uint16_t port = 0;
    check(cordage_bind(pd, &port, NULL, SMALL, &bound));
    struct ibv_sge sge = piece(small = allocate(SMALL), SMALL);
    struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1}, *bad;
    require(!ibv_post_recv(bound, &receive, &bad), "cannot post a receive");
    return port;
}

/* Waits for a payload of any size. */
static struct ibv_sge take(void) {
    struct ibv_mr *mr = small;
    struct cordage_event event;
    check(cordage_pop(bound, &event, PATIENCE_MS));
    if (event.type == CORDAGE_LARGE) {
        struct ibv_sge sge = piece(mr = allocate(event.wc.byte_len), event.wc.byte_len);
        check(cordage_fetch(event.qp, 0, &sge, 1));
        check(cordage_pop(bound, &event, PATIENCE_MS));
    }
    require(event.type == CORDAGE_MESSAGE, "the sender has gone");
    return piece(mr, event.wc.byte_len);
}

/* Connects, sends, and waits until the payload has been taken. */
static void pass(uint16_t port, struct ibv_sge payload) {
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap.max_send_wr = 1, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    struct ibv_qp *qp;
    check(cordage_connect(pd, NULL, port, &init, &qp));
    struct ibv_send_wr send = {.sg_list = &payload, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    require(!ibv_post_send(qp, &send, &bad), "cannot post a send");
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 0)
        ;
    require(wc.status == IBV_WC_SUCCESS, "the next function has gone");
}

static int function(uint16_t next) {
    printf("%u\n", start());
    fflush(stdout);
    struct ibv_sge payload = take();
    for (uint32_t at = 0; at < payload.length; at++)
        ((uint8_t *)payload.addr)[at]++;
    pass(next, payload);
    return 0;
}

/* Starts a function that will send to `next`, and returns its port. */
static uint16_t spawn(char *program, uint16_t next) {
    char text[8] = "", *arguments[] = {program, "--function", text, NULL};
    int ends[2];
    pid_t pid;
    posix_spawn_file_actions_t actions;
    snprintf(text, sizeof text, "%u", next);
    require(!pipe(ends) && !posix_spawn_file_actions_init(&actions) &&
                !posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) &&
                !posix_spawn(&pid, "/proc/self/exe", &actions, NULL, arguments, environ),
            "cannot start a function");
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    memset(text, 0, sizeof text);
    require(read(ends[0], text, sizeof text - 1) > 0, "a function has failed");
    close(ends[0]);
    return atoi(text);
}

static long number(const char *text, long least, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    require(*text && !*end && least <= value && value <= most,
            "there are 1 to 500 functions, and up to 1073741824 bytes");
    return value;
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv) {
    require(argc == 3, "usage: chain FUNCTIONS BYTES");
    if (!strcmp(argv[1], "--function"))
        return function(atoi(argv[2]));
    long functions = number(argv[1], 1, 500), bytes = number(argv[2], 0, 1 << 30);
    uint16_t port = start();
    for (long count = 0; count < functions; count++)
        port = spawn(argv[0], port);
    struct ibv_sge payload = piece(allocate(bytes), bytes);
    for (long at = 0; at < bytes; at++)
        ((uint8_t *)payload.addr)[at] = at % 251;

    double began = microseconds();
    pass(port, payload);
    payload = take();
    double took = microseconds() - began;

    require(payload.length == bytes, "the payload's length has changed");
    for (long at = 0; at < bytes; at++)
        require(((uint8_t *)payload.addr)[at] == (uint8_t)(at % 251 + functions),
                "a byte is wrong");
    for (int status; wait(&status) > 0;)
        require(status == 0, "a function has failed");
    printf("%ld bytes passed through %ld functions in %.0f us\n", bytes, functions, took);
    return 0;
}
