/* Keys, ranges and rights. */
#include "../harness/harness.h"

static const struct one_sided {
    enum ibv_wr_opcode opcode;
    int right;
    size_t length;
} one_sided[] = {
    {IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE, 8},
    {IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE, 200 * KIB},
    {IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ, 8},
    {IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ, 200 * KIB},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC, 8},
};

enum offence {
    WRONG_KEY,
    OLD_KEY,
    OTHER_DOMAIN,
    BEFORE_START,
    PAST_END,
    WRAPPING,
    REGION_RIGHT,
    QP_RIGHT
};

static void offend(const struct one_sided *kind, enum offence offence, struct region local) {
    step("opcode %d of %zu bytes, offence %d", kind->opcode, kind->length, offence);
    size_t length = kind->length, slip = kind->right == IBV_ACCESS_REMOTE_ATOMIC ? 8 : 1;
    fill(local.bytes, length + 16, is_target);
    int lesser = ALL_RIGHTS & ~kind->right;
    struct ibv_qp *qp = connected(OPTIONS(.rights = offence == QP_RIGHT ? lesser : ALL_RIGHTS));
    struct ibv_pd *domain = offence == OTHER_DOMAIN ? MADE(ibv_alloc_pd(context)) : pd;
    int rights = offence == REGION_RIGHT ? lesser : ALL_RIGHTS;
    struct region window = share(ibv_reg_mr(domain, local.bytes + 8, length, rights));
    if (offence == OLD_KEY) {
        /* The new region is likely to take the old one's slot. */
        OK(ibv_dereg_mr(window.mr));
        window.mr = MADE(ibv_reg_mr(pd, window.bytes, length, rights));
    }
    barrier();

    if (!is_target) {
        struct remote remote = window.peer;
        remote.key ^= offence == WRONG_KEY;
        remote.address += offence == PAST_END ? slip : offence == BEFORE_START ? -slip : 0;
        if (offence == WRAPPING)
            remote.address = -(uint64_t)(slip == 8 ? 8 : length / 2);
        post(qp, kind->opcode, 1, piece(local, 0, length), remote);
        post(qp, IBV_WR_RDMA_WRITE, 2, piece(local, 0, 8), local.peer);
        /* An operation that the QP itself does not allow counts as an invalid request. */
        bool invalid = offence == QP_RIGHT;
        EXPECT(qp, 1, invalid ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_ACCESS_ERR);
        EXPECT(qp, 2, IBV_WC_WR_FLUSH_ERR);
        EQUAL(state_of(qp), IBV_QPS_ERR);
    }
    barrier();
    CHECK(holds(local.bytes, length + 16, is_target));
    destroy_qp(qp);
    OK(ibv_dereg_mr(window.mr));
}

CASE(a_bad_remote_key_range_or_right_touches_nothing, EVERY_PATH) {
    struct region local = new_region(256 * KIB);
    EACH(kind, one_sided)
        for (enum offence offence = WRONG_KEY; offence <= QP_RIGHT; offence++) {
            /* Soft-RoCE picks the low byte of a key at random, so an old key may come back. */
            if (on_cordage || offence != OLD_KEY)
                offend(kind, offence, local);
        }
}

CASE(a_key_stops_working_when_its_region_goes, EVERY_PATH) {
    EACH(kind, one_sided) {
        step("opcode %d of %zu bytes", kind->opcode, kind->length);
        struct ibv_qp *qp = connected(OPTIONS());
        struct region region = new_region(kind->length);
        for (int gone = 0; gone < 2; gone++) {
            if (is_target && gone)
                OK(ibv_dereg_mr(region.mr));
            fill(region.bytes, kind->length, is_target);
            barrier();
            if (!is_target) {
                post(qp, kind->opcode, 1, piece(region, 0, kind->length), region.peer);
                EXPECT(qp, 1, gone ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
            }
            barrier();
        }
        CHECK(holds(region.bytes, kind->length, is_target));
    }
}

CASE(a_misaligned_atomic_is_an_invalid_request, EVERY_PATH | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(64);
    if (!is_target) {
        post(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, piece(region, 0, 8), remote_at(region, 4));
        EXPECT(qp, 1, IBV_WC_REM_INV_REQ_ERR);
    }
    barrier();
    CHECK(is_zero(region.bytes, 64));
}

/* Soft-RoCE reports a flush, for the request before as well. */
CASE(a_bad_local_key_range_or_right_is_a_protection_error, EVERY_PATH | CORDAGE_ONLY) {
    struct region region = new_region(128);
    struct ibv_mr *foreign = MADE(ibv_reg_mr(ibv_alloc_pd(context), region.bytes, 128, ALL_RIGHTS));
    struct ibv_mr *read_only = MADE(ibv_reg_mr(pd, region.bytes, 128, 0));
    uint64_t start = (uintptr_t)region.bytes;
    const struct {
        enum ibv_wr_opcode opcode;
        struct ibv_sge sge;
    } requests[] = {
        {IBV_WR_SEND, {start, 8, ~region.mr->lkey}},
        {IBV_WR_RDMA_WRITE, {start, 8, foreign->lkey}},
        {IBV_WR_RDMA_WRITE, piece(region, 1, 128)},
        {IBV_WR_RDMA_WRITE, piece(region, -1, 8)},
        {IBV_WR_RDMA_READ, {start, 8, read_only->lkey}},
        {IBV_WR_RDMA_READ, piece(region, 121, 8)},
        {IBV_WR_ATOMIC_CMP_AND_SWP, {start, 8, read_only->lkey}},
    };
    fill(region.bytes, 128, is_target);
    EACH(bad, requests) {
        step("request %td", bad - requests);
        struct ibv_qp *qp = connected(OPTIONS());
        if (!is_target) {
            /* A good request before it still succeeds, and first. */
            post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 0), region.peer);
            post(qp, bad->opcode, 2, bad->sge, region.peer);
            DONE(qp, 1);
            EXPECT(qp, 2, IBV_WC_LOC_PROT_ERR);
            EQUAL(state_of(qp), IBV_QPS_ERR);
        }
        barrier();
        CHECK(holds(region.bytes, 128, is_target));
    }
}

