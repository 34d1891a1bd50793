#include "stream.h"

#include <sched.h>

/* The memory is rows of slots, and the word that the peer adds to. */
#define SLOT (40 * KIB)
enum { OUTGOING, INCOMING, TARGET, COUNTER };

#define RECEIVE (1ul << 63)
#define OPTIONS_OF_STREAM \
    OPTIONS(.timeout = stream_timeout, .retry_cnt = stream_retries, .min_rnr_timer = 8)

uint8_t stream_timeout = 8, stream_retries = 2;

/* Each round of four shares a length and a target, so that its READ fetches what it wrote. */
static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                             IBV_WR_ATOMIC_FETCH_AND_ADD};

static size_t slot(int row, uint64_t index) {
    return (row * STREAM_DEPTH + index % STREAM_DEPTH) * SLOT;
}

static size_t length_of(uint64_t round) { return 1 + round * 7919 % (round % 4 ? 200 : SLOT); }

static void give_receive(struct stream *stream, uint64_t round) {
    post_receive(stream->qp, RECEIVE | round, piece(stream->region, slot(INCOMING, round), SLOT));
}

struct stream open_stream(void) {
    size_t length = slot(COUNTER, 0) + 8;
    struct ibv_mr *mr = MADE(ibv_reg_mr(pd, map_pages(length), length, ALL_RIGHTS));
    return (struct stream){.qp = new_qp(OPTIONS_OF_STREAM),
                           .region = {.bytes = mr->addr, .mr = mr}};
}

struct stream_address stream_address(const struct stream *stream) {
    struct remote memory = {(uintptr_t)stream->region.bytes, stream->region.mr->rkey};
    return (struct stream_address){address_of(stream->qp), memory};
}

void connect_stream(struct stream *stream, struct stream_address peer) {
    stream->region.peer = peer.memory;
    connect_qp(stream->qp, OPTIONS_OF_STREAM, peer.qp);
    for (int round = 0; round < STREAM_DEPTH; round++)
        give_receive(stream, round);
}

static void post_next(struct stream *stream) {
    uint64_t id = stream->posted++, round = id / 4;
    bool adds = opcodes[id % 4] == IBV_WR_ATOMIC_FETCH_AND_ADD;
    size_t length = adds ? 8 : length_of(round), offset = slot(OUTGOING, id);
    fill(stream->region.bytes + offset, length, id);
    post(stream->qp, opcodes[id % 4], id, piece(stream->region, offset, length),
         remote_at(stream->region, adds ? slot(COUNTER, 0) : slot(TARGET, round)));
}

static void check_receive(struct stream *stream, const struct ibv_wc *wc) {
    uint64_t round = stream->received++;
    EQUAL(wc->wr_id & ~RECEIVE, round);
    if (wc->status)
        return EQUAL(wc->status, IBV_WC_WR_FLUSH_ERR);
    EQUAL(wc->byte_len, length_of(round));
    CHECK(holds(stream->region.bytes + slot(INCOMING, round), wc->byte_len, 4 * round));
    give_receive(stream, round + STREAM_DEPTH);
}

static void check_request(struct stream *stream, const struct ibv_wc *wc) {
    uint64_t id = stream->completed++;
    const void *bytes = stream->region.bytes + slot(OUTGOING, id);
    EQUAL(wc->wr_id, id);
    if (stream->status)
        EQUAL(wc->status, IBV_WC_WR_FLUSH_ERR);
    else if (wc->status)
        stream->status = wc->status;
    else if (opcodes[id % 4] == IBV_WR_RDMA_READ)
        CHECK(holds(bytes, length_of(id / 4), id - 1));
    else if (opcodes[id % 4] == IBV_WR_ATOMIC_FETCH_AND_ADD)
        EQUAL(*(const uint64_t *)bytes, id / 4);
}

void pump(struct stream *stream, uint64_t limit) {
    struct ibv_wc completions[STREAM_DEPTH];
    int count = ibv_poll_cq(stream->qp->send_cq, COUNT(completions), completions);
    CHECK(count >= 0);
    for (int i = 0; i < count; i++)
        (completions[i].wr_id & RECEIVE ? check_receive : check_request)(stream, &completions[i]);
    while (!stream->status && stream->posted < limit &&
           stream->posted - stream->completed < STREAM_DEPTH)
        post_next(stream);
    if (!count)
        sched_yield();
}

void close_stream(struct stream *stream) {
    size_t length = stream->region.mr->length;
    destroy_qp(stream->qp);
    OK(ibv_dereg_mr(stream->region.mr));
    OK(munmap(stream->region.bytes, length));
}
