/* What a link's program is bound to. Each section is an array that the loader supplies.
 * The rings are those of crates/ring/src/ring.rs, in the arrays of crates/ring/src/gate.rs. */
#pragma once

#include "admit.h"

enum {
    LINE = 64,
    WORD = 8,
    STAGING_BYTES = 128 << 10,
    DELIVERY_BYTES = 512 << 10,
    MAX_PAYLOAD = 32 << 10,
    SLACK = MAX_PAYLOAD + 128,
    TAG_SHIFT = 24,
    LEN_MASK = (1 << TAG_SHIFT) - 1,
    NAPPING = 1,
};

enum { FRAME = 0, ALIGNED_FRAME = 1, MANAGEMENT = 2, DEMOTE = 4, PAD = 0x7f };

/* A call's result. WAIT carries nanoseconds above these three bits. */
enum { SENT, MORE, FULL, WAIT, CLOSED, BROKEN, WAIT_SHIFT = 3 };

#define ON_A_LINE __attribute__((aligned(LINE)))

struct words {
    u32 version;
    u64 tail ON_A_LINE;
    u32 waiting;
    u32 attention ON_A_LINE;
};

/* The sender can write all of this at any moment. */
struct {
    struct words words;
    u8 data[STAGING_BYTES + SLACK];
} gate_staging SEC(".bss.staging");

/* The receiver can write all of this at any moment. */
struct {
    struct words words;
    u8 data[DELIVERY_BYTES + SLACK];
} gate_delivery SEC(".bss.delivery");

/* Neither end can reach this. The daemon writes `revoked` and `clock`; the lock guards the rest. */
struct {
    u64 lock;
    u64 ended; /* Zero, CLOSED or BROKEN. */
    u64 revoked;
    u64 taken; /* The position in the staging ring. */
    u64 head;  /* The position in the receiver's ring. */
    u64 limit; /* Up to here there was room when the receiver's tail was last read. */
    u64 rung;  /* The nap that was last interrupted. */
    u64 clock; /* Unless zero, the time. For tests. */
    u64 run;   /* The frames that are being forwarded together. */
} gate_state SEC(".bss.state");

/* Fixed before the program is verified, which removes the code that they rule out. */
const volatile struct {
    struct crossing crossing;
    u32 source_lid;
    u32 has_function;
} gate_settings SEC(".rodata.gate");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096);
} gate_bell SEC(".maps");

INLINE u64 *staged(u64 position) {
    barrier_var(position);
    return (u64 *)&gate_staging.data[position & (STAGING_BYTES - LINE)];
}

INLINE u64 *delivered(u64 position) {
    barrier_var(position);
    return (u64 *)&gate_delivery.data[position & (DELIVERY_BYTES - LINE)];
}

INLINE u64 stamp(u64 position) { return position / LINE << 32 | 1ULL << 31; }
INLINE bool is_stamped(u64 word, u64 position) { return word >> 31 == stamp(position) >> 31; }
INLINE u64 footprint(u64 len) { return (WORD + len + LINE - 1) & -(u64)LINE; }
INLINE u64 to_end(u64 position, u64 capacity) { return capacity - (position & (capacity - 1)); }
