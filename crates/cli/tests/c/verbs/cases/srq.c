/* Shared receive queues. */
#include "../harness/harness.h"

static struct ibv_srq *new_srq(uint32_t depth) {
    return MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {depth, 1, 0}}));
}

static struct ibv_srq_attr attributes(struct ibv_srq *srq) {
    struct ibv_srq_attr attr;
    OK(ibv_query_srq(srq, &attr));
    return attr;
}

CASE(interleaved_messages_each_take_one_receive, EVERY_PATH) {
    enum { QPS = 4, EACH_QP = 4, SIZE = 300 * KIB };
    struct qp_options options = OPTIONS(.srq = new_srq(QPS * EACH_QP), .cq = new_cq(NULL));
    struct ibv_qp *qps[QPS];
    EACH(qp, qps)
        *qp = connected(options);
    struct region region = new_region(QPS * EACH_QP * SIZE);
    for (int id = 0; id < QPS * EACH_QP; id++) {
        struct ibv_sge sge = piece(region, id * SIZE, SIZE);
        if (is_target) {
            post_receive(qps[0], id, sge);
        } else {
            fill((void *)sge.addr, SIZE, id);
            post_send(qps[id % QPS], id, sge);
        }
    }
    unsigned arrived[QPS] = {0}, used = 0;
    for (int i = 0; i < QPS * EACH_QP; i++) {
        struct ibv_wc wc = next_completion(options.cq);
        EQUAL(wc.status, IBV_WC_SUCCESS);
        used |= 1 << wc.wr_id;
        int from = 0;
        while (qps[from]->qp_num != wc.qp_num)
            CHECK(++from < QPS);
        CHECK(holds(region.bytes + wc.wr_id * SIZE, SIZE, arrived[from]++ * QPS + from));
    }
    EQUAL(used, (1 << QPS * EACH_QP) - 1);
}

CASE(an_empty_queue_is_a_receiver_not_ready, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS(.srq = new_srq(4), .rnr_retry = 1));
    struct region region = new_region(8);
    if (!is_target) {
        post_send(qp, 1, piece(region, 0, 8));
        EXPECT(qp, 1, IBV_WC_RNR_RETRY_EXC_ERR);
    }
}

CASE(the_limit_fires_once_when_it_is_crossed, EVERY_PATH) {
    enum { POSTED = 6, LIMIT = 3 };
    struct ibv_srq *srq = new_srq(POSTED);
    struct ibv_qp *qp = connected(OPTIONS(.srq = srq));
    struct region region = new_region(8);
    for (int id = 0; id < POSTED; id++)
        post_receive(qp, id, piece(region, 0, 8));
    OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = LIMIT}, IBV_SRQ_LIMIT));
    for (int id = 0; id < POSTED; id++) {
        step("message %d", id);
        barrier();
        if (!is_target)
            post_send(qp, id, piece(region, 0, 8));
        DONE(qp, id);
        if (is_target && POSTED - (id + 1) == LIMIT - 1)
            CHECK(expect_event(IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
        CHECK(!is_readable(context->async_fd, 0));
    }
    EQUAL(attributes(srq).srq_limit, is_target ? 0 : LIMIT);
}

CASE(a_failed_queue_pair_leaves_the_receives_to_the_others, EVERY_PATH) {
    struct qp_options options = OPTIONS(.srq = new_srq(4), .cq = new_cq(NULL));
    struct ibv_qp *failing = connected(options), *healthy = connected(options);
    struct region region = new_region(8);
    if (is_target) {
        post_receive(healthy, 1, piece(region, 0, 8));
        move_to(failing, IBV_QPS_ERR);
        CHECK(expect_event(IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == failing);
    }
    barrier();
    if (!is_target)
        post_send(healthy, 1, piece(region, 0, 8));
    DONE(healthy, 1);
}

CASE(arguments_are_checked, SOLO) {
    struct ibv_srq_init_attr too_deep = {.attr = {limits.max_srq_wr + 1, 1, 0}};
    struct ibv_srq_init_attr too_wide = {.attr = {1, limits.max_srq_sge + 1, 0}};
    REFUSED(ibv_create_srq(pd, &too_deep), EINVAL);
    REFUSED(ibv_create_srq(pd, &too_wide), EINVAL);

    struct ibv_srq *srq = new_srq(7);
    uint32_t depth = attributes(srq).max_wr;
    EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = depth + 1}, IBV_SRQ_LIMIT),
          EINVAL);

    struct ibv_qp *qp = connected(OPTIONS(.srq = srq));
    struct ibv_recv_wr wr = {0}, *bad;
    EQUAL(ibv_post_recv(qp, &wr, &bad), EINVAL);
    for (uint32_t id = 0; id < depth; id++)
        OK(try_receive(qp, id, NULL, 0));
    EQUAL(try_receive(qp, 0, NULL, 0), ENOMEM);
}
