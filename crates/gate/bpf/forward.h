/* Moves records from the sender's ring to the receiver's.
 *
 * Where the kernel guards returns against speculation, a call costs as much as all the rest of a
 * small frame. So a record makes one call, which also lets the verifier check its code just once.
 */
#pragma once

#include "function.h"
#include "link.h"

enum {
    BATCH = 64,
    /* The most frames that follow another in one step. */
    RUN = 31,
    GAP = 8,
    /* Up to this many bytes after the header are copied without a helper. */
    INLINE_BYTES = 256,
    ACK_REQUEST = 1 << 5,
    HEADER_WORDS = sizeof(struct header) / WORD,
};

union copy {
    struct header header;
    u64 words[HEADER_WORDS];
};

INLINE void publish(u64 tag, u64 len) {
    u64 head = LOAD(gate_state.head), next = head + footprint(len);
    /* An earlier lap's payload could pass for the next record's first word. */
    if (is_stamped(LOAD(*delivered(next)), next))
        STORE(*delivered(next), 0);
    RELEASE(*delivered(head), stamp(head) | tag << TAG_SHIFT | len);
    STORE(gate_state.head, next);
}

/* MORE if `size` bytes fit at the head, after padding if need be; otherwise FULL or BROKEN. */
__noinline int gate_make_room(u64 size) {
    u64 head = gate_state.head, tail = ACQUIRE(gate_delivery.words.tail);
    if (head - tail > DELIVERY_BYTES)
        return BROKEN;
    u64 limit = gate_state.limit = tail + DELIVERY_BYTES;
    u64 rest = to_end(head, DELIVERY_BYTES);
    if (size > rest) {
        if (head + rest > limit)
            return FULL;
        publish(PAD, rest - WORD);
        head += rest;
    }
    return head + size <= limit ? MORE : FULL;
}

INLINE int find_room(u64 size) {
    u64 head = gate_state.head;
    if (size <= to_end(head, DELIVERY_BYTES) && head + size <= gate_state.limit)
        return MORE;
    int room = gate_make_room(size);
    if (room != FULL)
        return room;
    /* Either the second look sees the room, or the receiver sees the request. */
    STORE(gate_delivery.words.waiting, 1);
    fence();
    return gate_make_room(size);
}

/* Copies the `len` bytes that follow the header and the gap. Both rings are the kernel's own
 * memory, so nothing can fault or sleep between a frame's charge and its delivery. */
INLINE void copy_rest(u64 *to, u64 *from, u64 len) {
    if (len <= INLINE_BYTES) {
#define ONE(i)           \
    if ((i)*WORD >= len) \
        return;          \
    STORE(to[i], LOAD(from[i]));
#define FOUR(i) ONE(i) ONE(i + 1) ONE(i + 2) ONE(i + 3)
        FOUR(0) FOUR(4) FOUR(8) FOUR(12) FOUR(16) FOUR(20) FOUR(24) FOUR(28);
        return;
    }
    /* The one helper that is a plain memmove. */
    struct bpf_dynptr source;
    barrier_var(len);
    if (len > MAX_PAYLOAD)
        return;
    bpf_dynptr_from_mem(from, len, 0, &source);
    bpf_dynptr_read(to, len, &source, 0, 0);
}

/* Releases the staged record, and says whether another follows. */
INLINE int advance(u64 size) {
    u64 taken = gate_state.taken += size;
    return is_stamped(LOAD(*staged(taken)), taken) ? MORE : SENT;
}

INLINE int demote(u64 len) {
    int room = find_room(LINE);
    if (room != MORE)
        return room;
    /* Nobody pays for it, so it carries nothing. */
    STORE(delivered(gate_state.head)[1], 0);
    publish(DEMOTE, len);
    gate_state.taken += LINE;
    return CLOSED;
}

/* Forwards the frames that are like one that has just passed, which is a SEND on RC in one line.
 * They may differ in their sequence numbers, their payloads and in asking for an acknowledgement,
 * on which no decision depends. All else is written from the header that was judged. */
__noinline int gate_repeat(u64 now, const union copy *judged, u64 len) {
    const u64 ASKS = (u64)ACK_REQUEST << 8 * offsetof(struct header, flags);
    if (!judged)
        return 0;
    u64 taken = gate_state.taken, head = gate_state.head, count = 0;
#pragma nounroll
    for (; count < RUN; count++) {
        u64 at = taken + count * LINE, *line = staged(at);
        u64 differs = ACQUIRE(line[0]) ^ (stamp(at) | len);
        differs |= (LOAD(line[1]) ^ judged->words[0]) & ~ASKS;
        differs |= (LOAD(line[2]) ^ judged->words[1]) | (LOAD(line[4]) ^ judged->words[3]) |
                   (LOAD(line[5]) ^ judged->words[4]) | (LOAD(line[6]) ^ judged->words[5]);
        if (differs)
            break;
    }
    /* Through memory, so that the verifier forgets the count and checks the rest once. */
    STORE(gate_state.run, least(count, (gate_state.limit - head) / LINE));
    count = LOAD(gate_state.run);
    if (count < 2 || !admit_alike(now, &gate_settings.crossing, len - sizeof(struct header), count))
        return 0;

    union copy copy = *judged;
    copy.header.source_lid = gate_settings.source_lid;
    u64 end = head + count * LINE;
    if (is_stamped(LOAD(*delivered(end)), end))
        STORE(*delivered(end), 0);
        /* Backwards, so that the receiver finds them all at once, and takes no line that is yet to
         * be written. */
#pragma nounroll
    for (u64 left = 0; left < RUN; left++) {
        end -= LINE;
        u64 *from = staged(taken + (end - head)), *to = delivered(end);
        STORE(to[1], (copy.words[0] & ~ASKS) | (LOAD(from[1]) & ASKS));
        STORE(to[2], copy.words[1]);
        STORE(to[3], LOAD(from[3]));
        STORE(to[4], copy.words[3]);
        STORE(to[5], copy.words[4]);
        STORE(to[6], copy.words[5]);
        STORE(to[7], LOAD(from[7]));
        RELEASE(to[0], stamp(end) | len);
        if (end == head)
            break;
    }
    gate_state.head += LOAD(gate_state.run) * LINE;
    gate_state.taken += LOAD(gate_state.run) * LINE;
    return 0;
}

