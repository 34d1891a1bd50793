/* Prints the median microseconds from the start of a connection until both ends have it.
 *
 *   cm-connect rdma|tcp COUNT PORT
 *
 * The rdma side is plain librdmacm. Both sides make a new endpoint each time, block when they wait,
 * and take the connection down while the clock is stopped. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct sockaddr_in address = {.sin_family = AF_INET};
/* The server writes here when it has a connection, and again when it has let go of it. */
static int reports[2];
static struct rdma_event_channel *channel;
static struct ibv_cq *cq;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void report(double time) { CHECK(write(reports[1], &time, sizeof time) == sizeof time); }

static double await_report(void) {
    double time;
    CHECK(read(reports[0], &time, sizeof time) == sizeof time);
    return time;
}

static struct rdma_cm_id *await(enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == type);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void add_queue_pair(struct rdma_cm_id *id) {
    CHECK(cq || (cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0)));
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .cap = {8, 8, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK(!rdma_create_qp(id, NULL, &wanted));
}

static void destroy(struct rdma_cm_id *id) {
    rdma_destroy_qp(id);
    CHECK(!rdma_destroy_id(id));
}

/* An id that is bound to the device, so that librdmacm keeps its protection domain. */
static struct rdma_cm_id *open_rdma(in_port_t port) {
    struct rdma_cm_id *id;
    struct sockaddr_in own = address;
    own.sin_port = port;
    CHECK((channel = rdma_create_event_channel()));
    CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(id, (struct sockaddr *)&own));
    return id;
}

static void serve_rdma(int count) {
    CHECK(!rdma_listen(open_rdma(address.sin_port), 16));
    while (report(0), count--) {
        struct rdma_cm_id *id = await(RDMA_CM_EVENT_CONNECT_REQUEST);
        add_queue_pair(id);
        CHECK(!rdma_accept(id, &(struct rdma_conn_param){0}));
        await(RDMA_CM_EVENT_ESTABLISHED);
        report(now());
        await(RDMA_CM_EVENT_DISCONNECTED);
        rdma_disconnect(id);
        destroy(id);
    }
}

static double connect_rdma(void) {
    struct rdma_cm_id *id;
    double start = now();
    CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 2000));
    await(RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(id, 2000));
    await(RDMA_CM_EVENT_ROUTE_RESOLVED);
    add_queue_pair(id);
    CHECK(!rdma_connect(id, &(struct rdma_conn_param){.retry_count = 7}));
    await(RDMA_CM_EVENT_ESTABLISHED);
    double ours = now(), theirs = await_report();
    CHECK(!rdma_disconnect(id));
    await(RDMA_CM_EVENT_DISCONNECTED);
    destroy(id);
    return (ours > theirs ? ours : theirs) - start;
}

static void serve_tcp(int count) {
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 16));
    while (report(0), count--) {
        int connection = accept(listener, NULL, NULL);
        report(now());
        CHECK(connection >= 0 && read(connection, &(char){0}, 1) <= 0);
        close(connection);
    }
}

static double connect_tcp(void) {
    double start = now();
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!connect(connection, (struct sockaddr *)&address, sizeof address));
    double ours = now(), theirs = await_report();
    /* A reset leaves no port in TIME_WAIT to slow the later connects. */
    setsockopt(connection, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(connection);
    return (ours > theirs ? ours : theirs) - start;
}

static int compare(const void *one, const void *other) {
    double a = *(const double *)one, b = *(const double *)other;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    CHECK(argc == 4 && !pipe(reports));
    int rdma = !strcmp(argv[1], "rdma"), count = atoi(argv[2]), status;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address.sin_port = htons(atoi(argv[3]));
    double *times = calloc(count, sizeof *times);
    CHECK(count > 0 && times);
    if (fork() == 0) {
        alarm(60);
        (rdma ? serve_rdma : serve_tcp)(count);
        return 0;
    }
    close(reports[1]);
    if (rdma)
        open_rdma(0);
    for (int round = 0; round < count; round++) {
        await_report();
        times[round] = rdma ? connect_rdma() : connect_tcp();
    }
    CHECK(wait(&status) > 0 && status == 0);
    qsort(times, count, sizeof *times, compare);
    printf("%f\n", times[count / 2]);
    return 0;
}
