/*
 * Two queue pairs take turns to post a burst of requests, until one of them fails.
 *
 * A burst ends with a signalled request, and is over before anything is reported, so that timing
 * does not show. On an unreliable service a last message marks the end for the receiver too.
 */
#include <sched.h>

#include "differential.h"

#define BURST 4
#define MARK 0xffffffff

static struct qp_options options;
static struct ibv_ah *handle;
static struct region headers;
static uint64_t next_id;

static size_t choose_length(void) {
    size_t most = options.type == IBV_QPT_UD ? 1024 : 12000, length;
    if (one_in(10))
        return 0;
    if (one_in(2))
        return 1 + below(one_in(2) ? MAX_INLINE : most);
    length = 255 + below(3);
    length += (256 << below(6)) - 256;
    return length < most ? length : most;
}

static void give_receive(struct end *end) {
    struct ibv_sge list[MAX_SGE] = {piece(headers, 0, GRH)};
    int count = options.type == IBV_QPT_UD;
    say("%s receive %lu", end->name, next_id);
    int pieces = choose_list(end, list + count, mistake(60, "short") ? 100 : 12000, true);
    spoil_list(end, list + count, pieces, true);
    count += pieces;
    end->receives += returned(try_receive(end->qp, next_id++, list, count));
}

static void address_to(struct ibv_send_wr *wr, struct end *to) {
    if (options.type == IBV_QPT_UD) {
        wr->wr.ud.ah = handle;
        wr->wr.ud.remote_qpn = to->qp->qp_num;
        wr->wr.ud.remote_qkey = QKEY;
    }
}

static const struct operation {
    enum ibv_wr_opcode opcode;
    const char *name;
    bool remote, fetches, received;
} operations[] = {
    {IBV_WR_SEND, "SEND", false, false, true},
    {IBV_WR_SEND_WITH_IMM, "SEND_WITH_IMM", false, false, true},
    {IBV_WR_RDMA_WRITE, "WRITE", true, false, false},
    {IBV_WR_RDMA_WRITE_WITH_IMM, "WRITE_WITH_IMM", true, false, true},
    {IBV_WR_RDMA_READ, "READ", true, true, false},
    {IBV_WR_ATOMIC_CMP_AND_SWP, "CMP_AND_SWP", true, true, false},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, "FETCH_AND_ADD", true, true, false},
};

static const struct operation *choose_operation(void) {
    return &operations[below(options.type == IBV_QPT_UD ? 2 : options.type == IBV_QPT_UC ? 4 : 7)];
}

static bool post_request(struct end *from, struct end *to, const struct operation *operation,
                         int flags, bool first) {
    bool atomic = operation->fetches && operation->opcode != IBV_WR_RDMA_READ;
    size_t length = atomic ? 8 : choose_length();
    struct ibv_sge list[MAX_SGE] = {{from->whole.iova + below(1000), length, 0}};
    int count = 1;
    say("%s %s %lu", from->name, operation->name, next_id);
    if (!operation->fetches && length <= MAX_INLINE && one_in(2)) {
        say(" %zu bytes inline", length);
        flags |= IBV_SEND_INLINE;
        /* No fence delays this copy, so it must not be of memory that a READ may be filling. */
        static char payload[MAX_INLINE];
        fill(payload, length, next_id);
        list[0].addr = (uintptr_t)payload;
    } else if (atomic) {
        list[0].lkey = (mistake(60, "local-right") ? from->bare : from->whole).mr->lkey;
    } else {
        count = choose_list(from, list, length, operation->fetches);
        /* Soft-RoCE answers a local error with a flush, which could catch earlier requests. */
        if (first)
            spoil_list(from, list, count, operation->fetches);
    }
    struct remote remote =
        operation->remote ? choose_remote(to, length, atomic) : (struct remote){0};
    struct ibv_send_wr wr = request(operation->opcode, next_id++, list, remote);
    wr.num_sge = count;
    wr.send_flags = flags;
    wr.imm_data = below(1 << 27);
    address_to(&wr, to);
    if (atomic) {
        wr.wr.atomic.compare_add = below(1 << 27);
        wr.wr.atomic.swap = below(1 << 27);
    }
    /* Only a burst's first request can know what the word holds. */
    uint64_t offset = remote.address - to->whole.iova;
    if (atomic && first && remote.key == to->whole.mr->rkey && offset <= ARENA - 8)
        memcpy(&wr.wr.atomic.compare_add, to->bytes + offset, 8);
    if (options.type == IBV_QPT_UD && mistake(15, "qkey"))
        wr.wr.ud.remote_qkey++;
    return returned(try_post(from->qp, wr));
}

