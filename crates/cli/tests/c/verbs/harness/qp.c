/* Making and connecting queue pairs. */
#include "harness.h"

/* On RoCE, index 1 is the interface's IPv4 address. */
static int gid_index(void) { return port.link_layer == IBV_LINK_LAYER_ETHERNET; }

struct ibv_cq *new_cq(struct ibv_comp_channel *channel) {
    return MADE(ibv_create_cq(context, 4 * DEPTH, NULL, channel, 0));
}

struct ibv_qp_init_attr qp_init_attr(struct qp_options options) {
    struct ibv_cq *cq = options.cq ?: new_cq(NULL);
    return (struct ibv_qp_init_attr){
        .send_cq = cq,
        .recv_cq = cq,
        .srq = options.srq,
        .cap = {options.depth, options.depth, MAX_SGE, MAX_SGE, MAX_INLINE},
        .qp_type = options.type,
        .sq_sig_all = options.signal_all,
    };
}

struct ibv_qp *new_qp(struct qp_options options) {
    struct ibv_qp_init_attr init = qp_init_attr(options);
    return MADE(ibv_create_qp(pd, &init));
}

void destroy_qp(struct ibv_qp *qp) {
    struct ibv_cq *cq = qp->send_cq;
    OK(ibv_destroy_qp(qp));
    OK(ibv_destroy_cq(cq));
}

struct address address_of(struct ibv_qp *qp) {
    struct address address = {.qpn = qp->qp_num, .lid = port.lid};
    OK(ibv_query_gid(context, 1, gid_index(), &address.gid));
    return address;
}

struct address peer_of(struct ibv_qp *qp) {
    struct address address = address_of(qp);
    exchange(&address, &address, sizeof address);
    return address;
}

struct ibv_ah_attr path_to(struct address peer) {
    return (struct ibv_ah_attr){
        .dlid = peer.lid,
        .port_num = 1,
        .is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET,
        .grh = {.dgid = peer.gid, .sgid_index = gid_index(), .hop_limit = 1},
    };
}

/* The table in ibv_modify_qp(3). */
static int required_mask(enum ibv_qp_type type, enum ibv_qp_state state) {
    bool reliable = type == IBV_QPT_RC, datagram = type == IBV_QPT_UD;
    switch (state) {
    case IBV_QPS_INIT:
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    case IBV_QPS_RTR:
        return (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
               (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    case IBV_QPS_RTS:
        return IBV_QP_SQ_PSN | (reliable ? IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                                               IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT
                                         : 0);
    default:
        return 0;
    }
}

int transition(struct ibv_qp_attr *attr, enum ibv_qp_state state, struct qp_options options,
               struct address peer) {
    *attr = (struct ibv_qp_attr){
        .qp_state = state,
        .path_mtu = options.mtu,
        .qkey = QKEY,
        .rq_psn = options.psn,
        .sq_psn = options.psn,
        .dest_qp_num = peer.qpn,
        .qp_access_flags = options.rights,
        .ah_attr = path_to(peer),
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = options.min_rnr_timer,
        .port_num = 1,
        .timeout = options.timeout,
        .retry_cnt = options.retry_cnt,
        .rnr_retry = options.rnr_retry,
    };
    return IBV_QP_STATE | required_mask(options.type, state);
}

void connect_qp(struct ibv_qp *qp, struct qp_options options, struct address peer) {
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= options.state; state++) {
        struct ibv_qp_attr attr;
        int mask = transition(&attr, state, options, peer);
        OK(ibv_modify_qp(qp, &attr, mask));
    }
}

struct ibv_qp *connected(struct qp_options options) {
    struct ibv_qp *qp = new_qp(options);
    connect_qp(qp, options, peer_socket >= 0 ? peer_of(qp) : address_of(qp));
    if (peer_socket >= 0)
        barrier();
    return qp;
}

enum ibv_qp_state state_of(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
    return attr.qp_state;
}

void move_to(struct ibv_qp *qp, enum ibv_qp_state state) {
    OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}
