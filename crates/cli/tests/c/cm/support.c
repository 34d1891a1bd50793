#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "cm.h"

enum { MAX_CASES = 64, GRH = 40, BUFFER = 64 };

char **addresses;

static struct {
    const char *name;
    void (*run)(void);
} cases[MAX_CASES];
static int case_count;

void enrol(const char *name, void (*run)(void)) {
    CHECK(case_count < MAX_CASES);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

int main(int argc, char **argv) {
    addresses = argv + 2;
    for (int i = 0; argc > 2 && i < case_count; i++) {
        if (!strcmp(argv[1], cases[i].name)) {
            cases[i].run();
            return 0;
        }
    }
    fprintf(stderr, "usage: %s CASE ADDRESS...\n", argv[0]);
    return 2;
}

void equal(long found, long wanted, const char *what, const char *file, int line) {
    if (found != wanted) {
        fprintf(stderr, "%s:%d: %s is %ld, not %ld (errno: %m)\n", file, line, what, found, wanted);
        exit(1);
    }
}

struct event next(struct rdma_event_channel *channel, enum rdma_cm_event_type kind,
                  const char *file, int line) {
    struct rdma_cm_event *got;
    struct event copy;

    /* An earlier connection may leave timewait at any moment. */
    do {
        equal(rdma_get_cm_event(channel, &got), 0, "rdma_get_cm_event", file, line);
        copy = (struct event){.cm = *got};
        if (got->param.conn.private_data_len)
            memcpy(copy.data, got->param.conn.private_data, got->param.conn.private_data_len);
        OK(rdma_ack_cm_event(got));
    } while (copy.cm.event == RDMA_CM_EVENT_TIMEWAIT_EXIT && kind != copy.cm.event);
    if (copy.cm.event != kind) {
        fprintf(stderr, "%s:%d: %s (status %d), not %s\n", file, line,
                rdma_event_str(copy.cm.event), copy.cm.status, rdma_event_str(kind));
        exit(1);
    }
    return copy;
}

struct peer start(void (*run)(struct peer)) {
    int ends[2];

    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t pid = fork();
    CHECK(pid >= 0);
    OK(close(ends[!pid]));
    if (pid)
        return (struct peer){pid, ends[1]};
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    run((struct peer){getppid(), ends[0]});
    exit(0);
}

void finish(struct peer peer) {
    int status;

    EQUAL(waitpid(peer.pid, &status, 0), peer.pid);
    OK(status);
}

void tell(struct peer peer, int value) {
    EQUAL(write(peer.socket, &value, sizeof value), sizeof value);
}

int hear(struct peer peer) {
    int value;

    EQUAL(read(peer.socket, &value, sizeof value), sizeof value);
    return value;
}

struct sockaddr *address(const char *text, int port) {
    static struct sockaddr_in6 recent[4];
    static unsigned turn;
    struct sockaddr_in6 *six = memset(&recent[turn++ % 4], 0, sizeof *six);
    struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = htons(port)};

    if (inet_pton(AF_INET, text, &four.sin_addr))
        return memcpy(six, &four, sizeof four);
    six->sin6_family = AF_INET6;
    six->sin6_port = htons(port);
    CHECK(inet_pton(AF_INET6, text, &six->sin6_addr));
    return (struct sockaddr *)six;
}

bool same_host(struct sockaddr *found, const char *text) {
    char name[NI_MAXHOST];

    OK(getnameinfo(found, sizeof(struct sockaddr_in6), name, sizeof name, NULL, 0, NI_NUMERICHOST));
    return !strcmp(name, text);
}

int port_of(struct rdma_cm_id *id) { return ntohs(rdma_get_src_port(id)); }

bool readable(struct rdma_event_channel *channel, int milliseconds) {
    return poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, milliseconds) == 1;
}

void set_flag(struct rdma_cm_id *id, int option, int value) {
    OK(rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value));
}

struct rdma_event_channel *new_channel(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();

    CHECK(channel);
    return channel;
}

struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id;

    OK(rdma_create_id(channel, &id, NULL, space));
    return id;
}

struct rdma_cm_id *listening(struct rdma_event_channel *channel, enum rdma_port_space space,
                             const char *text, int backlog) {
    struct rdma_cm_id *id = new_id(channel, space);

    OK(rdma_bind_addr(id, address(text, 0)));
    OK(rdma_listen(id, backlog));
    CHECK(port_of(id));
    return id;
}

struct rdma_cm_id *routed(struct rdma_event_channel *channel, enum rdma_port_space space,
                          const char *text, int port) {
    struct rdma_cm_id *id = new_id(channel, space);

    OK(rdma_resolve_addr(id, NULL, address(text, port), 2000));
    EQUAL(NEXT(channel, ADDR_RESOLVED).cm.id, id);
    OK(rdma_resolve_route(id, 2000));
    EQUAL(NEXT(channel, ROUTE_RESOLVED).cm.id, id);
    return id;
}

struct rdma_cm_id *connected(struct rdma_event_channel *channel, const char *text, int port) {
    struct rdma_cm_id *id = routed(channel, RDMA_PS_TCP, text, port);

    equip(id);
    OK(rdma_connect(id, NULL));
    EQUAL(NEXT(channel, ESTABLISHED).cm.id, id);
    return id;
}

struct rdma_cm_id *accepted(struct rdma_event_channel *channel) {
    struct rdma_cm_id *id = NEXT(channel, CONNECT_REQUEST).cm.id;

    equip(id);
    OK(rdma_accept(id, NULL));
    EQUAL(NEXT(channel, ESTABLISHED).cm.id, id);
    return id;
}

void equip(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr attr = {
        .qp_type = id->qp_type, .cap = {4, 4, 1, 1, 16}, .sq_sig_all = 1};

    OK(rdma_create_qp(id, NULL, &attr));
    struct ibv_mr *mr = id->context = rdma_reg_msgs(id, calloc(1, BUFFER), BUFFER);
    CHECK(mr);
    OK(rdma_post_recv(id, NULL, mr->addr, BUFFER, mr));
}

void destroy(struct rdma_cm_id *id) {
    if (id->qp) {
        struct ibv_mr *mr = id->context;
        void *buffer = mr->addr;

        rdma_destroy_qp(id);
        OK(rdma_dereg_mr(mr));
        free(buffer);
    }
    OK(rdma_destroy_id(id));
}

void send_number(struct rdma_cm_id *id, int number, struct rdma_ud_param *to) {
    struct ibv_sge piece = {(uintptr_t)&number, sizeof number, 0};
    struct ibv_send_wr *bad,
        wr = {
            .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE};
    struct ibv_wc wc;

    if (to) {
        CHECK(wr.wr.ud.ah = ibv_create_ah(id->pd, &to->ah_attr));
        wr.wr.ud.remote_qpn = to->qp_num;
        wr.wr.ud.remote_qkey = to->qkey;
    }
    OK(ibv_post_send(id->qp, &wr, &bad));
    EQUAL(rdma_get_send_comp(id, &wc), 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    if (to)
        OK(ibv_destroy_ah(wr.wr.ud.ah));
}

int receive_number(struct rdma_cm_id *id) {
    struct ibv_mr *mr = id->context;
    int skip = id->qp_type == IBV_QPT_UD ? GRH : 0, number;
    struct ibv_wc wc;

    EQUAL(rdma_get_recv_comp(id, &wc), 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    EQUAL(wc.byte_len, skip + sizeof number);
    memcpy(&number, (char *)mr->addr + skip, sizeof number);
    OK(rdma_post_recv(id, NULL, mr->addr, BUFFER, mr));
    return number;
}
