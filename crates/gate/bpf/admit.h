/* The decision on a frame. It mirrors crates/policy/src/tables.rs, which explains it, and a
 * property test holds the two to the same verdicts and the same words. */
#pragma once

#include "base.h"
#include <cordage_policy.h>

enum {
    TENANTS = 256,
    SLOTS = 4096,
    BLOCK_SHIFT = 10,
    BLOCKS = 1 << (24 - BLOCK_SHIFT),
    MANAGEMENT_LEN = 256,
    FULL_PAYLOAD = 4096,
    MIN_CHARGE = 8,
    TICK_SHIFT = 12,
    COST_SHIFT = 8,
    RECHECK_NS = 20000000,
    RECHECK_SHARE_NS = 2000000,
    MAX_REPLY_CREDIT = 1 << 16,
    FRAME_VERSION = 1,
};
#define MAX_BYTE_CREDIT (1LL << 44)
#define MAX_MESSAGE (1U << 31)

enum { CUT_OFF = 2 };
enum { ALLOW_SEND = 1, ALLOW_WRITE = 2, ALLOW_READ = 4, ALLOW_ATOMIC = 8 };
enum { RC = 2, UC = 3, UD = 4, XRC_SEND = 9, XRC_RECEIVE = 10 };

struct header {
    u8 version, kind, flags, detail;
    u16 source_lid, lid;
    u32 source_qp, qp, psn, ack, immediate, key, total, srq;
    u64 addr;
};

struct crossing {
    u32 source_slot, source_id, destination_slot, destination_id;
};

struct bucket {
    u64 due, cost, tolerance, waited;
};

struct limits {
    struct bucket bytes, messages, share;
    u64 padding[4];
};

struct counters {
    u64 messages, bytes, throttled, denied, forged, padding[3];
};

struct credit {
    s64 replies, bytes;
};

struct tables {
    u64 valid_until, padding[7];
    u8 states[TENANTS];
    struct limits limits[TENANTS];
    u64 endpoints[SLOTS];
    struct counters counters[SLOTS];
    u32 blocks[BLOCKS];
    u8 reach[TENANTS][TENANTS];
    struct credit credits[TENANTS][TENANTS];
};

struct tables gate_tables SEC(".bss.tables");

/* A verdict is one of these, or the nanoseconds to wait. */
enum { PASS = 0, DROP = -1 };

INLINE u32 id_of(u64 occupant) { return occupant; }
INLINE u16 lid_of(u64 occupant) { return occupant >> 32; }
INLINE u8 tenant_of(u64 occupant) { return occupant >> 48; }
INLINE u8 state_of(u64 occupant) { return occupant >> 56; }

INLINE u64 occupant(u32 slot) { return ACQUIRE(gate_tables.endpoints[slot % SLOTS]); }
INLINE struct counters *counters_of(u32 slot) { return &gate_tables.counters[slot % SLOTS]; }

INLINE u64 bucket_delay(struct bucket *bucket, u64 tick, u32 units) {
    if (ACQUIRE(bucket->cost) == 0 || units == 0)
        return 0;
    s64 excess = LOAD(bucket->due) - tick - LOAD(bucket->tolerance);
    if (excess <= 0)
        return 0;
    STORE(bucket->waited, 1);
    return ((u64)excess >> TICK_SHIFT) + 1;
}

INLINE void bucket_charge(struct bucket *bucket, u64 tick, u32 units) {
    u64 ticks = ACQUIRE(bucket->cost) * units >> COST_SHIFT;
    if (ticks == 0)
        return;
    u64 due = LOAD(bucket->due);
    if ((s64)(due - tick) >= 0 ||
        __sync_val_compare_and_swap(&bucket->due, due, tick + ticks) != due)
        ADD(bucket->due, ticks);
}

/* The verifier walks every path on which it knows a different value, and a link is loaded while
 * somebody waits. So facts are computed as 0 or 1 by arithmetic, which it does not follow. */
INLINE u32 hidden(u32 value) {
    barrier_var(value);
    return value;
}
INLINE u32 is_in(u32 set, u32 member) { return hidden(set >> member & 1); }
INLINE u32 is_below(u64 a, u64 b) {
    u64 difference = a - b;
    barrier_var(difference);
    return hidden(difference >> 63);
}