/* Binds one of `from`'s windows, or invalidates one at either end. */
static bool post_window_request(struct end *from, struct end *to) {
    struct window *window = &ANY(from->windows), *theirs = &to->windows[1];
    struct ibv_send_wr wr = request(IBV_WR_BIND_MW, next_id, NULL, (struct remote){0});
    if (options.type == IBV_QPT_RC && theirs->length && one_in(2)) {
        give_receive(to);
        say("%s SEND_WITH_INV %lu", from->name, wr.wr_id = next_id++);
        wr.opcode = IBV_WR_SEND_WITH_INV;
        wr.invalidate_rkey = mistake(5, "stale-key") ? to->stale_key : theirs->key;
        theirs->length = 0;
        return returned(try_post(from->qp, wr));
    }
    if (window->length && one_in(20) != (window->mw->type == IBV_MW_TYPE_2)) {
        say("%s LOCAL_INV %lu type %d on %s", from->name, next_id++, window->mw->type,
            type_name(options.type));
        wr.opcode = IBV_WR_LOCAL_INV;
        wr.invalidate_rkey = mistake(8, "stale-key") ? from->stale_key : window->key;
        window->length = 0;
        return returned(try_post(from->qp, wr));
    }
    say("%s BIND_MW %lu%s", from->name, next_id++, window->length ? " again" : "");
    struct ibv_mw_bind_info info = choose_binding(from, window);
    int error;
    if (window->mw->type == IBV_MW_TYPE_1) {
        error =
            ibv_bind_mw(from->qp, window->mw, &(struct ibv_mw_bind){wr.wr_id, wr.send_flags, info});
    } else {
        wr.bind_mw.mw = window->mw;
        wr.bind_mw.rkey = ibv_inc_rkey(window->key);
        wr.bind_mw.bind_info = info;
        if (!(error = try_post(from->qp, wr)))
            window->mw->rkey = wr.bind_mw.rkey;
    }
    if (!error)
        *window = (struct window){window->mw, window->mw->rkey, info.addr, info.length};
    return returned(error);
}

/* Returns whether the burst's last request was taken. */
static bool post_burst(struct end *from, struct end *to) {
    bool reliable = options.type == IBV_QPT_RC;
    if (options.type != IBV_QPT_UD && one_in(4))
        return post_window_request(from, to);

    const struct operation *burst[BURST];
    unsigned count = 1 + below(BURST), needed = !reliable;
    for (unsigned i = 0; i < count; i++) {
        burst[i] = choose_operation();
        needed += burst[i]->received;
    }
    for (needed -= reliable && needed && one_in(40); to->receives < needed;)
        give_receive(to);
    bool taken = false;
    for (unsigned i = 0; i < count; i++) {
        int flags = one_in(2) || i == count - 1 ? IBV_SEND_SIGNALED : 0;
        /* Without a fence, a request may change what an earlier READ reads. */
        taken = post_request(from, to, burst[i], flags | (i && reliable ? IBV_SEND_FENCE : 0), !i);
    }
    return taken;
}

static bool comes_to_fail(struct ibv_qp *qp) {
    for (double end = now() + 2; state_of(qp) != IBV_QPS_ERR && now() < end;)
        sched_yield();
    return state_of(qp) == IBV_QPS_ERR;
}

/* Reports the completions up to the last request's, and returns the first error among them. */
static enum ibv_wc_status await_sends(struct end *from) {
    enum ibv_wc_status status = IBV_WC_SUCCESS;
    struct ibv_wc wc;
    do {
        wc = next_completion(from->qp->send_cq);
        EQUAL(wc.qp_num, from->qp->qp_num);
        report("send", &wc, options.type);
        status = status ?: wc.status;
    } while (wc.wr_id != next_id - 1);
    return status;
}

