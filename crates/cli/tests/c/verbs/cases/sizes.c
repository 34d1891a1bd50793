/* Messages of awkward sizes arrive whole, and touch nothing around them. */
#include <sched.h>

#include "../harness/harness.h"

/* An odd gap, so that the messages of a batch have every alignment. */
#define GAP 3
#define ROOM (13 * MIB)

/* Moves one message of each size from `first` to `last`, side by side in the region. */
static void move_batch(struct ibv_qp *qp, struct region region, enum ibv_wr_opcode opcode,
                       size_t first, size_t last) {
    step("opcode %d, sizes %zu to %zu", opcode, first, last);
    bool is_source = is_target == (opcode == IBV_WR_RDMA_READ);
    bool is_received = opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
#define EACH_MESSAGE for (size_t size = first, at = 0; size <= last; at += size++ + GAP)
    EACH_MESSAGE {
        memset(region.bytes + at, is_source ? 0xff : 0, size + GAP);
        if (is_source)
            fill(region.bytes + at, size, size);
        if (is_target && is_received)
            post_receive(qp, size, piece(region, at, size + GAP));
    }
    barrier();
    if (!is_target) {
        EACH_MESSAGE
            post(qp, opcode, size, piece(region, at, size), remote_at(region, at));
        EACH_MESSAGE
            DONE(qp, size);
    }
    barrier();
    EACH_MESSAGE {
        if (is_target && is_received)
            EQUAL(DONE(qp, size).byte_len, size);
        if (!is_source &&
            !(holds(region.bytes + at, size, size) && is_zero(region.bytes + at + size, GAP)))
            FAIL("the message of %zu bytes is damaged", size);
    }
}

/* Chunks are a power of two, perhaps less a header, so every size just below each power is tried.
 */
static void sweep(struct qp_options options, enum ibv_wr_opcode opcode, size_t largest) {
    struct ibv_qp *qp = connected(options);
    struct region region = new_region(ROOM);
    for (size_t power = 128; power <= largest; power *= 2)
        move_batch(qp, region, opcode, power - (power <= 64 * KIB ? 127 : 1), power + 1);
}

CASE(sends, EVERY_PATH) { sweep(OPTIONS(), IBV_WR_SEND, 4 * MIB); }
CASE(writes, EVERY_PATH) { sweep(OPTIONS(), IBV_WR_RDMA_WRITE, 4 * MIB); }
CASE(reads, EVERY_PATH) { sweep(OPTIONS(), IBV_WR_RDMA_READ, 4 * MIB); }

CASE(the_smallest_mtu, EVERY_PATH) {
    sweep(OPTIONS(.mtu = IBV_MTU_256), IBV_WR_RDMA_WRITE_WITH_IMM, 8 * KIB);
    sweep(OPTIONS(.mtu = IBV_MTU_256), IBV_WR_RDMA_READ, 8 * KIB);
}

/* Hardware may drop these, but a local link has no reason to. */
CASE(unreliable_connections, EVERY_PATH | CORDAGE_ONLY) {
    sweep(OPTIONS(.type = IBV_QPT_UC), IBV_WR_SEND, 16 * KIB);
    sweep(OPTIONS(.type = IBV_QPT_UC), IBV_WR_RDMA_WRITE_WITH_IMM, 16 * KIB);
}

/* Soft-RoCE copies each packet with memcpy, which promises no order. */
CASE(the_last_byte_of_a_write_is_visible_last, EVERY_PATH | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(MIB + 1);
    for (size_t power = 8; power <= MIB; power *= 2) {
        for (size_t size = power - 1; size <= power + 1; size++) {
            step("%zu bytes", size);
            memset(region.bytes, !is_target, size);
            barrier();
            if (!is_target) {
                post(qp, IBV_WR_RDMA_WRITE, size, piece(region, 0, size), region.peer);
                DONE(qp, size);
                continue;
            }
            for (unsigned spins = 1; !__atomic_load_n(region.bytes + size - 1, __ATOMIC_ACQUIRE);
                 spins++) {
                if (polls_while_waiting)
                    CHECK(stays_empty(qp->send_cq, 0));
                else if (spins % 65536 == 0)
                    sched_yield();
            }
            CHECK(!memrchr(region.bytes, 0, size));
        }
    }
}

CASE(zero_length_operations_ignore_their_keys, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(64);
    struct ibv_sge junk = {.addr = 8, .length = 0, .lkey = 0xdead};
    struct ibv_sge *lists[] = {NULL, &junk};
    const struct remote remotes[] = {{0, 0}, {UINT64_MAX, 0xbad}, region.peer};
    EACH(list, lists)
        EACH(remote, remotes) {
            step("list %td, remote %td", list - lists, remote - remotes);
            if (is_target) {
                OK(try_receive(qp, 3, NULL, 0));
                OK(try_receive(qp, 4, NULL, 0));
            }
            barrier();
            if (is_target) {
                EQUAL(DONE(qp, 3).byte_len, 0);
                EQUAL(DONE(qp, 4).byte_len, 0);
                continue;
            }
            OK(try_post(qp, request(IBV_WR_RDMA_WRITE, 1, *list, *remote)));
            DONE(qp, 1);
            OK(try_post(qp, request(IBV_WR_RDMA_READ, 2, *list, *remote)));
            DONE(qp, 2);
            OK(try_post(qp, request(IBV_WR_RDMA_WRITE_WITH_IMM, 3, *list, *remote)));
            OK(try_post(qp, request(IBV_WR_SEND, 4, *list, *remote)));
            DONE(qp, 3);
            DONE(qp, 4);
        }
    CHECK(is_zero(region.bytes, 64));
}
