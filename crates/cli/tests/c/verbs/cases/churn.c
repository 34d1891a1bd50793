/* Making and destroying things without end leaks nothing. */
#include "../harness/harness.h"

CASE(registering, SOLO) {
    uint8_t *pages = map_pages(MIB);
    OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, pages, MIB, ALL_RIGHTS))));
    struct usage before = usage();
    for (int round = 0; round < (on_cordage ? 100000 : 1000); round++)
        OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, pages + round, 1 + round % 9000, ALL_RIGHTS))));
    check_no_growth(before);
}

CASE(opening_the_device, UNOPENED) {
    struct usage before = {0};
    for (int round = 0; round < 100; round++) {
        open_device();
        struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
        struct ibv_qp *qp = connected(OPTIONS(.cq = new_cq(channel)));
        OK(try_post(qp, request(IBV_WR_RDMA_WRITE, 1, NULL, (struct remote){0})));
        DONE(qp, 1);
        destroy_qp(qp);
        OK(ibv_destroy_comp_channel(channel));
        close_device();
        if (round == 0)
            before = usage();
    }
    check_no_growth(before);
}

/* Each round leaves a message under way, which the next connection must never see. */
CASE(reconnecting, PAIR) {
    struct region region = new_region(16);
    uint64_t *words = (uint64_t *)region.bytes;
    struct usage before = {0};
    for (uint64_t round = 0; round < (on_cordage ? 2000 : 100); round++) {
        step("round %lu", round);
        struct ibv_qp *qp = connected(OPTIONS(.min_rnr_timer = 1));
        if (is_target) {
            post_receive(qp, round, piece(region, 0, 8));
        } else {
            words[0] = round;
            words[1] = UINT64_MAX;
            post_send(qp, round, piece(region, 0, 8));
            post_send(qp, round, piece(region, 8, 8));
        }
        DONE(qp, round);
        EQUAL(words[0], round);
        destroy_qp(qp);
        if (round == 50)
            before = usage();
    }
    check_no_growth(before);
}
