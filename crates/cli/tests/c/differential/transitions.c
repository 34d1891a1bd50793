/* One queue pair's walk through its states, with right and wrong masks and values. */
#include <stdio.h>

#include "differential.h"

#define FIELD(bit, name) \
    { IBV_QP_##bit, #bit, offsetof(struct ibv_qp_attr, name), sizeof((struct ibv_qp_attr){0}.name) }

/* The attributes that are plain numbers, and which a query gives back as they were set. */
static const struct field {
    int bit;
    const char *name;
    size_t offset, size;
} fields[] = {
    FIELD(ACCESS_FLAGS, qp_access_flags),
    FIELD(PKEY_INDEX, pkey_index),
    FIELD(PORT, port_num),
    FIELD(QKEY, qkey),
    FIELD(PATH_MTU, path_mtu),
    FIELD(TIMEOUT, timeout),
    FIELD(RETRY_CNT, retry_cnt),
    FIELD(RNR_RETRY, rnr_retry),
    FIELD(RQ_PSN, rq_psn),
    FIELD(MAX_QP_RD_ATOMIC, max_rd_atomic),
    FIELD(MIN_RNR_TIMER, min_rnr_timer),
    FIELD(SQ_PSN, sq_psn),
    FIELD(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
};

static const int other_bits[] = {IBV_QP_CUR_STATE, IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_AV,
                                 IBV_QP_DEST_QPN,  IBV_QP_PATH_MIG_STATE,      IBV_QP_CAP};

static struct qp_options choose_options(enum ibv_qp_type type) {
    struct qp_options options = OPTIONS(.type = type, .depth = 32);
    options.rights = below(8) << 1;
    options.mtu = IBV_MTU_256 + below(5);
    options.timeout = below(32);
    options.retry_cnt = below(8);
    options.rnr_retry = below(8);
    options.min_rnr_timer = below(32);
    options.psn = below(1 << 27);
    return options;
}

static void spoil_value(struct ibv_qp_attr *attr, int mask) {
    if (mask & IBV_QP_PORT && mistake(12, "port"))
        attr->port_num = 2 * below(2);
    if (mask & IBV_QP_PKEY_INDEX && mistake(20, "pkey-index"))
        attr->pkey_index = 999;
    if (mask & IBV_QP_PATH_MTU && mistake(16, "mtu"))
        attr->path_mtu = IBV_MTU_4096 + 1;
    if (mask & IBV_QP_AV && mistake(16, "path-port"))
        attr->ah_attr.port_num = 2;
    if (mask & IBV_QP_AV && mistake(16, "gid-index"))
        attr->ah_attr.is_global = true, attr->ah_attr.grh.sgid_index = 200;
    if (mask & IBV_QP_TIMEOUT && mistake(12, "timeout"))
        attr->timeout = 32;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC && mistake(12, "reads"))
        attr->max_rd_atomic = limits.max_qp_init_rd_atom + 1;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC && mistake(8, "peer-reads"))
        attr->max_dest_rd_atomic = limits.max_qp_rd_atom + 1;
}

/* Ends the line with the state and the attributes that have just been set. */
static void describe(struct ibv_qp *qp, int mask) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    char text[512], *end = text;
    *end = 0;
    OK(ibv_query_qp(qp, &attr, IBV_QP_STATE | mask, &init));
    EACH(field, fields) {
        uint32_t value = 0;
        memcpy(&value, (char *)&attr + field->offset, field->size);
        if (mask & field->bit)
            end += sprintf(end, " %s %#x", field->name, value);
    }
    result("ok, %s%s", state_name(attr.qp_state), text);
}

static void modify(struct ibv_qp *qp, enum ibv_qp_state from) {
    enum ibv_qp_state to = from < IBV_QPS_SQD ? from + 1 : one_in(2) ? from - 1 : IBV_QPS_RESET;
    if (one_in(3))
        to = one_in(2) ? from : below(IBV_QPS_ERR + 1);
    struct ibv_qp_attr attr;
    int mask = transition(&attr, to, choose_options(qp->qp_type), address_of(qp));
    attr.cur_qp_state = from;
    if (to != from + 1 && !one_in(5))
        mask = to == from && one_in(3) ? 0 : IBV_QP_STATE;
    if (one_in(to == from ? 1 : 4))
        mask ^= one_in(4) ? ANY(other_bits) : ANY(fields).bit;
    say("ibv_modify_qp %s %s to %s mask %#x", type_name(qp->qp_type), state_name(from),
        mask & IBV_QP_STATE ? state_name(to) : "no state", mask);
    spoil_value(&attr, mask);
    int error = ibv_modify_qp(qp, &attr, mask);
    if (error)
        returned(error);
    else
        describe(qp, mask);
}

void transitions_episode(void) {
    static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
    struct ibv_qp *qp = new_qp(choose_options(ANY(types)));
    enum ibv_qp_state state = IBV_QPS_RESET;
    unsigned posted = 0;
    for (int call = 0; call < 24; call++) {
        modify(qp, state);
        state = state_of(qp);
        if (one_in(4)) {
            say("ibv_post_recv %d in %s", call, state_name(state));
            posted += returned(try_receive(qp, call, NULL, 0));
        }
        /* Soft-RoCE notices a receive posted in the error state only at the next modification. */
        if (state == IBV_QPS_ERR && !on_cordage)
            move_to(qp, state);
        for (; state == IBV_QPS_ERR && posted; posted--) {
            struct ibv_wc wc = next_completion(qp->recv_cq);
            report("receive", &wc, qp->qp_type);
        }
        posted *= state != IBV_QPS_RESET;
    }
    /* This comes last because Soft-RoCE keeps a send that it refuses, and carries it out later. */
    if (qp->qp_type != IBV_QPT_UD && (state < IBV_QPS_RTS || state == IBV_QPS_ERR)) {
        say("ibv_post_send in %s", state_name(state));
        if (returned(try_post(qp, request(IBV_WR_SEND, 1, NULL, (struct remote){0}))) &&
            state == IBV_QPS_ERR) {
            struct ibv_wc wc = next_completion(qp->send_cq);
            report("send", &wc, qp->qp_type);
        }
    }
    destroy_qp(qp);
}
