/* Endless traffic of every kind on one RC queue pair, with all of its data checked. */
#pragma once

#include "../verbs/harness/harness.h"

#define STREAM_DEPTH 16

struct stream_address {
    struct address qp;
    struct remote memory;
};

struct stream {
    struct ibv_qp *qp;
    struct region region;
    uint64_t posted, completed, received;
    /* The first error. After it, every request has to be flushed. */
    enum ibv_wc_status status;
};

/* By default its retries run out within a fraction of a second. */
extern uint8_t stream_timeout, stream_retries;

struct stream open_stream(void);
struct stream_address stream_address(const struct stream *stream);
void connect_stream(struct stream *stream, struct stream_address peer);
/* Handles the completions that are there, and posts until `limit` requests have been posted. */
void pump(struct stream *stream, uint64_t limit);
void close_stream(struct stream *stream);
