/* Requests that are refused as they are posted, and room in the queues. */
#include "../harness/harness.h"

static struct ibv_qp_cap capacities(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(qp, &attr, IBV_QP_CAP, &init));
    return init.cap;
}

CASE(a_bad_request_in_a_list_fails_alone, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(64 * KIB);
    if (is_target)
        return;
    struct ibv_qp_cap cap = capacities(qp);
    struct ibv_sge sges[cap.max_send_sge + 1],
        oversized = piece(region, 0, cap.max_inline_data + 1);
    EACH(sge, sges)
        *sge = piece(region, 0, 1);

    for (int too_many_pieces = 0; too_many_pieces < 2; too_many_pieces++) {
        struct ibv_send_wr list[3], *bad = NULL;
        for (int id = 0; id < 3; id++) {
            list[id] = request(IBV_WR_RDMA_WRITE, id, sges, region.peer);
            list[id].next = id < 2 ? &list[id + 1] : NULL;
        }
        if (too_many_pieces) {
            list[1].num_sge = COUNT(sges);
        } else {
            list[1].sg_list = &oversized;
            list[1].send_flags |= IBV_SEND_INLINE;
        }
        /* Drivers disagree on which of the two this is. */
        int error = ibv_post_send(qp, list, &bad);
        CHECK(error == EINVAL || error == ENOMEM);
        CHECK(bad == &list[1]);
        post(qp, IBV_WR_RDMA_WRITE, 3, sges[0], region.peer);
        DONE(qp, 0);
        DONE(qp, 3);
    }
}

CASE(an_opcode_must_suit_the_queue_pair, CORDAGE_ONLY) {
    static const struct {
        enum ibv_qp_type type;
        enum ibv_wr_opcode opcode;
    } unsuitable[] = {
        {IBV_QPT_UC, IBV_WR_RDMA_READ},          {IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD},
        {IBV_QPT_UC, IBV_WR_ATOMIC_CMP_AND_SWP}, {IBV_QPT_UD, IBV_WR_RDMA_WRITE},
        {IBV_QPT_UD, IBV_WR_RDMA_READ},          {IBV_QPT_RC, 99},
    };
    struct region region = new_region(8);
    struct ibv_sge sge = piece(region, 0, 8);
    EACH(pair, unsuitable) {
        step("type %d, opcode %d", pair->type, pair->opcode);
        struct ibv_qp *qp = connected(OPTIONS(.type = pair->type));
        struct ibv_send_wr wr = request(pair->opcode, 1, &sge, region.peer);
        struct ibv_ah_attr path = path_to(address_of(qp));
        if (pair->type == IBV_QPT_UD)
            wr.wr.ud.ah = MADE(ibv_create_ah(pd, &path));
        EQUAL(try_post(qp, wr), EINVAL);
        EQUAL(state_of(qp), IBV_QPS_RTS);
    }
}

CASE(a_receive_queue_holds_what_it_says, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS(.depth = 7));
    struct ibv_qp_cap cap = capacities(qp);
    struct ibv_sge sges[cap.max_recv_sge + 1], one = piece(new_region(1), 0, 1);
    EACH(sge, sges)
        *sge = one;
    EQUAL(try_receive(qp, 0, sges, COUNT(sges)), EINVAL);
    for (unsigned id = 0; id < cap.max_recv_wr; id++)
        post_receive(qp, id, one);
    EQUAL(try_receive(qp, 0, sges, 1), ENOMEM);
}

CASE(a_send_slot_is_free_once_a_completion_at_or_after_it_is_polled, EVERY_PATH | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS(.depth = 8));
    struct region region = new_region(8);
    if (is_target)
        return;
    struct ibv_sge sge = piece(region, 0, 8);
    struct ibv_send_wr quiet = request(IBV_WR_RDMA_WRITE, 0, &sge, region.peer);
    quiet.send_flags = 0;
    enum { FREED = 3 };
    for (unsigned slot = 1; slot <= capacities(qp).max_send_wr; slot++)
        OK(try_post(qp, slot == FREED ? request(IBV_WR_RDMA_WRITE, 1, &sge, region.peer) : quiet));

    /* Time for all of them to be acknowledged, which frees nothing. */
    CHECK(stays_empty(new_cq(NULL), 0.01));
    EQUAL(try_post(qp, quiet), ENOMEM);
    DONE(qp, 1);
    for (int slot = 0; slot < FREED; slot++)
        OK(try_post(qp, quiet));
    EQUAL(try_post(qp, quiet), ENOMEM);
}
