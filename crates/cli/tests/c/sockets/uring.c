/* A connection that is midway through its channel goes to io_uring. */
#include "cases.h"

#include <linux/io_uring.h>
#include <sys/mman.h>

struct ring {
    int fd;
    struct io_uring_params layout;
    char *queues;
    struct io_uring_sqe *entry;
};

/* liburing makes its own system calls, or else uses `syscall`. False if the system forbids rings. */
static bool open_ring(struct ring *ring, bool unseen) {
    *ring = (struct ring){0};
    ring->fd = unseen ? inline_call(SYS_io_uring_setup, 1, (long)&ring->layout, 0)
                      : syscall(SYS_io_uring_setup, 1, &ring->layout);
    if (ring->fd < 0)
        return false;
    int access = PROT_READ | PROT_WRITE;
    size_t len = ring->layout.cq_off.cqes + ring->layout.cq_entries * sizeof(struct io_uring_cqe);
    ring->queues = mmap(NULL, len, access, MAP_SHARED, ring->fd, IORING_OFF_SQ_RING);
    ring->entry = mmap(NULL, sizeof *ring->entry, access, MAP_SHARED, ring->fd, IORING_OFF_SQES);
    CHECK(ring->queues != MAP_FAILED && ring->entry != MAP_FAILED);
    return true;
}

/* Submits one operation, and waits for its result. */
static int perform(struct ring *ring, int operation, int fd, void *bytes, size_t len) {
    unsigned *tail = (unsigned *)(ring->queues + ring->layout.sq_off.tail);
    unsigned *head = (unsigned *)(ring->queues + ring->layout.cq_off.head);
    unsigned *done = (unsigned *)(ring->queues + ring->layout.cq_off.tail);
    struct io_uring_cqe *results = (void *)(ring->queues + ring->layout.cq_off.cqes);
    *ring->entry =
        (struct io_uring_sqe){.opcode = operation, .fd = fd, .addr = (uintptr_t)bytes, .len = len};
    __atomic_store_n(tail, *tail + 1, __ATOMIC_RELEASE);
    EQUAL(syscall(SYS_io_uring_enter, ring->fd, 1, 0, 0, NULL, 0), 1);
    while (__atomic_load_n(done, __ATOMIC_ACQUIRE) == *head)
        syscall(SYS_io_uring_enter, ring->fd, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0);
    int result = results[*head % ring->layout.cq_entries].res;
    __atomic_store_n(head, *head + 1, __ATOMIC_RELEASE);
    return result;
}

static void mix_with_libc(bool unseen) {
    struct pair p = pair();
    struct ring ring;
    unsigned char bytes[10], wanted[10];
    put(p.a, 0, 30);
    put(p.b, 0, 10);
    if (!open_ring(&ring, unseen)) {
        dprintf(1, "no rings\n");
        return;
    }
    for (size_t at = 0; at < 90; at += 30) {
        expect(p.b, at, 10);
        for (int got = 0, part; got < 10; got += part)
            CHECK((part = perform(&ring, IORING_OP_RECV, p.b, bytes + got, 10 - got)) > 0);
        pattern(wanted, at + 10, 10);
        EQUAL(memcmp(bytes, wanted, 10), 0);
        expect(p.b, at + 20, 10);
        put(p.a, at + 30, 30);

        EQUAL(perform(&ring, IORING_OP_SEND, p.b, bytes, 10), 10);
        put(p.b, at + 20, 20);
        expect(p.a, at, 30);
    }
}

CASE(a_ring_that_is_made_through_libc_mixes_with_it) { mix_with_libc(false); }

CASE(a_ring_that_is_made_unseen_mixes_with_libc) { mix_with_libc(true); }
