/* Requests that do not fit their queue, and completions that nobody has polled. */
#include <sched.h>

#include "differential.h"

/* A request of any kind that may be refused. One that is taken ends the episode. */
static bool post_malformed(struct ibv_qp *qp, struct ibv_qp_cap cap) {
    static struct ibv_sge list[64];
    static char bytes[8 * KIB];
    struct ibv_sge large = {(uintptr_t)bytes, cap.max_inline_data + 1, 0};
    struct ibv_send_wr wr = request(IBV_WR_SEND, 0, NULL, (struct remote){0});
    CHECK(cap.max_send_sge < COUNT(list) && cap.max_recv_sge < COUNT(list));
    CHECK(large.length <= sizeof bytes);
    if (one_in(3)) {
        say("ibv_post_recv !pieces");
        return returned(try_receive(qp, 0, list, cap.max_recv_sge + 1));
    }
    if (one_in(2)) {
        say("ibv_post_send !pieces");
        wr.sg_list = list, wr.num_sge = cap.max_send_sge + 1;
    } else {
        say("ibv_post_send !inline");
        wr.sg_list = &large, wr.num_sge = 1, wr.send_flags |= IBV_SEND_INLINE;
    }
    return returned(try_post(qp, wr));
}

static void fill_queues(struct ibv_qp *qp, struct ibv_qp_cap cap) {
    struct ibv_send_wr wr = request(IBV_WR_SEND, 0, NULL, (struct remote){0});
    for (uint32_t i = 0; i < cap.max_send_wr; i++)
        OK(try_post(qp, wr));
    say("ibv_post_send past the capacity");
    returned(try_post(qp, wr));

    for (uint32_t i = 0; i < cap.max_send_wr; i++) {
        OK(try_receive(qp, 0, NULL, 0));
        OK(next_completion(qp->recv_cq).status);
    }
    int error = ENOMEM;
    for (double end = now() + (on_cordage ? 0.002 : 5); error && now() < end; sched_yield())
        error = try_post(qp, wr);
    say("ibv_post_send before the finished sends are polled");
    returned(error);
    OK(next_completion(qp->send_cq).status);
    say("ibv_post_send after one is polled");
    returned(error ? try_post(qp, wr) : 0);
}

/* Returns whether the queue pair is still there. */
static bool leave_unpolled(struct ibv_qp *qp, struct ibv_qp_cap cap) {
    struct ibv_cq *cq = qp->recv_cq;
    struct ibv_wc wc;
    void *unused;
    for (uint32_t i = 0; i < cap.max_recv_wr; i++)
        OK(try_receive(qp, 0, NULL, 0));
    say("ibv_post_recv past the capacity");
    returned(try_receive(qp, 0, NULL, 0));

    OK(ibv_req_notify_cq(cq, 0));
    move_to(qp, IBV_QPS_ERR);
    OK(ibv_get_cq_event(cq->channel, &cq, &unused));
    ibv_ack_cq_events(cq, 1);
    bool reset = one_in(2);
    if (reset)
        move_to(qp, IBV_QPS_RESET);
    else
        OK(ibv_destroy_qp(qp));
    say("ibv_poll_cq after %s with unpolled completions", reset ? "a reset" : "destruction");
    result("%d", ibv_poll_cq(cq, 1, &wc));
    return reset;
}

void queues_episode(void) {
    struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
    struct qp_options options = OPTIONS(.min_rnr_timer = 14);
    options.depth = 1 + below(20);
    struct ibv_qp_init_attr init = qp_init_attr(options);
    init.recv_cq = new_cq(channel);
    init.cap.max_send_sge = 1 + below(8);
    init.cap.max_recv_sge = 1 + below(8);
    init.cap.max_inline_data = below(300);
    struct ibv_qp *qp = MADE(ibv_create_qp(pd, &init));
    connect_qp(qp, options, address_of(qp));

    bool standing = true;
    if (post_malformed(qp, init.cap))
        move_to(qp, IBV_QPS_ERR);
    else if (one_in(2))
        fill_queues(qp, init.cap);
    else
        standing = leave_unpolled(qp, init.cap);
    if (standing)
        OK(ibv_destroy_qp(qp));
    OK(ibv_destroy_cq(init.send_cq));
    OK(ibv_destroy_cq(init.recv_cq));
    OK(ibv_destroy_comp_channel(channel));
}