/* Reports the receive completions that are there, or all up to the mark or an error. */
static bool take_receives(struct end *to, bool marked) {
    struct ibv_wc wc;
    while (marked ? wc = next_completion(to->qp->recv_cq),
           true   : ibv_poll_cq(to->qp->recv_cq, 1, &wc) > 0) {
        EQUAL(wc.qp_num, to->qp->qp_num);
        report("receive", &wc, options.type);
        to->receives--;
        if (wc.status != IBV_WC_SUCCESS)
            return false;
        marked &= !(wc.wc_flags & IBV_WC_WITH_IMM && wc.imm_data == MARK);
    }
    return true;
}

/* Returns whether both ends are still sound. */
static bool take_turn(struct end *from, struct end *to) {
    if (!post_burst(from, to))
        return false;
    enum ibv_wc_status status = await_sends(from);
    bool marked = options.type != IBV_QPT_RC && !status && to->receives;
    if (marked) {
        struct ibv_send_wr mark =
            request(IBV_WR_SEND_WITH_IMM, next_id++, NULL, (struct remote){0});
        mark.imm_data = MARK;
        address_to(&mark, to);
        OK(try_post(from->qp, mark));
        OK(await_sends(from));
    }
    if (status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_REM_OP_ERR) {
        say("the responder");
        result("%s", comes_to_fail(to->qp) ? "fails" : "goes on");
    }
    if (status) {
        say("the %s requester", type_name(options.type));
        result("%s", state_name(state_of(from->qp)));
        /* What an unreliable sender sent before its error may still be on its way. */
        if (options.type != IBV_QPT_RC)
            return false;
        move_to(to->qp, IBV_QPS_ERR);
    }
    bool sound = take_receives(to, marked) && !status;
    while (status && !to->qp->srq && to->receives)
        take_receives(to, true);
    /* After any other error, what the request's buffers hold is undefined. */
    if (sound || status == IBV_WC_REM_ACCESS_ERR) {
        say("memory");
        result("%08x %08x", checksum(from), checksum(to));
    }
    return sound;
}

static void open_end(struct end *end, struct ibv_pd *foreign) {
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = 64, .max_sge = MAX_SGE}};
    struct ibv_qp_init_attr init = qp_init_attr(options);
    init.recv_cq = new_cq(NULL);
    if (options.type != IBV_QPT_UC && one_in(3))
        init.srq = MADE(ibv_create_srq(pd, &shared));
    say("%s ibv_create_qp %s%s, MTU %d, rights %#x", end->name, type_name(options.type),
        init.srq ? " shared" : "", 128 << options.mtu, options.rights);
    end->qp = MADE(made(ibv_create_qp(pd, &init)));
    register_memory(end, foreign);
}

static void close_end(struct end *end) {
    struct ibv_cq *cq = end->qp->recv_cq;
    struct ibv_srq *srq = end->qp->srq;
    release_memory(end);
    destroy_qp(end->qp);
    OK(ibv_destroy_cq(cq));
    if (srq)
        OK(ibv_destroy_srq(srq));
}

void traffic_episode(void) {
    options = OPTIONS(.depth = 64, .rnr_retry = 0, .min_rnr_timer = 1, .timeout = 17);
    options.type = !one_in(3) ? IBV_QPT_RC : one_in(2) ? IBV_QPT_UC : IBV_QPT_UD;
    options.mtu = IBV_MTU_256 + below(5);
    options.signal_all = one_in(5);
    options.psn = 0xffffff - below(100);
    options.rights = one_in(10) ? below(8) << 1 : 7 << 1;
    next_id = 1;

    struct ibv_pd *foreign = MADE(ibv_alloc_pd(context));
    struct end ends[] = {{.name = "A"}, {.name = "B"}};
    EACH(end, ends)
        open_end(end, foreign);
    for (int side = 0; side < 2; side++)
        connect_qp(ends[side].qp, options, address_of(ends[!side].qp));
    /* Route headers differ between link layers, so they land outside the memory that is compared.
     */
    headers = new_region(GRH);
    struct ibv_ah_attr path = path_to(address_of(ends[0].qp));
    path.is_global = true;
    handle = MADE(ibv_create_ah(pd, &path));

    for (int turn = 0, side = 0; turn < 16 && take_turn(&ends[side], &ends[!side]); turn++)
        side = below(2);

    EACH(end, ends)
        move_to(end->qp, IBV_QPS_ERR);
    EACH(end, ends)
        close_end(end);
    OK(ibv_destroy_ah(handle));
    OK(ibv_dereg_mr(headers.mr));
    OK(munmap(headers.bytes, GRH));
    OK(ibv_dealloc_pd(foreign));
}
