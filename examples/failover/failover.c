/*
 * usage: failover send|receive COUNT
 *
 * Sends the numbers from 1 to COUNT over one connection for each RDMA device, moving to the next
 * when one fails. The two sides find each other through files in the working directory.
 * docs/failover.md breaks it in several ways.
 */
#include <err.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_PATHS 8
#define DEPTH 256
#define NEED(condition) ((condition) ? (void)0 : err(2, "%s", #condition))

static struct path {
    const char *name;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    uint32_t key;
    long numbers[DEPTH];
} paths[MAX_PATHS];
static int path_count;

static struct address {
    uint32_t lid, qp;
} ours[MAX_PATHS], theirs[MAX_PATHS];

static void open_path(struct ibv_device *device) {
    struct path *path = &paths[path_count];
    struct ibv_context *context;
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    NEED(context = ibv_open_device(device));
    NEED(!ibv_query_port(context, 1, &port));
    NEED(pd = ibv_alloc_pd(context));
    NEED(mr = ibv_reg_mr(pd, path->numbers, sizeof path->numbers, IBV_ACCESS_LOCAL_WRITE));
    NEED(path->cq = ibv_create_cq(context, DEPTH + 1, NULL, NULL, 0));
    struct ibv_qp_init_attr init = {
        .send_cq = path->cq,
        .recv_cq = path->cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    NEED(path->qp = ibv_create_qp(pd, &init));
    path->name = ibv_get_device_name(device);
    path->key = mr->lkey;
    ours[path_count++] = (struct address){port.lid, path->qp->qp_num};
}

static void connect_path(struct ibv_qp *qp, struct address peer) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .path_mtu = IBV_MTU_1024,
        .ah_attr = {.dlid = peer.lid, .port_num = 1},
        .dest_qp_num = peer.qp,
        .min_rnr_timer = 12,
        .rnr_retry = 7,
        .timeout = 15, /* With seven retries, about a second. */
        .retry_cnt = 7,
    };
    int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    int rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int rts = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
              IBV_QP_MAX_QP_RD_ATOMIC;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | init));
    attr.qp_state = IBV_QPS_RTR;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | rtr));
    attr.qp_state = IBV_QPS_RTS;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | rts));
}

static void publish(const char *name) {
    FILE *file = fopen("draft.addresses", "w");
    NEED(file && fwrite(ours, sizeof ours, 1, file) && !fclose(file));
    NEED(!rename("draft.addresses", name));
}

static void connect_to(const char *name) {
    FILE *file;
    while (!(file = fopen(name, "r")))
        usleep(10000);
    NEED(fread(theirs, sizeof theirs, 1, file) && !fclose(file) && !unlink(name));
    for (int i = 0; i < path_count; i++)
        connect_path(paths[i].qp, theirs[i]);
}

static enum ibv_wc_status send_number(struct path *path, long number) {
    struct ibv_sge sge = {(uintptr_t)path->numbers, sizeof number, path->key};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
    struct ibv_wc wc;
    wr.send_flags = IBV_SEND_SIGNALED;
    path->numbers[0] = number;
    NEED(!ibv_post_send(path->qp, &wr, &bad));
    for (int found; (found = ibv_poll_cq(path->cq, 1, &wc)) != 1; usleep(100))
        NEED(found == 0);
    return wc.status;
}

static void send_all(long count) {
    publish("sender.addresses");
    connect_to("receiver.addresses");
    printf("sending on %s\n", paths[0].name);
    struct path *path = paths;
    for (long number = 1; number <= count; number++) {
        enum ibv_wc_status status;
        while ((status = send_number(path, number)) != IBV_WC_SUCCESS) {
            printf("%s failed at message %ld: %s\n", path->name, number, ibv_wc_status_str(status));
            if (++path == paths + path_count)
                errx(1, "no path is left");
            printf("sending on %s\n", path->name);
        }
    }
    printf("sent %ld messages\n", count);
}

static void post_receive(struct path *path, int slot) {
    struct ibv_sge sge = {(uintptr_t)&path->numbers[slot], sizeof(long), path->key};
    struct ibv_recv_wr *bad, wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1};
    NEED(!ibv_post_recv(path->qp, &wr, &bad));
}

static void receive_from(struct path *path, long *next) {
    struct ibv_wc wc;
    while (ibv_poll_cq(path->cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS) {
        long number = path->numbers[wc.wr_id];
        /* What the sender's earlier paths have delivered comes first. */
        for (struct path *earlier = paths; earlier < path; earlier++)
            receive_from(earlier, next);
        if (number > *next)
            errx(1, "message %ld is missing", *next);
        /* A send that failed may have arrived all the same. */
        if (number < *next)
            printf("message %ld came twice\n", number);
        else
            ++*next;
        post_receive(path, wc.wr_id);
    }
}

static void receive_all(long count) {
    connect_to("sender.addresses");
    for (int i = 0; i < path_count * DEPTH; i++)
        post_receive(&paths[i / DEPTH], i % DEPTH);
    publish("receiver.addresses");
    for (long next = 1; next <= count; usleep(100))
        for (int i = 0; i < path_count; i++)
            receive_from(&paths[i], &next);
    printf("received %ld messages in order\n", count);
}

int main(int argc, char **argv) {
    bool sends = argc == 3 && !strcmp(argv[1], "send");
    if (argc != 3 || !(sends || !strcmp(argv[1], "receive")))
        errx(2, "usage: failover send|receive COUNT");
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    NEED(devices);
    for (; *devices && path_count < MAX_PATHS; devices++)
        if (!strncmp(ibv_get_device_name(*devices), "cordage", 7))
            open_path(*devices);
    if (!path_count)
        errx(2, "no device; start it with `cordage run`");
    (sends ? send_all : receive_all)(atol(argv[2]));
}