struct facts {
    u32 needs, messages, is_reply, is_response, grants_replies, grants_bytes;
};

#define OP(name) (1 << CORDAGE_##name)

/* False if no transport makes such a frame. The gate's own limit on a payload is the tighter. */
INLINE bool learn(struct facts *facts, const struct header *header, u32 payload) {
    u32 op = header->kind & 15, service = header->kind >> 4, flags = header->flags;
    u32 sends = is_in(OP(SEND), op), writes = is_in(OP(WRITE), op), reads = is_in(OP(READ), op);
    u32 atomic = is_in(OP(COMPARE_SWAP) | OP(FETCH_ADD), op);
    u32 stores = is_in(OP(ATOMIC_WRITE), op), acknowledges = is_in(OP(ACK) | OP(NAK), op);
    facts->is_response = is_in(OP(RESPONSE), op);
    facts->is_reply = facts->is_response | acknowledges;

    u32 requesters = 1 << RC | 1 << UC | 1 << UD | 1 << XRC_SEND;
    u32 wrong = (header->version ^ FRAME_VERSION) | is_below(CORDAGE_NAK, op) |
                is_in(~(requesters | facts->is_reply << XRC_RECEIVE), service) |
                (reads | acknowledges) * payload | (atomic | stores) * (payload ^ 16) |
                (reads & is_below(MAX_MESSAGE, header->total));
    if (hidden(wrong))
        return false;

    u32 immediate = is_in(flags, 2), invalidates = is_in(flags, 3), last = is_in(flags, 1);
    facts->needs = (sends | (writes & immediate)) * ALLOW_SEND |
                   (writes | stores | (sends & invalidates)) * ALLOW_WRITE | reads * ALLOW_READ |
                   atomic * ALLOW_ATOMIC;
    facts->messages = facts->is_reply | last | is_below(payload, FULL_PAYLOAD);
    u32 answered = (facts->is_reply ^ 1) & is_in(1 << RC | 1 << XRC_SEND, service);
    facts->grants_replies = answered * (1 + (reads | atomic));
    facts->grants_bytes = answered * (reads * header->total + atomic * 8);
    return true;
}

INLINE bool is_source(const struct header *header, u32 slot, u64 sender) {
    u32 block = header->source_qp >> BLOCK_SHIFT;
    if (block >= BLOCKS)
        return false;
    u32 owner = (u32)ACQUIRE(gate_tables.blocks[hidden(block) % BLOCKS]) - 1;
    if (header->source_lid != lid_of(sender) || owner >= SLOTS)
        return false;
    if (owner == slot)
        return true;
    u64 other = occupant(hidden(owner));
    return header->kind >> 4 == XRC_RECEIVE && id_of(other) != 0 &&
           tenant_of(other) == tenant_of(sender);
}

INLINE int refuse(u64 *counter) {
    ADD(*counter, 1);
    return DROP;
}

