/* Mistakes for `cordage run --explain` to find. The test reads what is said of them. */
#include <stdio.h>

#include "../verbs/harness/harness.h"

#define PAGE 4096

/* With TENANTS set to two user ids, each side becomes one of them. */
static void open_as_tenant(void) {
    unsigned users[2];
    const char *tenants = getenv("TENANTS");
    if (tenants && sscanf(tenants, "%u %u", &users[0], &users[1]) == 2)
        OK(setuid(users[is_target]));
    open_device();
    printf("%s is %d\n", is_target ? "target" : "initiator", getpid());
}

CASE(faultless, SOLO) {
    struct region region = new_region(PAGE);
    struct ibv_qp *qp = connected(OPTIONS());
    post_receive(qp, 1, piece(region, 64, 64));
    struct ibv_sge sge = piece(region, 0, 16);
    struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, 2, &sge, region.peer);
    wr.imm_data = htobe32(0xabc);
    OK(try_post(qp, wr));
    for (int i = 0; i < 2; i++)
        EQUAL(next_completion(qp->send_cq).status, IBV_WC_SUCCESS);
    region.bytes[0]++;
    post(qp, IBV_WR_RDMA_WRITE, 3, sge, remote_at(region, 128));
    DONE(qp, 3);
    OK(ibv_dereg_mr(region.mr));
    destroy_qp(qp);
    close_device();
}

CASE(successive_shared_queues, SOLO) {
    struct ibv_srq_init_attr init = {.attr = {.max_wr = 64, .max_sge = 1}};
    struct ibv_srq *queues[] = {MADE(ibv_create_srq(pd, &init)), MADE(ibv_create_srq(pd, &init))};
    struct ibv_cq *cq = MADE(ibv_create_cq(context, 100, NULL, NULL, 0));
    EACH(srq, queues) {
        OK(ibv_destroy_qp(new_qp(OPTIONS(.depth = 2, .cq = cq, .srq = *srq))));
        OK(ibv_destroy_srq(*srq));
    }
    OK(ibv_destroy_cq(cq));
    close_device();
}

CASE(refusals, SOLO) {
    struct region region = new_region(PAGE);
    struct qp_options options = OPTIONS(.depth = 2, .state = IBV_QPS_INIT);
    struct ibv_qp *qp = connected(options);
    struct ibv_qp_attr attr;
    int mask = transition(&attr, IBV_QPS_RTR, options, address_of(qp));
    EQUAL(ibv_modify_qp(qp, &attr, mask & ~(IBV_QP_DEST_QPN | IBV_QP_MIN_RNR_TIMER)), EINVAL);
    EQUAL(ibv_modify_qp(qp, &attr, mask | IBV_QP_SQ_PSN), EINVAL);
    attr.ah_attr.port_num = 2;
    EQUAL(ibv_modify_qp(qp, &attr, mask), EINVAL);
    struct ibv_sge sge = piece(region, 0, 100);
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 7, &sge, remote_at(region, 200));
    EQUAL(try_post(qp, wr), EINVAL);

    qp = connected(OPTIONS(.depth = 2));
    wr.send_flags = IBV_SEND_INLINE;
    EQUAL(try_post(qp, wr), EINVAL);
    wr.send_flags = 0;
    OK(try_post(qp, wr));
    OK(try_post(qp, wr));
    EQUAL(try_post(qp, wr), ENOMEM);
    EQUAL(ibv_destroy_cq(qp->send_cq), EBUSY);
    REFUSED(ibv_reg_mr(pd, region.bytes, PAGE, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_create_qp(pd, NULL), EINVAL);
}

