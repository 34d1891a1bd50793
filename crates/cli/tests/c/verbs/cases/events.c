/* Completion channels and asynchronous events. */
#include <pthread.h>
#include <sys/epoll.h>

#include "../harness/harness.h"

static struct ibv_comp_channel *channel;

static struct ibv_qp *notifying_qp(void) {
    channel = channel ?: MADE(ibv_create_comp_channel(context));
    struct ibv_cq *cq = MADE(ibv_create_cq(context, 2 * DEPTH, &channel, channel, 0));
    return connected(OPTIONS(.cq = cq));
}

static struct ibv_cq *take_event(void) {
    struct ibv_cq *cq;
    void *cq_context;
    OK(ibv_get_cq_event(channel, &cq, &cq_context));
    CHECK(cq_context == &channel);
    return cq;
}

static void expect_no_event(void) {
    struct ibv_cq *cq;
    void *cq_context;
    CHECK(!is_readable(channel->fd, 5));
    set_nonblocking(channel->fd);
    EQUAL(ibv_get_cq_event(channel, &cq, &cq_context), -1);
    EQUAL(errno, EAGAIN);
}

/* Collective: one message, which has reached the target's CQ when this returns. */
static void deliver(struct ibv_qp *qp, int flags) {
    if (is_target)
        OK(try_receive(qp, 1, NULL, 0));
    barrier();
    if (!is_target) {
        struct ibv_send_wr wr = request(IBV_WR_SEND, 1, NULL, (struct remote){0});
        wr.send_flags |= flags;
        OK(try_post(qp, wr));
        DONE(qp, 1);
    }
    barrier();
}

static void expect_one_event(struct ibv_qp *qp) {
    CHECK(is_readable(channel->fd, 30000));
    CHECK(take_event() == qp->recv_cq);
    ibv_ack_cq_events(qp->recv_cq, 1);
    expect_no_event();
}

CASE(one_arming_gives_one_event, EVERY_PATH) {
    struct ibv_qp *qp = notifying_qp();
    for (int armings = 0; armings < 3; armings++) {
        step("armed %d times", armings);
        for (int i = 0; i < armings && is_target; i++)
            OK(ibv_req_notify_cq(qp->recv_cq, 0));
        deliver(qp, 0);
        deliver(qp, 0);
        if (!is_target)
            continue;
        armings ? expect_one_event(qp) : expect_no_event();
        DONE(qp, 1);
        DONE(qp, 1);
    }
}

CASE(solicited_only_waits_for_the_flag_or_an_error, EVERY_PATH) {
    struct ibv_qp *qp = notifying_qp();
    if (is_target)
        OK(ibv_req_notify_cq(qp->recv_cq, 1));
    deliver(qp, 0);
    if (is_target) {
        DONE(qp, 1);
        expect_no_event();
    }
    deliver(qp, IBV_SEND_SOLICITED);
    if (!is_target)
        return;
    expect_one_event(qp);
    DONE(qp, 1);

    /* Soft-RoCE raises no event for a flush. */
    if (on_cordage) {
        OK(try_receive(qp, 2, NULL, 0));
        OK(ibv_req_notify_cq(qp->recv_cq, 1));
        move_to(qp, IBV_QPS_ERR);
        expect_one_event(qp);
        EXPECT(qp, 2, IBV_WC_WR_FLUSH_ERR);
    }
}

CASE(the_descriptor_suits_edge_triggered_epoll, EVERY_PATH) {
    struct ibv_qp *qps[] = {notifying_qp(), notifying_qp()};
    int epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &event));
    for (int round = 0; round < 4; round++) {
        struct ibv_qp *qp = qps[round % 2];
        if (is_target) {
            OK(ibv_req_notify_cq(qp->recv_cq, 0));
            EQUAL(epoll_wait(epoll, &event, 1, 0), 0);
        }
        deliver(qp, 0);
        if (is_target) {
            EQUAL(epoll_wait(epoll, &event, 1, 30000), 1);
            expect_one_event(qp);
            DONE(qp, 1);
        }
    }
}

/* Arm, poll, wait: a lost wake-up shows as a hang. */
static struct ibv_wc sleep_for_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc)) {
        OK(ibv_req_notify_cq(cq, 0));
        if (ibv_poll_cq(cq, 1, &wc))
            break;
        ibv_ack_cq_events(take_event(), 1);
    }
    EQUAL(wc.status, IBV_WC_SUCCESS);
    return wc;
}

