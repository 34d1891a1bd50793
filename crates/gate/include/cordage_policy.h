/* An operator's own policy function for cordage. See docs/gate.md.
 *
 *     clang -target bpf -mcpu=v3 -O2 -g -ffreestanding -I DIRECTORY -c policy.c
 *
 * This interface is stable: the structure grows only at its end, and no value changes its meaning.
 */
#ifndef CORDAGE_POLICY_H
#define CORDAGE_POLICY_H

#include <stdint.h>

enum cordage_op {
    CORDAGE_SEND = 0,
    CORDAGE_WRITE = 1,
    CORDAGE_READ = 2,
    CORDAGE_COMPARE_SWAP = 3,
    CORDAGE_FETCH_ADD = 4,
    CORDAGE_ATOMIC_WRITE = 5,
    CORDAGE_RESPONSE = 6, /* Part of a READ's data, or an atomic's old word. */
    CORDAGE_ACK = 7,
    CORDAGE_NAK = 8,
    CORDAGE_MANAGEMENT = 255, /* A connection manager's datagram. What follows `payload` is zero. */
};

enum cordage_flag {
    CORDAGE_FIRST = 1, /* The first frame of a message. */
    CORDAGE_LAST = 2,
    CORDAGE_IMMEDIATE = 4,
    CORDAGE_INVALIDATE = 8,
};

/* A frame that the configured policy has let pass. */
struct cordage_frame {
    uint64_t now;           /* CLOCK_MONOTONIC, in nanoseconds. */
    uint32_t source_tenant; /* Tenants' numbers are below 256. */
    uint32_t destination_tenant;
    uint32_t source_endpoint; /* An endpoint is one process's attachment to the fabric. */
    uint32_t destination_endpoint;
    uint32_t op;      /* enum cordage_op */
    uint32_t payload; /* This frame's bytes. */
    uint32_t service; /* The sender's enum ibv_qp_type. */
    uint32_t flags;   /* enum cordage_flag */
    uint32_t source_qp;
    uint32_t destination_qp;
    uint32_t key;     /* The remote key, or a datagram's queue key. */
    uint32_t length;  /* The whole message's bytes, as the sender states them. */
    uint64_t address; /* The remote address of the message's first byte. */
};

enum cordage_verdict {
    CORDAGE_PASS = 0,
    CORDAGE_DROP = 1, /* Other values are reserved, and drop the frame too. */
};

/* Define this. `frame` is never null, but the verifier wants that checked. */
int cordage_policy(const struct cordage_frame *frame);

#endif
