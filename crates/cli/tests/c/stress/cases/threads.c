/* Many threads that all post to the same queue pairs and poll the same completion queue. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "../../verbs/harness/harness.h"

#define THREADS 8
#define QPS 3
#define EACH_SENDS 20000
#define REQUESTS (THREADS * EACH_SENDS)
#define WINDOW 16 /* A thread's outstanding requests. */
#define SLOT (12 * KIB)
#define RECEIVES 64
#define RECEIVE (1ul << 63)

/* The memory is a slot for each receive and each outstanding request, a source, and a counter. */
enum { SOURCE = RECEIVES + THREADS * WINDOW, COUNTER };

static struct ibv_qp *qps[QPS];
static struct ibv_cq *cq;
static struct region region;
static atomic_bool completed[REQUESTS], arrived[REQUESTS], fetched[REQUESTS];
static atomic_int outstanding = REQUESTS + REQUESTS / 2;

static enum ibv_wr_opcode opcode_of(uint32_t id) {
    return id % 2 ? IBV_WR_SEND_WITH_IMM : id % 4 ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static size_t length_of(uint32_t id) { return id % 4 ? 1 + id * 7919 % (id % 7 ? 100 : SLOT) : 8; }

static size_t slot_of(uint32_t id) {
    return (RECEIVES + id / EACH_SENDS * WINDOW + id % EACH_SENDS % WINDOW) * SLOT;
}

static void give_receive(uint32_t index) {
    post_receive(qps[index % QPS], RECEIVE | index, piece(region, index * SLOT, SLOT));
}

static void check(const struct ibv_wc *wc) {
    uint32_t id = wc->wr_id;
    OK(wc->status);
    if (wc->wr_id & RECEIVE) {
        CHECK(wc->imm_data < REQUESTS && !atomic_exchange(&arrived[wc->imm_data], true));
        EQUAL(wc->byte_len, length_of(wc->imm_data));
        CHECK(holds(region.bytes + id * SLOT, wc->byte_len, wc->imm_data));
        give_receive(id);
    } else {
        const void *bytes = region.bytes + slot_of(id);
        const uint64_t *old = bytes;
        if (opcode_of(id) == IBV_WR_RDMA_READ)
            CHECK(holds(bytes, length_of(id), REQUESTS));
        if (opcode_of(id) == IBV_WR_ATOMIC_FETCH_AND_ADD)
            CHECK(*old < REQUESTS / 4 && !atomic_exchange(&fetched[*old], true));
        CHECK(!atomic_exchange(&completed[id], true));
    }
    outstanding--;
}

static int poll_some(void) {
    struct ibv_wc completions[4];
    int count = ibv_poll_cq(cq, COUNT(completions), completions);
    CHECK(count >= 0);
    for (int i = 0; i < count; i++)
        check(&completions[i]);
    return count;
}

/* With a channel, only the main thread polls, so that a missed event is a hang. */
static void wait_a_little(void) {
    if (cq->channel || !poll_some())
        sched_yield();
}

static void *work(void *number) {
    uint32_t first = (uintptr_t)number * EACH_SENDS;
    for (uint32_t id = first; id < first + EACH_SENDS; id++) {
        while (id >= first + WINDOW && !completed[id - WINDOW])
            wait_a_little();
        fill(region.bytes + slot_of(id), length_of(id), id);
        struct ibv_sge sge = piece(region, slot_of(id), length_of(id));
        struct remote remote = remote_at(region, (id % 4 ? SOURCE : COUNTER) * SLOT);
        struct ibv_send_wr wr = request(opcode_of(id), id, &sge, remote);
        wr.imm_data = id;
        OK(try_post(qps[id % QPS], wr));
    }
    while (!cq->channel && outstanding)
        wait_a_little();
    return NULL;
}

/* Changes the tables that the other threads are looking things up in. */
static void *churn(void *unused) {
    struct qp_options options = OPTIONS(.cq = cq);
    for (; outstanding; sched_yield()) {
        struct ibv_mr *mr = MADE(ibv_reg_mr(pd, region.bytes, SLOT, ALL_RIGHTS));
        struct ibv_qp *qp = new_qp(options);
        connect_qp(qp, options, address_of(qp));
        EQUAL(state_of(qps[0]), IBV_QPS_RTS);
        OK(ibv_destroy_qp(qp));
        OK(ibv_dereg_mr(mr));
    }
    return unused;
}

static void sleep_and_poll(void) {
    for (;;) {
        OK(ibv_req_notify_cq(cq, 0));
        while (poll_some())
            continue;
        if (!outstanding)
            return;
        struct ibv_cq *woken;
        void *unused;
        OK(ibv_get_cq_event(cq->channel, &woken, &unused));
        ibv_ack_cq_events(woken, 1);
    }
}

static void crowd(struct ibv_comp_channel *channel, struct ibv_srq *srq) {
    cq = new_cq(channel);
    region = new_region(COUNTER * SLOT + 8);
    fill(region.bytes + SOURCE * SLOT, SLOT, REQUESTS);
    EACH(qp, qps)
        *qp = connected(OPTIONS(.cq = cq, .srq = srq, .min_rnr_timer = 1));
    for (uint32_t index = 0; index < RECEIVES; index++)
        give_receive(index);

    pthread_t threads[THREADS + 1];
    for (uintptr_t i = 0; i < COUNT(threads); i++)
        OK(pthread_create(&threads[i], NULL, i < THREADS ? work : churn, (void *)i));
    if (channel)
        sleep_and_poll();
    EACH(thread, threads)
        OK(pthread_join(*thread, NULL));
    barrier();
    EQUAL(*(uint64_t *)(region.bytes + COUNTER * SLOT), REQUESTS / 4);
    CHECK(stays_empty(cq, 0));
}

CASE(polling, PAIR) { crowd(NULL, NULL); }

CASE(polling_with_a_shared_receive_queue, PAIR) {
    struct ibv_srq_init_attr init = {.attr = {.max_wr = RECEIVES, .max_sge = 1}};
    crowd(NULL, MADE(ibv_create_srq(pd, &init)));
}

CASE(sleeping, PAIR) { crowd(MADE(ibv_create_comp_channel(context)), NULL); }
