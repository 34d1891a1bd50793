/* The operator's function. */
#pragma once

#include "admit.h"

/* The linker replaces this with the operator's. */
__weak int cordage_policy(const struct cordage_frame *frame) {
    return frame ? CORDAGE_PASS : CORDAGE_DROP;
}

/* Asks about a frame that `admit` has passed, and counts a refusal. */
INLINE int consult(u64 now, const volatile struct crossing *crossing, bool is_management,
                   const struct header *header, u32 payload) {
    struct cordage_frame frame = {
        .now = now,
        .source_tenant = tenant_of(occupant(crossing->source_slot)),
        .destination_tenant = tenant_of(occupant(crossing->destination_slot)),
        .source_endpoint = crossing->source_id,
        .destination_endpoint = crossing->destination_id,
        .op = CORDAGE_MANAGEMENT,
        .payload = payload,
    };
    if (!is_management) {
        frame.op = header->kind & 15;
        frame.service = header->kind >> 4;
        frame.flags =
            header->flags & (CORDAGE_FIRST | CORDAGE_LAST | CORDAGE_IMMEDIATE | CORDAGE_INVALIDATE);
        frame.source_qp = header->source_qp;
        frame.destination_qp = header->qp;
        frame.key = header->key;
        frame.length = header->total;
        frame.address = header->addr;
    }
    if (cordage_policy(&frame) == CORDAGE_PASS)
        return PASS;
    return refuse(&counters_of(crossing->source_slot)->denied);
}
