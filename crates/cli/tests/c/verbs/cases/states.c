/* The queue pair state machine, and what a post gets in each state. */
#include "../harness/harness.h"

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
static const enum ibv_qp_state states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS,
                                           IBV_QPS_ERR};

static struct ibv_qp *qp_in(enum ibv_qp_type type, enum ibv_qp_state state) {
    bool failed = state == IBV_QPS_ERR;
    struct ibv_qp *qp = connected(OPTIONS(.type = type, .state = failed ? IBV_QPS_RTS : state));
    if (failed)
        move_to(qp, state);
    return qp;
}

CASE(only_legal_transitions_succeed, SOLO) {
    EACH(type, types)
        EACH(from, states)
            EACH(to, states) {
                /* Devices disagree on this one. */
                if (*from == IBV_QPS_RESET && *to == IBV_QPS_ERR)
                    continue;
                step("type %d from state %d to %d", *type, *from, *to);
                struct ibv_qp *qp = qp_in(*type, *from);
                struct ibv_qp_attr attr;
                int mask = transition(&attr, *to, OPTIONS(.type = *type), address_of(qp));
                bool legal = *to == IBV_QPS_RESET || *to == IBV_QPS_ERR || *to == *from + 1 ||
                             (*to == *from && *to != IBV_QPS_RTR);
                EQUAL(ibv_modify_qp(qp, &attr, *to == *from ? IBV_QP_STATE : mask),
                      legal ? 0 : EINVAL);
                EQUAL(state_of(qp), legal ? *to : *from);
                destroy_qp(qp);
            }
}

CASE(a_transition_takes_its_own_attributes_and_needs_them_all, SOLO) {
    EACH(type, types)
        for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++) {
            struct ibv_qp *qp = qp_in(*type, to - 1);
            struct ibv_qp_attr attr;
            int mask = transition(&attr, to, OPTIONS(.type = *type), address_of(qp));
            for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1) {
                step("type %d to state %d without %#x", *type, to, bit);
                if (mask & bit)
                    EQUAL(ibv_modify_qp(qp, &attr, mask & ~bit), EINVAL);
            }
            step("type %d to state %d with a foreign attribute", *type, to);
            int of_another_step = to == IBV_QPS_RTS ? IBV_QP_RQ_PSN : IBV_QP_SQ_PSN;
            int of_another_type = *type == IBV_QPT_UD ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY;
            EQUAL(ibv_modify_qp(qp, &attr, mask | of_another_step), EINVAL);
            EQUAL(ibv_modify_qp(qp, &attr, mask | of_another_type), EINVAL);
            EQUAL(state_of(qp), to - 1);
            OK(ibv_modify_qp(qp, &attr, mask));
        }
}

#define REFUSES(state, field, value)                                    \
    ({                                                                  \
        step(#field);                                                   \
        struct ibv_qp *qp = qp_in(IBV_QPT_RC, state - 1);               \
        struct ibv_qp_attr attr;                                        \
        int mask = transition(&attr, state, OPTIONS(), address_of(qp)); \
        attr.field = value;                                             \
        EQUAL(ibv_modify_qp(qp, &attr, mask), EINVAL);                  \
        EQUAL(state_of(qp), state - 1);                                 \
    })

CASE(values_out_of_range_are_refused, SOLO) {
    REFUSES(IBV_QPS_INIT, port_num, limits.phys_port_cnt + 1);
    REFUSES(IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1);
    REFUSES(IBV_QPS_RTR, ah_attr.port_num, limits.phys_port_cnt + 1);
    REFUSES(IBV_QPS_RTS, max_rd_atomic, limits.max_qp_init_rd_atom + 1);
    REFUSES(IBV_QPS_RTS, timeout, 32);
    /* Hardware checks these as well. */
    if (on_cordage) {
        REFUSES(IBV_QPS_INIT, pkey_index, port.pkey_tbl_len);
        REFUSES(IBV_QPS_RTR, max_dest_rd_atomic, limits.max_qp_rd_atom + 1);
    }
}

CASE(a_query_returns_what_was_set, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS(.mtu = IBV_MTU_512, .timeout = 9, .retry_cnt = 3,
                                          .rnr_retry = 5, .min_rnr_timer = 20, .psn = 77,
                                          .rights = IBV_ACCESS_REMOTE_READ, .signal_all = 1));
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
    EQUAL(attr.path_mtu, IBV_MTU_512);
    EQUAL(attr.timeout, 9);
    EQUAL(attr.retry_cnt, 3);
    EQUAL(attr.rnr_retry, 5);
    EQUAL(attr.min_rnr_timer, 20);
    EQUAL(attr.sq_psn, 77);
    EQUAL(attr.rq_psn, 77);
    EQUAL(attr.max_rd_atomic, 4);
    EQUAL(attr.dest_qp_num, qp->qp_num);
    EQUAL(attr.qp_access_flags, IBV_ACCESS_REMOTE_READ);
    EQUAL(attr.ah_attr.dlid, port.lid);
    EQUAL(init.qp_type, IBV_QPT_RC);
    EQUAL(init.sq_sig_all, 1);
    CHECK(init.send_cq == qp->send_cq && init.cap.max_send_wr >= DEPTH);
}

