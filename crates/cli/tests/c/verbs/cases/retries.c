/* Receivers that are not ready, and peers that do not answer. */
#include "../harness/harness.h"

CASE(seven_rnr_retries_wait_for_ever_and_block_nothing, EVERY_PATH) {
    struct qp_options options = OPTIONS(.min_rnr_timer = 1, .retry_cnt = 1);
    struct ibv_qp *patient = connected(options), *doomed = connected(options);
    struct ibv_qp *other = connected(OPTIONS());
    struct region region = new_region(2 * MIB);
    if (is_target) {
        post_receive(other, 3, piece(region, MIB, 8));
    } else {
        fill(region.bytes, MIB, 1);
        post_send(patient, 1, piece(region, 0, MIB));
        post(patient, IBV_WR_RDMA_WRITE_WITH_IMM, 2, piece(region, 0, 8), remote_at(region, MIB));
        post_send(doomed, 1, piece(region, 0, 8));
        CHECK(stays_empty(patient->send_cq, 0.03));
        post_send(other, 3, piece(region, 0, 8));
        DONE(other, 3);
        destroy_qp(doomed);
    }
    for (int id = 1; id <= 2; id++) {
        barrier();
        if (is_target)
            post_receive(patient, id, piece(region, 0, MIB));
        DONE(patient, id);
        CHECK(holds(region.bytes, MIB, 1));
        CHECK(stays_empty(patient->send_cq, 0.005));
    }
}

CASE(fewer_rnr_retries_run_out, EVERY_PATH) {
    struct region region = new_region(8);
    for (int retries = 0; retries < 7; retries++) {
        step("%d retries", retries);
        struct ibv_qp *qp = connected(OPTIONS(.rnr_retry = retries, .min_rnr_timer = 1));
        if (!is_target) {
            post_send(qp, 1, piece(region, 0, 8));
            post_send(qp, 2, piece(region, 0, 8));
            EXPECT(qp, 1, IBV_WC_RNR_RETRY_EXC_ERR);
            EXPECT(qp, 2, IBV_WC_WR_FLUSH_ERR);
        }
        barrier();
        EQUAL(state_of(qp), is_target ? IBV_QPS_RTS : IBV_QPS_ERR);
    }
}

CASE(rnr_timer_zero_is_the_longest_and_can_be_set_in_rts, PAIR) {
    struct ibv_qp *qp = connected(OPTIONS(.rnr_retry = 1, .min_rnr_timer = 1, .timeout = 20));
    struct region region = new_region(8);
    if (is_target)
        OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.min_rnr_timer = 0}, IBV_QP_MIN_RNR_TIMER));
    barrier();
    if (!is_target) {
        double start = now();
        post_send(qp, 1, piece(region, 0, 8));
        EXPECT(qp, 1, IBV_WC_RNR_RETRY_EXC_ERR);
        /* Code 0 is 655 ms. The next longest, code 31, is 492 ms. */
        CHECK(now() - start > 0.6);
    }
}

CASE(a_queue_pair_that_cannot_answer_exhausts_the_retries, EVERY_PATH) {
    enum { DESTROYED, FAILED, RESET, HOW_MANY };
    struct region region = new_region(8);
    for (int how = 0; how < HOW_MANY; how++) {
        step("way %d", how);
        struct ibv_qp *qp = connected(OPTIONS(.timeout = 8, .retry_cnt = 2));
        if (is_target && how == DESTROYED)
            destroy_qp(qp);
        else if (is_target)
            move_to(qp, how == FAILED ? IBV_QPS_ERR : IBV_QPS_RESET);
        barrier();
        if (!is_target) {
            fill(region.bytes, 8, 1);
            post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 8), region.peer);
            post_send(qp, 2, piece(region, 0, 8));
            EXPECT(qp, 1, IBV_WC_RETRY_EXC_ERR);
            EXPECT(qp, 2, IBV_WC_WR_FLUSH_ERR);
        }
        barrier();
        CHECK(!is_target || is_zero(region.bytes, 8));
    }
}

/* Only rnr_retry takes 7 to mean for ever, though Soft-RoCE reads both so. */
CASE(an_address_that_nobody_has_exhausts_seven_retries, CORDAGE_ONLY) {
    struct region region = new_region(8);
    for (int wrong_lid = 0; wrong_lid < 2; wrong_lid++) {
        struct ibv_qp *qp = new_qp(OPTIONS());
        struct address nobody = address_of(qp);
        nobody.lid += wrong_lid;
        nobody.qpn ^= !wrong_lid << 22;
        connect_qp(qp, OPTIONS(.timeout = 8, .retry_cnt = 7), nobody);
        post_send(qp, 1, piece(region, 0, 8));
        EXPECT(qp, 1, IBV_WC_RETRY_EXC_ERR);
    }
}

CASE(a_send_is_retried_until_the_peer_has_connected, EVERY_PATH) {
    struct qp_options options = OPTIONS(.retry_cnt = 7);
    struct ibv_qp *qp = new_qp(options);
    struct address peer = peer_of(qp);
    struct region region = new_region(8);
    if (!is_target) {
        connect_qp(qp, options, peer);
        fill(region.bytes, 8, 1);
        post_send(qp, 1, piece(region, 0, 8));
        CHECK(stays_empty(qp->send_cq, 0.005));
    }
    barrier();
    if (is_target) {
        connect_qp(qp, options, peer);
        post_receive(qp, 1, piece(region, 0, 8));
    }
    DONE(qp, 1);
    CHECK(holds(region.bytes, 8, 1));
}
