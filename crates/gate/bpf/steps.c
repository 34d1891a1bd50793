/* For examples/steps.rs: the gate, and variants that each undo one of its optimisations.
 * Nothing here is part of the product. */
#include "gate.c"

enum {
    BPF_MAP_TYPE_HASH = 1,
    BPF_MAP_TYPE_ARRAY = 2,
    BPF_MAP_TYPE_PROG_ARRAY = 3,
    BPF_MAP_TYPE_ARRAY_OF_MAPS = 12,
    BPF_RB_NO_WAKEUP = 1,
};

/* A frame with eight bytes of payload. */
struct request {
    union copy copy;
    u64 payload;
};

/* Where the caller keeps its request: a header, and then the payload. */
u64 user_address SEC(".data.caller");

SEC("syscall") int empty(void) { return SENT; }

INLINE u64 *next_request(void) { return staged(gate_state.taken) + 1; }

INLINE int submit(void) {
    STORE(*staged(gate_state.taken), stamp(gate_state.taken) | sizeof(struct request));
    return forward_batch();
}

/* The request is the call's argument, which the kernel allocates, copies in and copies out. */
SEC("syscall") int from_context(const u64 *words) {
    u64 *to = next_request();
#pragma unroll
    for (u32 i = 0; i < sizeof(struct request) / WORD; i++)
        to[i] = LOAD(words[i]);
    return submit();
}

/* The request is fetched from the caller's own memory. */
SEC("syscall") int from_user(void) {
    if (bpf_copy_from_user(next_request(), sizeof(struct request), (void *)user_address))
        return BROKEN;
    return submit();
}

/* Room for the request is allocated and freed. */
SEC("syscall") int allocating(void) {
    void *room = bpf_ringbuf_reserve(&gate_bell, sizeof(struct request), 0);
    if (!room)
        return BROKEN;
    bpf_ringbuf_discard(room, BPF_RB_NO_WAKEUP);
    return forward_batch();
}

struct {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
    __uint(max_entries, 1);
    __uint(key_size, sizeof(u32));
    __array(values, int(void));
} operations SEC(".maps") = {.values = {cordage_gate}};

/* The operation's number, which the request names, leads to its program. */
SEC("syscall") int dispatching(void *context) {
    union copy request = {.words = {LOAD(*next_request())}};
    bpf_tail_call(context, &operations, request.header.kind & 15);
    return BROKEN;
}

struct ring {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, u32);
    __type(value, u64);
} only_ring SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __uint(max_entries, 1);
    __type(key, u32);
    __array(values, struct ring);
} rings SEC(".maps") = {.values = {&only_ring}};

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, SLOTS);
    __type(key, u32);
    __type(value, u32);
} routes SEC(".maps");

/* The destination's handle leads to a route, and the route to a ring. */
SEC("syscall") int routing(void) {
    u32 handle = LOAD(((struct header *)next_request())->qp), first = 0;
    u32 *route = bpf_map_lookup_elem(&routes, &handle);
    void *ring = route ? bpf_map_lookup_elem(&rings, route) : NULL;
    return ring && bpf_map_lookup_elem(ring, &first) ? forward_batch() : BROKEN;
}

/* One full frame, whose payload goes from the caller's memory straight to the receiver's ring. It
 * takes no lock and survives no fault, so it flatters the idea. */
SEC("syscall") int by_reference(void) {
    union copy copy;
    u64 len = sizeof(struct header) + GAP + MAX_PAYLOAD;
    int room = find_room(footprint(len));
    if (room != MORE)
        return room;
    u64 *from = staged(0), *to = delivered(gate_state.head) + 1;
#pragma unroll
    for (int i = 0; i < HEADER_WORDS; i++)
        to[i] = copy.words[i] = LOAD(from[1 + i]);
    if (admit(bpf_ktime_get_ns(), &gate_settings.crossing, false, &copy.header, MAX_PAYLOAD) ||
        bpf_copy_from_user(to + HEADER_WORDS + 1, MAX_PAYLOAD, (void *)user_address))
        return BROKEN;
    publish(ALIGNED_FRAME, len);
    ring_bell();
    return SENT;
}
