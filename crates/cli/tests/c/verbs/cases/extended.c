/* The verbs beyond the basic set. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <time.h>

#include "../harness/harness.h"

static struct ibv_qp *extended_qp(struct ibv_pd *domain, struct qp_options options) {
    struct ibv_qp_init_attr plain = qp_init_attr(options);
    struct ibv_qp_init_attr_ex attr = {0};
    memcpy(&attr, &plain, sizeof plain);
    attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attr.pd = domain;
    attr.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
    return MADE(ibv_create_qp_ex(context, &attr));
}

static void write_inline(struct ibv_qp_ex *qp, struct remote to, uint8_t value, size_t length) {
    uint8_t bytes[2 * KIB];
    memset(bytes, value, length);
    qp->wr_id = value;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, to.key, to.address);
    ibv_wr_set_inline_data(qp, bytes, length);
}

CASE(a_batch_is_posted_whole_or_not_at_all, EVERY_PATH | CORDAGE_ONLY) {
    struct qp_options options = OPTIONS(.cq = new_cq(NULL));
    struct ibv_qp *qp = extended_qp(pd, options);
    connect_qp(qp, options, peer_of(qp));
    struct region region = new_region(4);
    if (!is_target) {
        struct ibv_qp_ex *batch = MADE(ibv_qp_to_qp_ex(qp));
        ibv_wr_start(batch);
        write_inline(batch, remote_at(region, 0), 1, 1);
        ibv_wr_abort(batch);
        ibv_wr_start(batch);
        write_inline(batch, remote_at(region, 1), 2, 1);
        write_inline(batch, remote_at(region, 1), 2, 2 * KIB);
        EQUAL(ibv_wr_complete(batch), EINVAL);
        ibv_wr_start(batch);
        write_inline(batch, remote_at(region, 2), 3, 1);
        write_inline(batch, remote_at(region, 3), 4, 1);
        OK(ibv_wr_complete(batch));
        DONE(qp, 3);
        DONE(qp, 4);
    }
    barrier();
    CHECK(!is_target || !memcmp(region.bytes, "\0\0\3\4", 4));
}

static uint64_t device_clock(void) {
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(context, &values));
    return values.raw_clock.tv_nsec;
}

CASE(a_timestamp_is_on_the_devices_clock, SOLO | CORDAGE_ONLY) {
    struct ibv_cq_init_attr_ex attr = {
        .cqe = 4,
        .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    };
    struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(context, &attr));
    struct ibv_qp *qp = connected(OPTIONS(.cq = ibv_cq_ex_to_cq(cq)));
    struct region region = new_region(16);
    struct ibv_poll_cq_attr plain = {0};
    EQUAL(ibv_start_poll(cq, &plain), ENOENT);
    uint64_t before = device_clock();
    post(qp, IBV_WR_RDMA_WRITE, 7, piece(region, 0, 8), remote_at(region, 8));
    while (ibv_start_poll(cq, &plain))
        ;
    EQUAL(cq->wr_id, 7);
    EQUAL(ibv_wc_read_opcode(cq), IBV_WC_RDMA_WRITE);
    uint64_t stamp = ibv_wc_read_completion_ts(cq);
    CHECK(before <= stamp && stamp <= device_clock());
    CHECK(labs(time(NULL) - (long)(ibv_wc_read_completion_wallclock_ns(cq) / 1000000000)) < 60);
    EQUAL(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}

static void *counted_alloc(struct ibv_pd *domain, void *live, size_t size, size_t alignment,
                           uint64_t kind) {
    (void)domain, (void)kind;
    ++*(int *)live;
    return memset(aligned_alloc(alignment, size), 0, size);
}

static void counted_free(struct ibv_pd *domain, void *live, void *memory, uint64_t kind) {
    (void)domain, (void)kind;
    --*(int *)live;
    free(memory);
}

CASE(a_parent_domain_allocates_through_its_callbacks, SOLO | CORDAGE_ONLY) {
    int live = 0;
    struct ibv_parent_domain_init_attr attr = {
        .pd = pd,
        .td = MADE(ibv_alloc_td(context, &(struct ibv_td_init_attr){0})),
        .comp_mask =
            IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        .alloc = counted_alloc,
        .free = counted_free,
        .pd_context = &live,
    };
    struct ibv_pd *parent = MADE(ibv_alloc_parent_domain(context, &attr));
    struct qp_options options = OPTIONS(.cq = new_cq(NULL));
    struct ibv_qp *qp = extended_qp(parent, options);
    CHECK(live > 0);
    connect_qp(qp, options, address_of(qp));
    struct region region = new_region(16);
    post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 8), remote_at(region, 8));
    DONE(qp, 1);
    EQUAL(ibv_dealloc_td(attr.td), EBUSY);
    EQUAL(ibv_dealloc_pd(parent), EBUSY);
    destroy_qp(qp);
    EQUAL(live, 0);
    OK(ibv_dealloc_pd(parent));
    OK(ibv_dealloc_td(attr.td));
}

CASE(device_memory_is_addressed_from_zero, EVERY_PATH | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct ibv_dm *dm = MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 64}));
    struct region window =
        share(MADE(ibv_reg_dm_mr(pd, dm, 16, 32, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED)));
    struct region region = new_region(8);
    if (!is_target) {
        fill(region.bytes, 8, 1);
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 8), (struct remote){8, window.peer.key});
        DONE(qp, 1);
    }
    barrier();
    OK(ibv_memcpy_from_dm(region.bytes, dm, 24, 8));
    CHECK(is_target ? holds(region.bytes, 8, 1) : is_zero(region.bytes, 8));
    EQUAL(ibv_free_dm(dm), EBUSY);
    REFUSED(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = MIB}), ENOMEM);
}

CASE(a_region_answers_to_its_iova, EVERY_PATH) {
    enum { IOVA = 0x70000 };
    struct ibv_qp *qp = connected(OPTIONS());
    uint8_t *bytes = map_pages(16);
    struct region target = share(MADE(ibv_reg_mr_iova(pd, bytes, 16, IOVA, ALL_RIGHTS)));
    struct region region = new_region(8);
    if (!is_target) {
        fill(region.bytes, 8, 1);
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 8),
             (struct remote){IOVA + 8, target.peer.key});
        DONE(qp, 1);
    }
    barrier();
    CHECK(!is_target || (is_zero(bytes, 8) && holds(bytes + 8, 8, 1)));
}

CASE(an_xrc_target_can_be_opened_by_another_process, PAIR | CORDAGE_ONLY) {
    struct ibv_xrcd_init_attr domain = {
        .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
        .fd = open("/proc/self/exe", O_RDONLY),
        .oflags = O_CREAT,
    };
    struct ibv_xrcd *xrcd = MADE(ibv_open_xrcd(context, &domain));
    struct ibv_qp_init_attr_ex attr = {
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    struct ibv_qp *mine = MADE(ibv_create_qp_ex(context, &attr));
    struct ibv_qp_open_attr wanted = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = peer_of(mine).qpn,
        .xrcd = xrcd,
        .qp_type = IBV_QPT_XRC_RECV,
    };
    struct ibv_qp *theirs = MADE(ibv_open_qp(context, &wanted));
    EQUAL(theirs->qp_num, wanted.qp_num);
    OK(ibv_destroy_qp(theirs));
    barrier();
    EQUAL(ibv_close_xrcd(xrcd), EBUSY);
    OK(ibv_destroy_qp(mine));
    OK(ibv_close_xrcd(xrcd));
}

CASE(closing_a_context_ends_what_is_left_in_it, SOLO | CORDAGE_ONLY) {
    struct ibv_context *other = MADE(ibv_open_device(context->device));
    struct ibv_qp_init_attr attr =
        qp_init_attr(OPTIONS(.cq = MADE(ibv_create_cq(other, 4, NULL, NULL, 0))));
    REFUSED(ibv_create_qp(pd, &attr), EINVAL);
    struct ibv_qp *left = MADE(ibv_create_qp(MADE(ibv_alloc_pd(other)), &attr));
    struct qp_options options = OPTIONS(.timeout = 8, .retry_cnt = 1);
    struct ibv_qp *qp = new_qp(options);
    connect_qp(left, options, address_of(qp));
    connect_qp(qp, options, address_of(left));
    OK(ibv_close_device(other));
    post(qp, IBV_WR_RDMA_WRITE, 1, piece(new_region(8), 0, 0), (struct remote){0});
    EXPECT(qp, 1, IBV_WC_RETRY_EXC_ERR);
    EQUAL(ibv_destroy_qp(left), EINVAL);
}

static void *wait_for_an_event(void *channel) {
    struct ibv_async_event event;
    struct ibv_cq *cq;
    void *cq_context;
    if (channel)
        ibv_get_cq_event(channel, &cq, &cq_context);
    else
        ibv_get_async_event(context, &event);
    return NULL;
}

CASE(a_thread_that_waits_for_an_event_can_be_cancelled, SOLO) {
    void *channels[] = {MADE(ibv_create_comp_channel(context)), NULL};
    EACH(channel, channels) {
        pthread_t thread;
        void *result;
        OK(pthread_create(&thread, NULL, wait_for_an_event, *channel));
        OK(pthread_cancel(thread));
        OK(pthread_join(thread, &result));
        CHECK(result == PTHREAD_CANCELED);
    }
}

CASE(verbs_newer_than_the_systems_library_work, SOLO | CORDAGE_ONLY) {
    void *(*allocate)(struct ibv_pd *, size_t, void **) =
        MADE(dlvsym(RTLD_DEFAULT, "ibv_alloc_buf", "IBVERBS_1.17"));
    struct ibv_mr *(*enrol)(struct ibv_pd *, void *, void *, size_t, int) =
        MADE(dlvsym(RTLD_DEFAULT, "ibv_reg_buf_mr", "IBVERBS_1.17"));
    void (*release)(void *) = MADE(dlvsym(RTLD_DEFAULT, "ibv_free_buf", "IBVERBS_1.17"));
    void *buffer;
    uint8_t *bytes = MADE(allocate(pd, 100, &buffer));
    REFUSED(enrol(pd, buffer, bytes + 1, 100, ALL_RIGHTS), EINVAL);
    OK(ibv_dereg_mr(MADE(enrol(pd, buffer, bytes + 1, 99, ALL_RIGHTS))));
    release(buffer);
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 1, 0, 0, 0), EOPNOTSUPP);
}
