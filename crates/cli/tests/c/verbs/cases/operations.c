/* What each kind of request does, and what its completions say. */
#include <endian.h>

#include "../harness/harness.h"

CASE(completions_describe_their_requests, EVERY_PATH) {
    static const struct {
        enum ibv_wr_opcode opcode;
        enum ibv_wc_opcode sent, received;
        bool immediate;
    } kinds[] = {
        {IBV_WR_SEND, IBV_WC_SEND, IBV_WC_RECV, false},
        {IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_WC_RECV, true},
        {IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, 0, false},
        {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE, IBV_WC_RECV_RDMA_WITH_IMM, true},
        {IBV_WR_RDMA_READ, IBV_WC_RDMA_READ, 0, false},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD, 0, false},
        {IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP, 0, false},
    };
    const uint64_t id = 0xfedcba9876543210;
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(64);
    struct ibv_sge sge = piece(region, 0, 8);
    EACH(kind, kinds) {
        step("opcode %d", kind->opcode);
        /* A WRITE with immediate takes a receive, which needs no buffer. */
        if (is_target && kind->received)
            OK(try_receive(qp, id, &sge, kind->received == IBV_WC_RECV));
        barrier();
        if (!is_target) {
            struct ibv_send_wr wr = request(kind->opcode, id, &sge, region.peer);
            wr.imm_data = htobe32(0x01020304);
            OK(try_post(qp, wr));
            struct ibv_wc wc = DONE(qp, id);
            EQUAL(wc.opcode, kind->sent);
            if (kind->opcode >= IBV_WR_RDMA_READ)
                EQUAL(wc.byte_len, 8);
        } else if (kind->received) {
            struct ibv_wc wc = DONE(qp, id);
            EQUAL(wc.opcode, kind->received);
            EQUAL(wc.byte_len, 8);
            EQUAL(!!(wc.wc_flags & IBV_WC_WITH_IMM), kind->immediate);
            CHECK(!kind->immediate || be32toh(wc.imm_data) == 0x01020304);
        }
        barrier();
        CHECK(stays_empty(qp->send_cq, 0));
    }
}

/* Lays pieces of these lengths out backwards, with gaps. Returns their total. */
static size_t scatter(struct region region, const size_t lengths[MAX_SGE], size_t scale,
                      struct ibv_sge sges[MAX_SGE]) {
    size_t total = 0, at = region.mr->length;
    for (int i = 0; i < MAX_SGE; i++) {
        at -= lengths[i] * scale + 5;
        sges[i] = piece(region, at, lengths[i] * scale);
        total += sges[i].length;
    }
    return total;
}

static void copy_pieces(const struct ibv_sge sges[MAX_SGE], uint8_t *flat, bool gather) {
    for (int i = 0; i < MAX_SGE; flat += sges[i++].length) {
        void *bytes = (void *)sges[i].addr;
        memcpy(gather ? flat : bytes, gather ? bytes : flat, sges[i].length);
    }
}

CASE(scatter_lists_are_concatenated, EVERY_PATH) {
    static const size_t lengths[2][MAX_SGE] = {{1, 17, 0, 3, 38, 2}, {20, 0, 1, 1, 9, 30}};
    static const struct {
        enum ibv_wr_opcode opcode;
        size_t scale;
        int flags;
    } kinds[] = {
        {IBV_WR_SEND, 1, 0},
        {IBV_WR_SEND, 4099, 0},
        {IBV_WR_SEND, 1, IBV_SEND_INLINE},
        {IBV_WR_RDMA_WRITE, 1, 0},
        {IBV_WR_RDMA_WRITE, 4099, 0},
        {IBV_WR_RDMA_WRITE, 1, IBV_SEND_INLINE},
        {IBV_WR_RDMA_READ, 1, 0},
        {IBV_WR_RDMA_READ, 4099, 0},
    };
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(256 * KIB);
    uint8_t *flat = map_pages(256 * KIB);
    EACH(kind, kinds) {
        unsigned seed = kind - kinds;
        step("kind %u", seed);
        struct ibv_sge sges[MAX_SGE] = {0};
        size_t total = scatter(region, lengths[is_target], kind->scale, sges);
        if (is_target && kind->opcode != IBV_WR_SEND) {
            memset(sges, 0, sizeof sges);
            EACH(sge, sges)
                *sge = piece(region, 0, sge == sges ? total : 0);
        }
        bool is_source = is_target == (kind->opcode == IBV_WR_RDMA_READ);
        fill(flat, total, is_source ? seed : 100);
        copy_pieces(sges, flat, false);
        if (is_target && kind->opcode == IBV_WR_SEND)
            OK(try_receive(qp, seed, sges, MAX_SGE));
        barrier();
        if (!is_target) {
            struct ibv_send_wr wr = request(kind->opcode, seed, sges, region.peer);
            wr.num_sge = MAX_SGE;
            wr.send_flags |= kind->flags;
            OK(try_post(qp, wr));
            DONE(qp, seed);
        }
        barrier();
        if (is_target && kind->opcode == IBV_WR_SEND)
            EQUAL(DONE(qp, seed).byte_len, total);
        copy_pieces(sges, flat, true);
        CHECK(holds(flat, total, seed));
    }
}

