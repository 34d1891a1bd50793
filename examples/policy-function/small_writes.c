/* An operator's policy function: other tenants may WRITE only small messages, and nobody may
 * invalidate another tenant's keys. It counts each tenant's refusals, and after too many of them
 * drops all that tenant's requests to others, until the function is loaded again.
 *
 *     clang -target bpf -mcpu=v3 -O2 -g -ffreestanding -I crates/gate/include -c small_writes.c
 */
#include <cordage_policy.h>

enum { LARGEST_WRITE = 4096, PATIENCE = 100, TENANTS = 256 };

/* One copy serves every link and the relay, from any core at once. */
uint64_t refusals[TENANTS];

int cordage_policy(const struct cordage_frame *frame) {
    if (!frame)
        return CORDAGE_DROP;
    if (frame->source_tenant == frame->destination_tenant || frame->op >= CORDAGE_RESPONSE)
        return CORDAGE_PASS;

    uint64_t *count = &refusals[frame->source_tenant % TENANTS];
    if (*count >= PATIENCE)
        return CORDAGE_DROP;
    /* The sender states the length, so look at the frame's own size too. */
    int large = frame->length > LARGEST_WRITE || frame->payload > LARGEST_WRITE;
    if ((frame->op == CORDAGE_WRITE && large) || frame->flags & CORDAGE_INVALIDATE) {
        __sync_fetch_and_add(count, 1);
        return CORDAGE_DROP;
    }
    return CORDAGE_PASS;
}