/* Deals with the next staged record. */
__noinline int gate_forward(u64 now) {
    u64 taken = gate_state.taken;
    u64 word = ACQUIRE(*staged(taken));
    if (!is_stamped(word, taken))
        return SENT;
    u32 tag = word >> TAG_SHIFT & PAD, len = word & LEN_MASK;
    if (tag == PAD)
        return advance(to_end(taken, STAGING_BYTES));
    if (tag == DEMOTE && len <= WORD)
        return demote(len);
    /* A management datagram is moved as if its first bytes were a header. */
    u32 is_management = is_in(1 << MANAGEMENT, tag & 3), gap = (tag & ALIGNED_FRAME) * GAP;
    u32 rest = len - sizeof(struct header) - gap;
    if (tag > MANAGEMENT || rest > MAX_PAYLOAD || is_management * (len ^ MANAGEMENT_LEN) ||
        footprint(len) > to_end(taken, STAGING_BYTES))
        return BROKEN;
    int room = find_room(footprint(len));
    if (room != MORE)
        return room;

    union copy copy;
    u64 *from = staged(taken) + 1;
#pragma unroll
    for (int i = 0; i < HEADER_WORDS; i++)
        copy.words[i] = LOAD(from[i]);
    u32 payload = rest + is_management * sizeof(struct header);
    int verdict = admit(now, &gate_settings.crossing, is_management, &copy.header, payload);
    if (verdict == PASS && gate_settings.has_function)
        verdict = consult(now, &gate_settings.crossing, is_management, &copy.header, payload);
    if (verdict > 0)
        return WAIT | verdict << WAIT_SHIFT;

    if (verdict == PASS) {
        u64 claimed = copy.words[0];
        if (!is_management)
            copy.header.source_lid = gate_settings.source_lid;
        u64 *to = delivered(gate_state.head) + 1;
        u64 skip = HEADER_WORDS + (hidden(tag) & ALIGNED_FRAME);
        /* The receiver polls the first line, so that is written last and at one go. */
        copy_rest(to + skip, staged(LOAD(gate_state.taken)) + 1 + skip, rest);
#pragma unroll
        for (int i = 0; i < HEADER_WORDS; i++)
            STORE(to[i], copy.words[i]);
        publish(tag, len);
        u32 is_other = tag | (copy.header.kind ^ (RC << 4 | CORDAGE_SEND)) | is_below(WORD, rest);
        if (!gate_settings.has_function && hidden(is_other) == 0) {
            if (advance(LINE) == SENT)
                return SENT;
            copy.words[0] = claimed;
            gate_repeat(now, &copy, len);
            return advance(0);
        }
    }
    return advance(footprint(len));
}

/* Rings once for each of the receiver's naps: see crates/ring/src/attention.rs. */
INLINE void ring_bell(void) {
    fence();
    u64 nap = LOAD(gate_delivery.words.attention);
    if (!(nap & NAPPING) || nap == gate_state.rung)
        return;
    gate_state.rung = nap;
    /* The only failure is a full bell, which is readable already. */
    bpf_ringbuf_output(&gate_bell, &nap, 0, BPF_RB_FORCE_WAKEUP);
}

/* One call of the gate. */
INLINE int forward_batch(void) {
    /* Callers of a dead link leave the lock alone, so that the daemon sees it come free. */
    if (LOAD(gate_state.ended))
        return LOAD(gate_state.ended);
    if (LOAD(gate_state.revoked) && !LOAD(gate_state.lock))
        return CLOSED;
    if (__sync_val_compare_and_swap(&gate_state.lock, 0, 1) != 0)
        return MORE;
    int result = LOAD(gate_state.revoked) ? CLOSED : LOAD(gate_state.ended);
    if (result == 0) {
        u64 head = gate_state.head, now = LOAD(gate_state.clock) ?: bpf_ktime_get_ns();
        result = MORE;
#pragma nounroll
        for (int i = 0; i < BATCH && result == MORE; i++)
            result = gate_forward(now);
        RELEASE(gate_staging.words.tail, gate_state.taken);
        barrier_var(result);
        if (result == CLOSED || result == BROKEN)
            STORE(gate_state.ended, result);
        if (gate_state.head != head)
            ring_bell();
    }
    RELEASE(gate_state.lock, 0);
    return result;
}