CASE(past_the_end, PAIR | UNOPENED) {
    open_as_tenant();
    struct region region = new_region(PAGE);
    struct ibv_qp *qp = connected(OPTIONS());
    if (is_target) {
        printf("key is %#x\n", region.mr->rkey);
        expect_event(IBV_EVENT_QP_ACCESS_ERR);
        return;
    }
    post(qp, IBV_WR_RDMA_WRITE, 7, piece(region, 0, 64), remote_at(region, PAGE - 56));
    post_send(qp, 8, piece(region, 0, 8));
    EXPECT(qp, 7, IBV_WC_REM_ACCESS_ERR);
    EXPECT(qp, 8, IBV_WC_WR_FLUSH_ERR);
}

/* The target posts its receive once the file `go` exists. */
CASE(no_receive, PAIR | UNOPENED) {
    open_as_tenant();
    struct region region = new_region(PAGE);
    struct ibv_qp *qp = connected(OPTIONS(.min_rnr_timer = 20));
    if (is_target) {
        while (access("go", F_OK) != 0)
            usleep(10000);
        post_receive(qp, 1, piece(region, 0, 64));
    } else {
        post_send(qp, 1, piece(region, 0, 8));
    }
    while (ibv_poll_cq(qp->send_cq, 1, &(struct ibv_wc){0}) == 0)
        usleep(1000);
}

CASE(dead_peer, PAIR | UNOPENED | TARGET_LEAVES) {
    open_as_tenant();
    struct region region = new_region(PAGE);
    struct ibv_qp *qp = connected(OPTIONS());
    if (is_target)
        _exit(0);
    CHECK(is_readable(peer_socket, 50000));
    post_send(qp, 1, piece(region, 0, 8));
    EXPECT(qp, 1, IBV_WC_RETRY_EXC_ERR);
}

static void fails(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_sge sge,
                  struct remote remote, enum ibv_wc_status status) {
    post(qp, opcode, 9, sge, remote);
    struct ibv_wc wc;
    do
        wc = next_completion(qp->send_cq);
    while (wc.wr_id != 9);
    EQUAL(wc.status, status);
}

/* A queue pair whose peer is another of this process, so that each end fails by itself. */
static struct ibv_qp *towards(struct ibv_qp **peer, struct qp_options theirs) {
    struct qp_options ours = OPTIONS(.rnr_retry = 0);
    bool is_deaf = theirs.state != IBV_QPS_RTS || theirs.psn != ours.psn;
    if (is_deaf)
        ours.timeout = 8, ours.retry_cnt = 1;
    struct ibv_qp *qp = new_qp(ours);
    *peer = new_qp(theirs);
    connect_qp(qp, ours, address_of(*peer));
    connect_qp(*peer, theirs, address_of(qp));
    return qp;
}

