/* Ports that go down, and queue pairs and devices that are killed. */
#include "rules.h"

static void expect_port(enum ibv_event_type type, enum ibv_port_state state) {
    EQUAL(expect_event(type).element.port_num, 1);
    OK(ibv_query_port(context, 1, &port));
    EQUAL(port.state, state);
}

static void write_once(struct ibv_qp *qp, struct region region, enum ibv_wc_status status) {
    post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 8), remote_at(region, 8));
    EXPECT(qp, 1, status);
}

CASE(a_port_goes_down_and_comes_up, PAIR) {
    struct ibv_qp *lost = connected(IMPATIENT()), *kept = connected(OPTIONS());
    struct region region = new_region(KIB);
    if (is_target) {
        add_rule("port-down");
        expect_port(IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
    }
    barrier();
    write_once(lost, region, IBV_WC_RETRY_EXC_ERR);
    barrier();
    if (is_target) {
        add_rule("port-up");
        expect_port(IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
        add_rule("port-down");
        expect_port(IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
        EQUAL(clear_rules(), 3);
        expect_port(IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
    }
    barrier();
    write_once(kept, region, IBV_WC_SUCCESS);
}

CASE(retries_outlast_a_short_outage, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(KIB);
    add_rule("port-down:nth=2,for=200ms");
    write_once(qp, region, IBV_WC_SUCCESS);
    CHECK(!is_readable(context->async_fd, 0));
    double start = now();
    write_once(qp, region, IBV_WC_SUCCESS);
    CHECK(now() - start >= 0.200);
    expect_event(IBV_EVENT_PORT_ERR);
    expect_port(IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
    EQUAL(clear_rules(), 1);
}

CASE(a_timed_rule_needs_no_traffic, SOLO) {
    double start = now();
    add_rule("port-down:after=200ms");
    expect_port(IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
    CHECK(now() - start >= 0.200);
    EQUAL(clear_rules(), 1);
}

CASE(the_named_queue_pair_is_killed, SOLO) {
    struct ibv_qp *victim = connected(OPTIONS()), *other = connected(OPTIONS());
    struct region region = new_region(KIB);
    post_receive(victim, 5, piece(region, 0, 8));
    add_rule("kill-qp:qp=%u", victim->qp_num);
    CHECK(expect_event(IBV_EVENT_QP_FATAL).element.qp == victim);
    EXPECT(victim, 5, IBV_WC_WR_FLUSH_ERR);
    write_once(other, region, IBV_WC_SUCCESS);
    move_to(victim, IBV_QPS_RESET);
    connect_qp(victim, OPTIONS(), address_of(victim));
    write_once(victim, region, IBV_WC_SUCCESS);
    EQUAL(clear_rules(), 1);
}

CASE(an_operation_kills_its_own_queue_pair, SOLO) {
    struct ibv_qp *qp = connected(OPTIONS()), *other = connected(OPTIONS());
    struct region region = new_region(KIB);
    add_rule("kill-qp:op=write,nth=2");
    write_once(other, region, IBV_WC_SUCCESS);
    write_once(qp, region, IBV_WC_WR_FLUSH_ERR);
    CHECK(expect_event(IBV_EVENT_QP_FATAL).element.qp == qp);
    add_rule("kill-qp:op=recv");
    post_receive(other, 2, piece(region, 0, 8));
    post_send(other, 3, piece(region, 8, 8));
    DONE(other, 2);
    CHECK(expect_event(IBV_EVENT_QP_FATAL).element.qp == other);
    EQUAL(clear_rules(), 2);
}

CASE(a_killed_device_falls_silent_and_can_be_opened_anew, PAIR) {
    struct ibv_qp *qp = connected(IMPATIENT());
    struct region region = new_region(KIB);
    if (is_target) {
        post_receive(qp, 5, piece(region, 0, 8));
        add_rule("kill-device");
        expect_event(IBV_EVENT_DEVICE_FATAL);
        EXPECT(qp, 5, IBV_WC_WR_FLUSH_ERR);
        REFUSED(ibv_reg_mr(pd, region.bytes, KIB, 0), EIO);
    }
    barrier();
    write_once(qp, region, is_target ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
    if (is_target) {
        OK(ibv_close_device(context));
        open_device();
    }
    write_once(connected(OPTIONS()), new_region(KIB), IBV_WC_SUCCESS);
    barrier();
    CHECK(!is_target || clear_rules() == 1);
}
