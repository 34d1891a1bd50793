/* Posting requests and waiting for what comes of them. */
#include <sched.h>

#include "harness.h"

struct ibv_send_wr request(enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge *sge,
                           struct remote remote) {
    struct ibv_send_wr wr = {
        .wr_id = id,
        .sg_list = sge,
        .num_sge = sge != NULL,
        .opcode = opcode,
        .send_flags = IBV_SEND_SIGNALED,
    };
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        wr.wr.atomic.remote_addr = remote.address;
        wr.wr.atomic.rkey = remote.key;
        wr.wr.atomic.compare_add = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    } else {
        wr.wr.rdma.remote_addr = remote.address;
        wr.wr.rdma.rkey = remote.key;
    }
    return wr;
}

/* Soft-RoCE leaves `bad_wr` unset when the state is wrong. */
int try_post(struct ibv_qp *qp, struct ibv_send_wr wr) {
    struct ibv_send_wr *bad = NULL;
    int error = ibv_post_send(qp, &wr, &bad);
    CHECK(!error || bad == &wr || !on_cordage);
    return error;
}

int try_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge *sges, int count) {
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = sges, .num_sge = count}, *bad = NULL;
    int error = qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad);
    CHECK(!error || bad == &wr || !on_cordage);
    return error;
}

void post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge sge,
          struct remote remote) {
    OK(try_post(qp, request(opcode, id, &sge, remote)));
}

void post_send(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge) {
    post(qp, IBV_WR_SEND, id, sge, (struct remote){0});
}

void post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge) {
    OK(try_receive(qp, id, &sge, 1));
}

static bool poll_for(struct ibv_cq *cq, double seconds, struct ibv_wc *wc) {
    for (double end = now() + seconds;; sched_yield()) {
        bool late = now() > end;
        int count = ibv_poll_cq(cq, 1, wc);
        CHECK(count >= 0);
        if (count || late)
            return count;
    }
}

#define PATIENCE_SECONDS 40

struct ibv_wc next_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    CHECK(poll_for(cq, PATIENCE_SECONDS, &wc));
    return wc;
}

bool stays_empty(struct ibv_cq *cq, double seconds) {
    struct ibv_wc wc;
    return !poll_for(cq, seconds, &wc);
}

struct ibv_wc expect_at(const char *file, int line, struct ibv_qp *qp, uint64_t id,
                        enum ibv_wc_status status) {
    struct ibv_wc wc;
    if (!poll_for(qp->send_cq, PATIENCE_SECONDS, &wc))
        fail_at(file, line, "request %lu did not complete", id);
    if (wc.wr_id != id || wc.status != status || wc.qp_num != qp->qp_num)
        fail_at(file, line, "expected request %lu of QP %u with '%s', got %lu of QP %u with '%s'",
                id, qp->qp_num, ibv_wc_status_str(status), wc.wr_id, wc.qp_num,
                ibv_wc_status_str(wc.status));
    return wc;
}

struct ibv_async_event expect_event(enum ibv_event_type type) {
    struct ibv_async_event event;
    if (!is_readable(context->async_fd, PATIENCE_SECONDS * 1000))
        FAIL("no event '%s'", ibv_event_type_str(type));
    OK(ibv_get_async_event(context, &event));
    ibv_ack_async_event(&event);
    EQUAL(event.event_type, type);
    return event;
}

void warm_up(void) {
    step("warming up");
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(32 * KIB);
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < DEPTH; i++)
            post_receive(qp, 0, piece(region, 0, 16 * KIB));
        barrier();
        for (int i = 0; i < DEPTH; i++)
            post_send(qp, 0, piece(region, 16 * KIB, i % 4 ? 8 : 16 * KIB));
        for (int i = 0; i < 2 * DEPTH; i++)
            DONE(qp, 0);
    }
    barrier();
    destroy_qp(qp);
    OK(ibv_dereg_mr(region.mr));
    step("%s", "");
}