CASE(completions, SOLO) {
    struct region region = new_region(PAGE), gone = new_region(PAGE), hole = new_region(PAGE);
    struct region closed = share(ibv_reg_mr(pd, map_pages(PAGE), PAGE, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_sge word = piece(region, 0, 8);
    struct ibv_qp *peer, *qp;
    OK(ibv_dereg_mr(gone.mr));
    fails(towards(&peer, OPTIONS()), IBV_WR_RDMA_READ, word, gone.peer, IBV_WC_REM_ACCESS_ERR);
    fails(towards(&peer, OPTIONS()), IBV_WR_RDMA_READ, word, closed.peer, IBV_WC_REM_ACCESS_ERR);
    fails(towards(&peer, OPTIONS(.rights = 0)), IBV_WR_RDMA_WRITE, word, region.peer,
          IBV_WC_REM_INV_REQ_ERR);
    fails(towards(&peer, OPTIONS()), IBV_WR_ATOMIC_FETCH_AND_ADD, word, remote_at(region, 4),
          IBV_WC_REM_INV_REQ_ERR);
    fails(towards(&peer, OPTIONS()), IBV_WR_SEND, word, region.peer, IBV_WC_RNR_RETRY_EXC_ERR);
    fails(towards(&peer, OPTIONS(.state = IBV_QPS_INIT)), IBV_WR_SEND, word, region.peer,
          IBV_WC_RETRY_EXC_ERR);
    fails(towards(&peer, OPTIONS(.psn = 0xffff00)), IBV_WR_SEND, word, region.peer,
          IBV_WC_RETRY_EXC_ERR);
    qp = towards(&peer, OPTIONS());
    post_receive(peer, 5, piece(region, 64, 4));
    fails(qp, IBV_WR_SEND, word, region.peer, IBV_WC_REM_INV_REQ_ERR);
    fails(connected(OPTIONS()), IBV_WR_SEND, piece(region, PAGE - 1, 4), region.peer,
          IBV_WC_LOC_PROT_ERR);
    qp = connected(OPTIONS());
    OK(mprotect(hole.bytes, PAGE, PROT_NONE));
    fails(qp, IBV_WR_SEND, piece(hole, 0, 8), region.peer, IBV_WC_LOC_PROT_ERR);
}

CASE(races, SOLO) {
    struct region region = new_region(PAGE), early = new_region(PAGE), freed = new_region(PAGE);
    struct ibv_qp *qp = connected(OPTIONS());
    post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 64), remote_at(region, 64));
    region.bytes[63]++;
    DONE(qp, 1);

    post_receive(qp, 2, piece(early, 0, 64));
    OK(ibv_dereg_mr(early.mr));

    post(qp, IBV_WR_RDMA_WRITE, 3, piece(freed, 0, 64), remote_at(region, 64));
    OK(munmap(freed.bytes, PAGE));
    OK(ibv_dereg_mr(freed.mr));

    struct ibv_cq *small = MADE(ibv_create_cq(context, 10, NULL, NULL, 0));
    new_qp(OPTIONS(.cq = small, .depth = 8));
}

CASE(extended, SOLO) {
    struct region region = new_region(PAGE);
    struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 8}));
    struct ibv_qp_init_attr_ex init = {
        .send_cq = ibv_cq_ex_to_cq(cq),
        .recv_cq = ibv_cq_ex_to_cq(cq),
        .cap = {4, 4, 1, 1, 0},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
    };
    struct ibv_qp *qp = MADE(ibv_create_qp_ex(context, &init));
    connect_qp(qp, OPTIONS(), address_of(qp));
    struct ibv_qp_ex *builder = ibv_qp_to_qp_ex(qp);
    ibv_wr_start(builder);
    for (int i = 0; i < 2; i++) {
        builder->wr_id = 20 + i;
        builder->wr_flags = i ? IBV_SEND_SIGNALED : 0;
        ibv_wr_rdma_write(builder, region.peer.key, region.peer.address + 1024);
        ibv_wr_set_sge(builder, region.mr->lkey, (uintptr_t)region.bytes + 32 * i, 32);
    }
    OK(ibv_wr_complete(builder));
    region.bytes[0]++;
    while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == ENOENT)
        ;
    ibv_end_poll(cq);

    ibv_wr_start(builder);
    ibv_wr_rdma_write(builder, region.peer.key, region.peer.address);
    ibv_wr_set_inline_data(builder, region.bytes, 1000);
    EQUAL(ibv_wr_complete(builder), EINVAL);
    OK(ibv_close_device(context));
}

/* Traffic for watchers, until it is killed: WRITEs of 1 KiB, and a SEND that finds no receive. */
CASE(chatter, PAIR) {
    struct region region = new_region(PAGE);
    struct ibv_qp *busy = connected(OPTIONS()), *stuck = connected(OPTIONS(.min_rnr_timer = 20));
    alarm(0);
    if (is_target)
        barrier();
    post_send(stuck, 1, piece(region, 0, 8));
    for (;; usleep(2000)) {
        for (int i = 0; i < 8; i++)
            post(busy, IBV_WR_RDMA_WRITE, i, piece(region, 0, 1024), region.peer);
        for (int left = 8; left > 0; usleep(100))
            left -= ibv_poll_cq(busy->send_cq, 8, (struct ibv_wc[8]){0});
    }
}
