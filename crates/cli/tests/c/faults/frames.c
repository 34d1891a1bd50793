/* Frames that are lost, delayed and paced. A rule sets only a least time, so only that is checked. */
#include "rules.h"

/* Collective: writes a region, reads it back, and adds to its first word. */
static void move_data(struct ibv_qp *qp, size_t length) {
    struct region region = new_region(2 * length + 8);
    if (!is_target) {
        fill(region.bytes, length, 3);
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, length), region.peer);
        post(qp, IBV_WR_RDMA_READ, 2, piece(region, length, length), region.peer);
        DONE(qp, 1), DONE(qp, 2);
        CHECK(holds(region.bytes + length, length, 3));
        for (int i = 0; i < 20; i++) {
            post(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 3, piece(region, 0, 8),
                 remote_at(region, 2 * length));
            DONE(qp, 3);
            EQUAL(*(uint64_t *)region.bytes, i);
        }
    }
    barrier();
}

CASE(a_reliable_connection_survives_loss_both_ways, PAIR) {
    struct ibv_qp *qp = connected(OPTIONS(.timeout = 15, .retry_cnt = 7));
    warm_up();
    if (!is_target)
        add_rule("drop:every=23,dir=both");
    move_data(qp, 256 * KIB);
    CHECK(is_target || clear_rules() >= 3);
}

/* Without the rule, this passive target would be written by the shortcut. */
CASE(no_shortcut_gets_round_either_end, PAIR) {
    struct region region = new_region(KIB);
    for (int side = 0; side < 2; side++) {
        struct ibv_qp *qp = connected(IMPATIENT());
        if (is_target == side)
            add_rule("drop:op=write,dir=%s", is_target ? "in" : "out");
        barrier();
        if (!is_target) {
            fill(region.bytes, KIB, 1);
            post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, KIB), region.peer);
            EXPECT(qp, 1, IBV_WC_RETRY_EXC_ERR);
        }
        barrier();
        CHECK(!is_target || is_zero(region.bytes, KIB));
        CHECK(is_target != side || clear_rules() > 0);
    }
}

CASE(a_lost_acknowledgement_cannot_be_fetched, PAIR) {
    struct ibv_qp *qp = connected(IMPATIENT());
    struct ibv_sge sge = piece(new_region(KIB), 0, 8);
    if (is_target) {
        post_receive(qp, 1, sge);
        add_rule("drop:op=ack");
    }
    barrier();
    if (!is_target)
        post_send(qp, 1, sge);
    EXPECT(qp, 1, is_target ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
    barrier();
    CHECK(!is_target || clear_rules() > 0);
}

/* Sends numbered messages on an unreliable connection, and returns which of the first 64 arrive. */
static uint64_t survivors(const char *rule) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UC));
    struct region region = new_region(KIB);
    for (int i = 0; i <= 64 && is_target; i++)
        post_receive(qp, i, piece(region, 128 + i, 1));
    barrier();
    uint64_t arrived = 0;
    if (!is_target)
        add_rule("%s", rule);
    for (int i = 0; i <= 64 && !is_target; i++) {
        if (i == 64)
            clear_rules();
        region.bytes[i] = i;
        post_send(qp, i, piece(region, i, 1));
        DONE(qp, i);
    }
    for (int last = -1; is_target;) {
        int number = region.bytes[128 + next_completion(qp->recv_cq).wr_id];
        CHECK(number > last);
        if ((last = number) == 64)
            break;
        arrived |= 1ull << number;
    }
    uint64_t theirs;
    exchange(&arrived, &theirs, sizeof arrived);
    return arrived | theirs;
}

CASE(the_same_seed_loses_the_same_frames, PAIR) {
    uint64_t first = survivors("drop:rate=25%,seed=7");
    CHECK(__builtin_popcountll(first) > 36 && __builtin_popcountll(first) < 60);
    EQUAL(survivors("drop:rate=25%,seed=7"), first);
    CHECK(survivors("drop:rate=25%,seed=8") != first);
    EQUAL(survivors("drop:nth=3..4"), ~0xcull);
}

CASE(delayed_frames_keep_their_order_even_past_the_rule, PAIR) {
    EQUAL(survivors("delay:time=100ms,jitter=100ms,every=7"), ~0ull);
}

CASE(a_delay_holds_every_frame, PAIR) {
    struct ibv_qp *qp = connected(OPTIONS());
    if (is_target)
        add_rule("delay:time=10ms");
    barrier();
    double start = now();
    move_data(qp, 256 * KIB);
    CHECK(is_target ? clear_rules() >= 64 + 20 : now() - start >= 21 * 0.010);
}

CASE(a_delayed_datagram_reaches_its_group, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UD));
    struct region region = new_region(KIB);
    struct ibv_ah_attr path = {.dlid = 0xc001, .is_global = 1, .port_num = 1};
    path.grh.dgid.raw[0] = 0xff;
    OK(ibv_attach_mcast(qp, &path.grh.dgid, path.dlid));
    struct ibv_sge sge = piece(region, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_SEND, 2, &sge, (struct remote){0});
    wr.wr.ud.ah = MADE(ibv_create_ah(pd, &path));
    wr.wr.ud.remote_qpn = 0xffffff;
    wr.wr.ud.remote_qkey = QKEY;
    post_receive(qp, 1, piece(region, 64, 64));
    add_rule("delay:time=50ms");
    double start = now();
    OK(try_post(qp, wr));
    EQUAL(next_completion(qp->send_cq).wr_id + next_completion(qp->send_cq).wr_id, 1 + 2);
    CHECK(now() - start >= 0.050);
    EQUAL(clear_rules(), 1);
}

CASE(a_cap_paces_writes_and_responses, PAIR) {
    struct ibv_qp *qp = connected(OPTIONS());
    add_rule("cap:bandwidth=4MB/s");
    barrier();
    double start = now();
    move_data(qp, 600 * 1000);
    CHECK(is_target || (now() - start >= 2 * 0.140 && clear_rules() > 0));
}

CASE(queue_pairs_take_turns_at_a_cap, SOLO) {
    struct ibv_cq *cq = new_cq(NULL);
    struct ibv_qp *bulk = connected(OPTIONS(.cq = cq)), *small = connected(OPTIONS(.cq = cq));
    struct region region = new_region(32 * MIB);
    add_rule("cap:bandwidth=200kB/s");
    post(bulk, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 16 * MIB), remote_at(region, 16 * MIB));
    post(small, IBV_WR_RDMA_WRITE, 2, piece(region, 0, 8), remote_at(region, 8));
    DONE(small, 2);
    clear_rules();
    DONE(bulk, 1);
}