/* Soft-RoCE reports both as operation errors. */
CASE(a_bad_receive_buffer_fails_both_sides, EVERY_PATH | CORDAGE_ONLY) {
    struct region region = new_region(256 * KIB);
    if (!is_target)
        fill(region.bytes, 256 * KIB, 1);
    for (size_t size = 8; size <= 256 * KIB; size *= 32) {
        for (int too_short = 0; too_short < 2; too_short++) {
            step("%zu bytes, too short %d", size, too_short);
            struct ibv_qp *qp = connected(OPTIONS());
            struct ibv_sge sge = piece(region, 0, size);
            if (is_target) {
                sge.length -= too_short;
                sge.lkey ^= !too_short;
                post_receive(qp, 1, sge);
                post_receive(qp, 2, piece(region, 0, size));
            }
            barrier();
            if (is_target) {
                EXPECT(qp, 1, too_short ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR);
                EXPECT(qp, 2, IBV_WC_WR_FLUSH_ERR);
                EQUAL(region.bytes[size - 1], 0);
            } else {
                post_send(qp, 1, sge);
                EXPECT(qp, 1, too_short ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR);
            }
            EQUAL(state_of(qp), IBV_QPS_ERR);
        }
    }
}

/* Collective: whether a WRITE on a fresh connection ends with `status`. True on the target. */
static bool write_ends(struct region from, struct remote to, size_t length,
                       enum ibv_wc_status status) {
    struct ibv_qp *qp = connected(OPTIONS());
    bool as_expected = true;
    if (!is_target) {
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(from, 0, length), to);
        as_expected = next_completion(qp->send_cq).status == status;
    }
    barrier();
    destroy_qp(qp);
    return as_expected;
}

CASE(regions_in_one_page_have_their_own_bounds_and_lifetimes, EVERY_PATH) {
    struct region source = new_region(256);
    fill(source.bytes, 256, 1);
    uint8_t *page = map_pages(4 * KIB);
    struct region left = share(ibv_reg_mr(pd, page + 3, 100, ALL_RIGHTS));
    struct region right = share(ibv_reg_mr(pd, page + 103, 100, ALL_RIGHTS));
    struct region middle = share(ibv_reg_mr(pd, page + 53, 100, ALL_RIGHTS));
    struct region twin = share(ibv_reg_mr(pd, page + 53, 100, ALL_RIGHTS));

    CHECK(write_ends(source, left.peer, 101, IBV_WC_REM_ACCESS_ERR));
    CHECK(write_ends(source, remote_at(right, -1), 1, IBV_WC_REM_ACCESS_ERR));
    CHECK(is_zero(page, 4 * KIB));
    CHECK(write_ends(source, left.peer, 100, IBV_WC_SUCCESS));
    CHECK(write_ends(source, right.peer, 100, IBV_WC_SUCCESS));
    CHECK(!is_target || (holds(left.bytes, 100, 1) && holds(right.bytes, 100, 1)));

    OK(ibv_dereg_mr(left.mr));
    OK(ibv_dereg_mr(right.mr));
    OK(ibv_dereg_mr(twin.mr));
    CHECK(write_ends(source, twin.peer, 100, IBV_WC_REM_ACCESS_ERR));
    CHECK(write_ends(source, middle.peer, 100, IBV_WC_SUCCESS));
    CHECK(!is_target || holds(middle.bytes, 100, 1));
    CHECK(is_zero(page, 3) && is_zero(page + 203, 4 * KIB - 203));
}