CASE(a_post_in_the_wrong_state_fails_at_once, SOLO) {
    struct region region = new_region(64);
    struct ibv_sge sge = piece(region, 0, 64);
    EACH(type, types)
        for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
            step("type %d in state %d", *type, state);
            struct ibv_qp *qp = qp_in(*type, state);
            struct ibv_ah_attr path = path_to(address_of(qp));
            struct ibv_send_wr wr = request(IBV_WR_SEND, 1, &sge, region.peer);
            wr.wr.ud.ah = MADE(ibv_create_ah(pd, &path));
            EQUAL(try_post(qp, wr), EINVAL);
            EQUAL(try_receive(qp, 2, &sge, 1), state == IBV_QPS_RESET ? EINVAL : 0);
            CHECK(stays_empty(qp->send_cq, 0));
        }
}

CASE(the_error_state_flushes_every_request_once_and_in_order, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(64);
    if (is_target)
        return;
    enum { BEFORE = 20, TOTAL = 30, RECEIVE = 100 };
    struct ibv_sge sge = piece(region, 0, 64);
    for (int id = 0; id < TOTAL; id++) {
        if (id == BEFORE)
            move_to(qp, IBV_QPS_ERR);
        /* The target posts no receive, so none of these can finish. Unsignalled ones flush too. */
        struct ibv_send_wr wr = request(IBV_WR_SEND, id, &sge, region.peer);
        wr.send_flags = id % 2 ? IBV_SEND_SIGNALED : 0;
        OK(try_post(qp, wr));
        post_receive(qp, RECEIVE + id, sge);
    }
    uint64_t next_send = 0, next_receive = RECEIVE;
    for (int left = 2 * TOTAL; left; left--) {
        struct ibv_wc wc = next_completion(qp->send_cq);
        EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);
        EQUAL(wc.qp_num, qp->qp_num);
        EQUAL(wc.wr_id, wc.wr_id < RECEIVE ? next_send++ : next_receive++);
    }
    CHECK(stays_empty(qp->send_cq, 0.01));
}

CASE(a_failed_queue_pair_works_again_after_a_reset, EVERY_PATH) {
    struct ibv_qp *qp = new_qp(OPTIONS());
    struct region region = new_region(64);
    for (unsigned round = 0; round < 3; round++) {
        connect_qp(qp, OPTIONS(.psn = 1000 * round), peer_of(qp));
        post_receive(qp, 1, piece(region, 0, 32));
        post_receive(qp, 2, piece(region, 0, 32));
        fill(region.bytes + 32, 32, round);
        barrier();
        if (!is_target)
            post_send(qp, 1, piece(region, 32, 32));
        DONE(qp, 1);
        CHECK(!is_target || holds(region.bytes, 32, round));
        barrier();
        move_to(qp, IBV_QPS_ERR);
        for (int id = 1 + is_target; id <= 2; id++)
            EXPECT(qp, id, IBV_WC_WR_FLUSH_ERR);
        move_to(qp, IBV_QPS_RESET);
    }
}

CASE(destroying_or_resetting_removes_unpolled_completions, CORDAGE_ONLY) {
    struct ibv_cq *cq = new_cq(NULL);
    struct region region = new_region(64);
    struct ibv_qp *qps[3];
    EACH(qp, qps) {
        *qp = connected(OPTIONS(.cq = cq));
        move_to(*qp, IBV_QPS_ERR);
    }
    for (int id = 0; id < 4; id++)
        EACH(qp, qps)
            post_receive(*qp, id, piece(region, 0, 64));
    OK(ibv_destroy_qp(qps[0]));
    move_to(qps[2], IBV_QPS_RESET);
    for (int id = 0; id < 4; id++)
        EXPECT(qps[1], id, IBV_WC_WR_FLUSH_ERR);
    CHECK(stays_empty(cq, 0));
}

/* Whichever side goes first, nothing reads or writes its buffers once the call has returned. */
CASE(a_busy_queue_pair_can_be_destroyed, EVERY_PATH) {
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    struct region region = new_region(MIB);
    EACH(opcode, opcodes)
        for (int victim = 0; victim < 2; victim++) {
            step("opcode %d, destroying side %d", *opcode, victim);
            struct ibv_qp *qp = connected(OPTIONS());
            memset(region.bytes, 1, MIB);
            for (int id = 0; id < 16; id++)
                post_receive(qp, id, piece(region, 0, MIB));
            barrier();
            for (int id = 0; id < 16 && !is_target; id++)
                post(qp, *opcode, id, piece(region, 0, MIB), region.peer);
            barrier();
            if (victim == is_target) {
                destroy_qp(qp);
                memset(region.bytes, 0, MIB);
            }
            barrier();
            if (victim != is_target) {
                for (double end = now() + 0.005; now() < end;)
                    stays_empty(qp->send_cq, 0);
                destroy_qp(qp);
            }
            barrier();
            if (victim == is_target)
                CHECK(is_zero(region.bytes, MIB));
            else
                CHECK(!memchr(region.bytes, 0, MIB));
        }
}