/* With `is_management`, the header is ignored and `payload` is MANAGEMENT_LEN. */
INLINE int admit(u64 now, const volatile struct crossing *crossing, bool is_management,
                 const struct header *header, u32 payload) {
    struct tables *tables = &gate_tables;
    if (now >= ACQUIRE(tables->valid_until))
        return RECHECK_NS;
    if (crossing->source_slot >= SLOTS || crossing->destination_slot >= SLOTS ||
        crossing->source_id == 0 || crossing->destination_id == 0)
        return DROP;
    u64 source = occupant(crossing->source_slot);
    u64 destination = occupant(crossing->destination_slot);
    if (id_of(source) != crossing->source_id || id_of(destination) != crossing->destination_id)
        return DROP;
    u64 from = tenant_of(source), to = tenant_of(destination);
    struct counters *counters = counters_of(crossing->source_slot);

    struct facts facts = {.messages = 1};
    if (!is_management &&
        !(learn(&facts, header, payload) && is_source(header, crossing->source_slot, source)))
        return refuse(&counters->forged);

    u32 reach = LOAD(tables->reach[from][to]);
    if (facts.needs ? facts.needs & ~reach : !(reach | LOAD(tables->reach[to][from])))
        return refuse(&counters->denied);
    u32 states =
        state_of(source | destination) | LOAD(tables->states[from]) | LOAD(tables->states[to]);
    if (states)
        return states & CUT_OFF ? refuse(&counters->denied) : RECHECK_NS;

    struct credit *asked = &tables->credits[to][from];
    u32 is_short = is_below(payload, FULL_PAYLOAD);
    bool covered = facts.is_reply && (!is_short || LOAD(asked->replies) > 0) &&
                   (!facts.is_response || LOAD(asked->bytes) >= (s64)payload);
    struct limits *limits = &tables->limits[covered ? to : from];
    u32 messages = facts.messages, bytes = payload;
    if (covered) {
        counters = counters_of(crossing->destination_slot);
        bytes = (payload - is_short * MIN_CHARGE) * is_below(MIN_CHARGE, payload);
        messages = 0;
    } else {
        bytes += (MIN_CHARGE - payload) * is_below(payload, MIN_CHARGE);
    }

    u64 tick = now << TICK_SHIFT;
    u64 delay = bucket_delay(&limits->bytes, tick, bytes);
    delay = least(most(delay, bucket_delay(&limits->messages, tick, messages)), RECHECK_NS);
    if (delay == 0)
        delay = least(bucket_delay(&limits->share, tick, bytes), RECHECK_SHARE_NS);
    if (delay != 0) {
        ADD(counters->throttled, 1);
        return delay;
    }
    bucket_charge(&limits->bytes, tick, bytes);
    bucket_charge(&limits->messages, tick, messages);
    bucket_charge(&limits->share, tick, bytes);

    if (covered && is_short)
        ADD(asked->replies, -1);
    if (covered && payload != 0)
        ADD(asked->bytes, -(s64)payload);
    struct credit *asking = &tables->credits[from][to];
    if (facts.grants_replies != 0 && LOAD(asking->replies) < MAX_REPLY_CREDIT)
        ADD(asking->replies, facts.grants_replies);
    if (facts.grants_bytes != 0 && LOAD(asking->bytes) < MAX_BYTE_CREDIT)
        ADD(asking->bytes, facts.grants_bytes);
    if (messages & ~facts.is_reply)
        ADD(counters->messages, 1);
    if (payload != 0)
        ADD(counters->bytes, payload);
    return PASS;
}

/* Whether the last of `count` more frames that cost `ticks` each would not have to wait. */
INLINE bool bucket_has(struct bucket *bucket, u64 tick, u64 ticks, u64 count) {
    s64 excess = LOAD(bucket->due) + (count - 1) * ticks - tick - LOAD(bucket->tolerance);
    return ticks == 0 || excess <= 0;
}

INLINE u64 ticks_of(struct bucket *bucket, u32 units) {
    return ACQUIRE(bucket->cost) * units >> COST_SHIFT;
}

/* Does what `count` calls of `admit` would, for frames like the one that has just passed: a SEND on
 * RC of at most MIN_CHARGE bytes. If one of them would wait, it does nothing and returns false. */
INLINE bool admit_alike(u64 now, const volatile struct crossing *crossing, u32 payload, u64 count) {
    u64 source = occupant(crossing->source_slot);
    u64 destination = occupant(crossing->destination_slot);
    if (id_of(source) != crossing->source_id || id_of(destination) != crossing->destination_id)
        return false;
    u64 from = tenant_of(source), to = tenant_of(destination), tick = now << TICK_SHIFT;
    struct limits *limits = &gate_tables.limits[from];
    u64 bytes = ticks_of(&limits->bytes, MIN_CHARGE), share = ticks_of(&limits->share, MIN_CHARGE);
    u64 messages = ticks_of(&limits->messages, 1);
    if (!bucket_has(&limits->bytes, tick, bytes, count) ||
        !bucket_has(&limits->messages, tick, messages, count) ||
        !bucket_has(&limits->share, tick, share, count))
        return false;
    ADD(limits->bytes.due, bytes * count);
    ADD(limits->messages.due, messages * count);
    ADD(limits->share.due, share * count);

    struct credit *asking = &gate_tables.credits[from][to];
    s64 room = MAX_REPLY_CREDIT - LOAD(asking->replies);
    if (room > 0)
        ADD(asking->replies, least(room, count));
    ADD(counters_of(crossing->source_slot)->messages, count);
    ADD(counters_of(crossing->source_slot)->bytes, payload * count);
    return true;
}
