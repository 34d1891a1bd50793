/* Making and destroying objects in any order, with good and bad arguments. */
#include "differential.h"

#define SLOTS 2

static struct ibv_pd *pds[SLOTS];
static struct ibv_comp_channel *channels[SLOTS];
static struct ibv_cq *cqs[SLOTS];
static struct ibv_srq *srqs[SLOTS];
static struct ibv_qp *qps[SLOTS];
static struct ibv_mr *mrs[SLOTS];
static struct ibv_mw *mws[SLOTS];
static struct ibv_ah *ahs[SLOTS];
static bool closing;

/* Returns from the caller, having tried to destroy the object if there is one. */
#define DESTROY_IF_MADE(objects, slot, destroy) \
    if (objects[slot]) {                        \
        say(#destroy " %d", slot);              \
        if (returned(destroy(objects[slot])))   \
            objects[slot] = NULL;               \
        return;                                 \
    } else if (closing)                         \
    return

static void domain(int slot) {
    DESTROY_IF_MADE(pds, slot, ibv_dealloc_pd);
    say("ibv_alloc_pd %d", slot);
    pds[slot] = made(ibv_alloc_pd(context));
}

static void channel(int slot) {
    DESTROY_IF_MADE(channels, slot, ibv_destroy_comp_channel);
    say("ibv_create_comp_channel %d", slot);
    channels[slot] = made(ibv_create_comp_channel(context));
}

static int choose_cq_size(void) {
    return mistake(10, "empty")       ? 0
           : mistake(10, "negative")  ? -1
           : mistake(10, "too-large") ? limits.max_cqe + 1
                                      : 1 + (int)below(300);
}

static void completion_queue(int slot) {
    DESTROY_IF_MADE(cqs, slot, ibv_destroy_cq);
    say("ibv_create_cq %d", slot);
    int size = choose_cq_size();
    int vector = mistake(10, "vector") ? context->num_comp_vectors : 0;
    cqs[slot] = made(ibv_create_cq(context, size, NULL, ANY(channels), vector));
    CHECK(!cqs[slot] || cqs[slot]->cqe >= size);
}

static void resize(int slot) {
    if (!cqs[slot])
        return;
    say("ibv_resize_cq %d", slot);
    int size = choose_cq_size();
    CHECK(!returned(ibv_resize_cq(cqs[slot], size)) || cqs[slot]->cqe >= size);
}

static void shared_queue(int slot) {
    DESTROY_IF_MADE(srqs, slot, ibv_destroy_srq);
    struct ibv_pd *owner = ANY(pds);
    if (!owner)
        return;
    say("ibv_create_srq %d", slot);
    struct ibv_srq_attr asked = {.max_wr = 10 + below(100)};
    asked.max_wr = mistake(8, "empty") ? 0 : asked.max_wr;
    asked.max_wr = mistake(8, "too-large") ? limits.max_srq_wr + 1u : asked.max_wr;
    asked.max_sge = mistake(8, "pieces") ? limits.max_srq_sge + 1u : 1 + below(4);
    struct ibv_srq_init_attr init = {.attr = asked};
    if ((srqs[slot] = made(ibv_create_srq(owner, &init))))
        CHECK(init.attr.max_wr >= asked.max_wr && init.attr.max_sge >= asked.max_sge);
}

static void change_shared_queue(int slot) {
    if (!srqs[slot])
        return;
    int mask = one_in(2) ? IBV_SRQ_LIMIT : IBV_SRQ_MAX_WR;
    say("ibv_modify_srq %d %s", slot, mask == IBV_SRQ_LIMIT ? "limit" : "size");
    struct ibv_srq_attr attr = {.max_wr = 10 + below(100)};
    attr.srq_limit = below(10);
    if (mistake(4, "too-large"))
        attr.max_wr = attr.srq_limit = limits.max_srq_wr + 1;
    returned(ibv_modify_srq(srqs[slot], &attr, mask));
    OK(ibv_query_srq(srqs[slot], &attr));
    say("ibv_query_srq %d", slot);
    result("limit %u", attr.srq_limit);
}

static void queue_pair(int slot) {
    static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
    DESTROY_IF_MADE(qps, slot, ibv_destroy_qp);
    struct ibv_pd *owner = ANY(pds);
    struct ibv_qp_init_attr init = {.qp_type = ANY(types)};
    init.send_cq = ANY(cqs);
    init.recv_cq = ANY(cqs);
    init.srq = ANY(srqs);
    if (!owner || !init.send_cq || !init.recv_cq)
        return;
    say("ibv_create_qp %d %s%s", slot, type_name(init.qp_type), init.srq ? " shared" : "");
    struct ibv_qp_cap asked;
    asked.max_send_wr = mistake(12, "sends") ? limits.max_qp_wr + 1u : below(50);
    asked.max_recv_wr = mistake(12, "receives") ? limits.max_qp_wr + 1u : below(50);
    asked.max_send_sge = mistake(12, "send-pieces") ? limits.max_sge + 1u : below(5);
    asked.max_recv_sge = mistake(12, "receive-pieces") ? limits.max_sge + 1u : below(5);
    asked.max_inline_data = mistake(12, "inline") ? MIB : below(200);
    init.cap = asked;
    if (mistake(12, "type"))
        init.qp_type = 77;
    if (!(qps[slot] = made(ibv_create_qp(owner, &init))))
        return;
    CHECK(init.cap.max_send_wr >= asked.max_send_wr && init.cap.max_send_sge >= asked.max_send_sge);
    CHECK(init.cap.max_inline_data >= asked.max_inline_data);
    CHECK(init.srq || init.cap.max_recv_wr >= asked.max_recv_wr);
    CHECK(init.srq || init.cap.max_recv_sge >= asked.max_recv_sge);
}

static void region(int slot) {
    /* Two writable pages, a read-only one and one without access. */
    static uint8_t *pages;
    size_t page = getpagesize();
    if (!pages) {
        pages = map_pages(4 * page);
        OK(mprotect(pages + 2 * page, page, PROT_READ));
        OK(mprotect(pages + 3 * page, page, PROT_NONE));
    }
    DESTROY_IF_MADE(mrs, slot, ibv_dereg_mr);
    struct ibv_pd *owner = ANY(pds);
    if (!owner)
        return;
    unsigned rights = below(32);
    rights |= one_in(2) ? IBV_ACCESS_LOCAL_WRITE : 0;
    say("ibv_reg_mr %d rights %#x", slot, rights);
    uint8_t *start = pages + below(page);
    size_t length = 1 + below(page);
    if (mistake(6, "read-only"))
        length += 2 * page - (start - pages);
    else if (mistake(10, "no-access"))
        length += 3 * page - (start - pages);
    else if (mistake(15, "null"))
        start = NULL;
    else if (mistake(15, "empty"))
        length = 0;
    else if (mistake(15, "wrapping"))
        length = SIZE_MAX - page;
    else if (mistake(15, "unknown-right"))
        rights |= 1 << 15;
    mrs[slot] = made(ibv_reg_mr(owner, start, length, rights));
}

static void window(int slot) {
    DESTROY_IF_MADE(mws, slot, ibv_dealloc_mw);
    struct ibv_pd *owner = ANY(pds);
    if (!owner)
        return;
    say("ibv_alloc_mw %d", slot);
    mws[slot] = made(ibv_alloc_mw(owner, mistake(6, "type") ? 3 : 1 + below(2)));
}

static void address_handle(int slot) {
    DESTROY_IF_MADE(ahs, slot, ibv_destroy_ah);
    struct ibv_pd *owner = ANY(pds);
    if (!owner)
        return;
    say("ibv_create_ah %d", slot);
    struct ibv_ah_attr attr = path_to(address_of(&(struct ibv_qp){0}));
    attr.is_global = true;
    if (mistake(6, "port"))
        attr.port_num = 2;
    else if (mistake(6, "gid-index"))
        attr.grh.sgid_index = 200;
    ahs[slot] = made(ibv_create_ah(owner, &attr));
}

static void query(int slot) {
    struct ibv_port_attr attr;
    union ibv_gid gid;
    __be16 pkey;
    int number = below(3);
    say("ibv_query_port %d", number);
    returned(ibv_query_port(context, number, &attr));
    say("ibv_query_gid %d %s", number, slot ? "past the end" : "first");
    result("%d", ibv_query_gid(context, number, slot * port.gid_tbl_len, &gid));
    say("ibv_query_pkey %d %s", number, slot ? "past the end" : "first");
    result("%d", ibv_query_pkey(context, number, slot * port.pkey_tbl_len, &pkey) ?: pkey);
}

void objects_episode(void) {
    /* Each before those that it needs. */
    static void (*const kinds[])(int) = {queue_pair,     shared_queue,     region,  window,
                                         address_handle, completion_queue, channel, domain};
    static void (*const others[])(int) = {queue_pair, region, resize, change_shared_queue, query};
    closing = false;
    for (int slot = 0; slot < SLOTS; slot++) {
        domain(slot);
        completion_queue(slot);
    }
    for (int call = 0; call < 40; call++) {
        int slot = below(SLOTS);
        (one_in(3) ? ANY(others) : ANY(kinds))(slot);
    }
    closing = true;
    EACH(kind, kinds)
        for (int slot = 0; slot < SLOTS; slot++)
            (*kind)(slot);
}