CASE(inline_data_is_copied_at_once_and_needs_no_key, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(MAX_INLINE);
    if (!is_target) {
        uint8_t bytes[MAX_INLINE];
        fill(bytes, sizeof bytes, 1);
        struct ibv_sge sge = {(uintptr_t)bytes, sizeof bytes, 0xdead};
        struct ibv_send_wr wr = request(IBV_WR_SEND, 1, &sge, region.peer);
        wr.send_flags |= IBV_SEND_INLINE;
        OK(try_post(qp, wr));
        explicit_bzero(bytes, sizeof bytes);
    }
    /* The receive comes late, so what arrives is a retransmission. */
    barrier();
    if (is_target)
        post_receive(qp, 1, piece(region, 0, MAX_INLINE));
    DONE(qp, 1);
    CHECK(!is_target || holds(region.bytes, MAX_INLINE, 1));
}

CASE(atomics_return_the_old_value, EVERY_PATH) {
    static const struct {
        enum ibv_wr_opcode opcode;
        uint64_t compare_add, swap, after;
    } steps[] = {
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 0xffffffff, 0, 0xffffffff},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0, 0x100000001},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 1, 7, 0x100000001},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 0x100000001, UINT64_MAX, UINT64_MAX},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 6, 0, 5},
    };
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(24);
    struct ibv_sge sge = piece(region, 8, 8);
    uint64_t *words = (uint64_t *)region.bytes, before = 0;
    EACH(next, steps) {
        if (!is_target) {
            struct ibv_send_wr wr = request(next->opcode, 1, &sge, remote_at(region, 8));
            wr.wr.atomic.compare_add = next->compare_add;
            wr.wr.atomic.swap = next->swap;
            OK(try_post(qp, wr));
            DONE(qp, 1);
        }
        barrier();
        EQUAL(words[1], is_target ? next->after : before);
        CHECK(!words[0] && !words[2]);
        before = next->after;
        barrier();
    }
}

CASE(atomics_from_two_processes_lose_no_update, EVERY_PATH) {
    enum { ROUNDS = 4 };
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(16);
    struct remote counter = region.peer;
    if (is_target) {
        qp = new_qp(OPTIONS());
        connect_qp(qp, OPTIONS(), address_of(qp));
        counter = (struct remote){(uintptr_t)region.bytes, region.mr->rkey};
    }
    barrier();
    for (int round = 0; round < ROUNDS; round++) {
        for (int id = 0; id < DEPTH; id++)
            post(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, id, piece(region, 8, 8), counter);
        for (int id = 0; id < DEPTH; id++)
            DONE(qp, id);
    }
    barrier();
    if (is_target)
        EQUAL(*(uint64_t *)region.bytes, 2 * ROUNDS * DEPTH);
}

CASE(a_fence_waits_for_earlier_reads, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(2 * MIB);
    if (is_target)
        fill(region.bytes, MIB, 1);
    barrier();
    if (!is_target) {
        /* The tail is the last part of the READ to arrive. */
        struct ibv_sge tail = piece(region, MIB - 64, 64);
        struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 2, &tail, remote_at(region, MIB));
        wr.send_flags |= IBV_SEND_FENCE;
        post(qp, IBV_WR_RDMA_READ, 1, piece(region, 0, MIB), region.peer);
        OK(try_post(qp, wr));
        DONE(qp, 1);
        DONE(qp, 2);
    }
    barrier();
    CHECK(!is_target || !memcmp(region.bytes + MIB, region.bytes + MIB - 64, 64));
}

CASE(later_requests_see_an_earlier_write, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(2 * MIB);
    for (size_t size = 8; size <= MIB; size *= 4) {
        step("%zu bytes", size);
        if (is_target) {
            post_receive(qp, 2, piece(region, MIB, 8));
            barrier();
            DONE(qp, 2);
            CHECK(holds(region.bytes, size, size));
            continue;
        }
        fill(region.bytes, size, size);
        barrier();
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, size), region.peer);
        post_send(qp, 2, piece(region, 0, 8));
        post(qp, IBV_WR_RDMA_READ, 3, piece(region, MIB, size), region.peer);
        for (int id = 1; id <= 3; id++)
            DONE(qp, id);
        CHECK(holds(region.bytes + MIB, size, size));
    }
}

CASE(only_signalled_requests_complete, EVERY_PATH) {
    struct region region = new_region(64);
    for (int signal_all = 0; signal_all < 2; signal_all++) {
        struct ibv_qp *qp = connected(OPTIONS(.signal_all = signal_all));
        if (is_target)
            continue;
        struct ibv_sge sge = piece(region, 0, 64);
        for (int id = 1; id <= 12; id++) {
            struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, id, &sge, region.peer);
            wr.send_flags = id % 4 ? 0 : IBV_SEND_SIGNALED;
            OK(try_post(qp, wr));
        }
        for (int id = 1; id <= 12; id++)
            if (signal_all || id % 4 == 0)
                DONE(qp, id);
        CHECK(stays_empty(qp->send_cq, 0));
    }
}

CASE(two_contexts_of_one_process_reach_each_other, SOLO) {
    struct ibv_qp *first = new_qp(OPTIONS());
    struct region from = new_region(MIB);
    open_device();
    struct ibv_qp *second = new_qp(OPTIONS());
    struct region to = new_region(MIB);
    connect_qp(first, OPTIONS(), address_of(second));
    connect_qp(second, OPTIONS(), address_of(first));
    fill(from.bytes, MIB, 1);
    post_receive(second, 2, piece(to, 0, MIB));
    post_send(first, 1, piece(from, 0, MIB));
    DONE(first, 1);
    DONE(second, 2);
    CHECK(holds(to.bytes, MIB, 1));
}
