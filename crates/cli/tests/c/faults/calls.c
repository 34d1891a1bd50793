/* Calls that fail, and requests that complete with an error. */
#include "rules.h"

CASE(the_nth_call_fails_and_no_other, SOLO) {
    uint8_t *bytes = map_pages(KIB);
    add_rule("fail:call=reg_mr,errno=EPERM,nth=2");
    struct ibv_mr *mr = MADE(ibv_reg_mr(pd, bytes, KIB, 0));
    REFUSED(ibv_reg_mr_iova2(pd, bytes, KIB, 0, 0), EPERM);
    MADE(ibv_reg_mr(pd, bytes, KIB, 0));
    add_rule("fail:call=dereg_mr,errno=EBUSY,count=1");
    EQUAL(ibv_dereg_mr(mr), EBUSY);
    OK(ibv_dereg_mr(mr));
    EQUAL(clear_rules(), 2);
}

CASE(each_call_fails_in_its_own_way, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct ibv_sge sge = piece(new_region(KIB), 0, 8);
    struct ibv_qp_init_attr init = qp_init_attr(OPTIONS(.cq = qp->send_cq));
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = 1, .max_sge = 1}};
    struct ibv_srq *srq = MADE(ibv_create_srq(pd, &shared));
    struct ibv_recv_wr receive = {0}, *bad = NULL;
    struct ibv_ah_attr path = path_to(address_of(qp));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    struct ibv_wc wc;
    add_rule("fail:errno=ENOSPC,call=open_device+query_port+query_device+alloc_pd+create_cq+"
             "create_qp+create_srq+create_ah+modify_qp+destroy_qp");
    add_rule("fail:errno=EIO,call=post_send+post_recv+post_srq_recv+poll_cq+req_notify_cq");
    REFUSED(ibv_open_device(context->device), ENOSPC);
    EQUAL(ibv_query_port(context, 1, &port), ENOSPC);
    EQUAL(ibv_query_device(context, &limits), ENOSPC);
    REFUSED(ibv_alloc_pd(context), ENOSPC);
    REFUSED(ibv_create_cq(context, 1, NULL, NULL, 0), ENOSPC);
    REFUSED(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 1}), ENOSPC);
    REFUSED(ibv_create_qp(pd, &init), ENOSPC);
    REFUSED(ibv_create_srq(pd, &shared), ENOSPC);
    REFUSED(ibv_create_ah(pd, &path), ENOSPC);
    EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE), ENOSPC);
    EQUAL(ibv_destroy_qp(qp), ENOSPC);
    EQUAL(try_post(qp, request(IBV_WR_SEND, 1, &sge, (struct remote){0})), EIO);
    EQUAL(try_receive(qp, 2, &sge, 1), EIO);
    EQUAL(ibv_post_srq_recv(srq, &receive, &bad), EIO);
    EQUAL(ibv_poll_cq(qp->send_cq, 1, &wc), -EIO);
    EQUAL(ibv_req_notify_cq(qp->send_cq, 0), EIO);
    EQUAL(clear_rules(), 16);
    EQUAL(state_of(qp), IBV_QPS_RTS);
    OK(ibv_poll_cq(qp->send_cq, 1, &wc));
}

CASE(a_list_stops_at_the_request_that_is_refused, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS()), *other = connected(OPTIONS());
    struct region region = new_region(KIB);
    struct ibv_sge sge = piece(region, 0, 8);
    struct ibv_send_wr *bad, list[] = {request(IBV_WR_RDMA_READ, 1, &sge, region.peer),
                                       request(IBV_WR_RDMA_WRITE, 2, &sge, region.peer)};
    list[0].next = &list[1];
    add_rule("fail:call=post_send,op=write,qp=%u", qp->qp_num);
    OK(ibv_post_send(other, list, &bad));
    EQUAL(ibv_post_send(qp, list, &bad), ENOMEM);
    CHECK(bad == &list[1]);
    DONE(qp, 1);
    EQUAL(clear_rules(), 1);
}

CASE(a_doomed_request_ends_in_its_turn_and_is_not_carried_out, PAIR) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(KIB);
    if (!is_target) {
        fill(region.bytes, KIB, 1);
        add_rule("complete:op=write,nth=3,status=remote-access");
        post(qp, IBV_WR_RDMA_READ, 9, piece(region, 512, 8), region.peer);
        for (int i = 0; i < 4; i++)
            post(qp, IBV_WR_RDMA_WRITE, i, piece(region, 8 * i, 8), remote_at(region, 8 * i));
        DONE(qp, 9), DONE(qp, 0), DONE(qp, 1);
        EXPECT(qp, 2, IBV_WC_REM_ACCESS_ERR);
        EXPECT(qp, 3, IBV_WC_WR_FLUSH_ERR);
        EQUAL(state_of(qp), IBV_QPS_ERR);
        EQUAL(clear_rules(), 1);
    }
    barrier();
    CHECK(!is_target || (holds(region.bytes, 16, 1) && is_zero(region.bytes + 16, 16)));
}

CASE(an_unsignalled_send_reports_its_error, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct ibv_sge sge = piece(new_region(KIB), 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_SEND, 1, &sge, (struct remote){0});
    wr.send_flags = 0;
    add_rule("complete:status=IBV_WC_GENERAL_ERR");
    OK(try_post(qp, wr));
    EXPECT(qp, 1, IBV_WC_GENERAL_ERR);
    EQUAL(clear_rules(), 1);
}

CASE(a_doomed_receive_fails_both_ends, PAIR) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct ibv_sge sge = piece(new_region(KIB), 0, 8);
    for (int i = 0; i < 3; i++) {
        if (is_target && i == 1)
            add_rule("complete:op=recv,nth=2,status=local-length");
        barrier();
        (is_target ? post_receive : post_send)(qp, i, sge);
        EXPECT(qp, i, i < 2       ? IBV_WC_SUCCESS
                      : is_target ? IBV_WC_LOC_LEN_ERR
                                  : IBV_WC_REM_INV_REQ_ERR);
    }
    CHECK(!is_target || clear_rules() == 1);
}

CASE(a_receiver_is_not_ready_as_often_as_the_rule_says, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS(.rnr_retry = 2));
    struct ibv_sge sge = piece(new_region(KIB), 0, 8);
    add_rule("rnr:nth=1..2");
    post_receive(qp, 1, sge);
    post_send(qp, 2, sge);
    DONE(qp, 1), DONE(qp, 2);
    add_rule("rnr");
    post_receive(qp, 3, sge);
    post_send(qp, 4, sge);
    EXPECT(qp, 4, IBV_WC_RNR_RETRY_EXC_ERR);
    EQUAL(clear_rules(), 2 + 3);
}
