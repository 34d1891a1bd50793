/* The largest message. The two processes need 4 GiB of memory between them. */
#include "../harness/harness.h"

#define LARGEST (2048 * MIB)

CASE(two_gibibytes_arrive_whole_and_one_more_byte_fails, PAIR | CORDAGE_ONLY) {
    fail_after(240);
    EQUAL(port.max_msg_sz, LARGEST);
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(LARGEST + 1);
    /* Only for speed, so a kernel without huge pages may refuse. */
    madvise(region.bytes, LARGEST, MADV_HUGEPAGE);
    struct ibv_sge whole = piece(region, 0, LARGEST);
    if (is_target)
        post_receive(qp, IBV_WR_SEND, whole);

    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    EACH(opcode, opcodes) {
        step("opcode %d", *opcode);
        bool is_source = is_target == (*opcode == IBV_WR_RDMA_READ);
        fill(region.bytes, LARGEST, is_source ? *opcode : 100);
        barrier();
        if (!is_target) {
            post(qp, *opcode, *opcode, whole, region.peer);
            DONE(qp, *opcode);
        } else if (*opcode == IBV_WR_SEND) {
            EQUAL(DONE(qp, *opcode).byte_len, LARGEST);
        }
        barrier();
        CHECK(is_source || holds(region.bytes, LARGEST, *opcode));
        EQUAL(region.bytes[LARGEST], 0);
    }

    if (!is_target) {
        post(qp, IBV_WR_RDMA_WRITE, 9, piece(region, 0, LARGEST + 1), region.peer);
        EXPECT(qp, 9, IBV_WC_LOC_LEN_ERR);
    }
}