CASE(sleepers_miss_no_completion, PAIR) {
    struct ibv_qp *qp = notifying_qp();
    struct region region = new_region(MIB);
    struct ibv_sge whole = piece(region, 0, MIB);
    post_receive(qp, 0, whole);
    barrier();
    for (int round = 0; round < 2000; round++) {
        step("round %d", round);
        if (is_target)
            sleep_for_completion(qp->recv_cq);
        post_receive(qp, 0, whole);
        /* Now and then a message outgrows the link, so that its sender sleeps with work unsent. */
        post_send(qp, 0, piece(region, 0, round % 200 ? 8 : MIB));
        sleep_for_completion(qp->send_cq);
        if (!is_target)
            sleep_for_completion(qp->recv_cq);
    }
}

static void *destroy_cq(void *cq) {
    OK(ibv_destroy_cq(cq));
    return NULL;
}

CASE(destroying_a_queue_waits_for_its_own_acknowledgements, SOLO) {
    struct region region = new_region(8);
    struct ibv_cq *cqs[2];
    EACH(cq, cqs) {
        struct ibv_qp *qp = notifying_qp();
        *cq = qp->send_cq;
        for (int id = 0; id < 2; id++) {
            OK(ibv_req_notify_cq(*cq, 0));
            post(qp, IBV_WR_RDMA_WRITE, id, piece(region, 0, 0), region.peer);
            CHECK(take_event() == *cq);
            DONE(qp, id);
        }
        OK(ibv_destroy_qp(qp));
    }
    ibv_ack_cq_events(cqs[0], 2);
    ibv_ack_cq_events(cqs[1], 1);
    destroy_cq(cqs[0]);

    pthread_t thread;
    OK(pthread_create(&thread, NULL, destroy_cq, cqs[1]));
    expect_no_event();
    EQUAL(pthread_tryjoin_np(thread, NULL), EBUSY);
    ibv_ack_cq_events(cqs[1], 1);
    OK(pthread_join(thread, NULL));
}

CASE(an_event_not_yet_taken_goes_with_its_queue, SOLO) {
    struct ibv_qp *qp = notifying_qp();
    OK(ibv_req_notify_cq(qp->send_cq, 0));
    OK(try_post(qp, request(IBV_WR_RDMA_WRITE, 1, NULL, (struct remote){0})));
    CHECK(is_readable(channel->fd, 30000));
    destroy_qp(qp);
    expect_no_event();
}

CASE(a_quiet_device_has_no_asynchronous_event, SOLO) {
    struct ibv_async_event event;
    CHECK(!is_readable(context->async_fd, 0));
    set_nonblocking(context->async_fd);
    EQUAL(ibv_get_async_event(context, &event), -1);
    EQUAL(errno, EAGAIN);
}

/* Soft-RoCE raises neither of the next two events. */
CASE(the_first_message_in_rtr_establishes_communication, EVERY_PATH | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS(.state = is_target ? IBV_QPS_RTR : IBV_QPS_RTS));
    deliver(qp, 0);
    deliver(qp, 0);
    if (is_target)
        CHECK(expect_event(IBV_EVENT_COMM_EST).element.qp == qp);
    CHECK(!is_readable(context->async_fd, 0));
}

CASE(the_target_hears_of_an_access_violation, EVERY_PATH | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(8);
    if (is_target) {
        CHECK(expect_event(IBV_EVENT_QP_ACCESS_ERR).element.qp == qp);
        EQUAL(state_of(qp), IBV_QPS_ERR);
    } else {
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 8), remote_at(region, 1));
        EXPECT(qp, 1, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(overrunning_a_completion_queue_raises_an_event, SOLO) {
    struct ibv_cq *cq = MADE(ibv_create_cq(context, 3, NULL, NULL, 0));
    struct ibv_qp *qp = connected(OPTIONS(.cq = cq));
    for (int id = 0; id <= cq->cqe; id++)
        OK(try_post(qp, request(IBV_WR_RDMA_WRITE, id, NULL, (struct remote){0})));
    CHECK(expect_event(IBV_EVENT_CQ_ERR).element.cq == cq);
}
