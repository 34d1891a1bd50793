/* The gate's two entry points. They are run by BPF_PROG_TEST_RUN, and attached to nothing. */
#include "forward.h"

/* The sender's call. Each link has a copy of its own. */
SEC("syscall") int cordage_gate(void) { return forward_batch(); }

struct question {
    u64 now;
    struct crossing crossing;
    u32 is_management, payload;
    union copy copy;
};

/* The daemon's call, for a frame that it relays. */
SEC("syscall") int cordage_judge(const struct question *question) {
    struct crossing crossing = {
        LOAD(question->crossing.source_slot),
        LOAD(question->crossing.source_id),
        LOAD(question->crossing.destination_slot),
        LOAD(question->crossing.destination_id),
    };
    union copy copy;
#pragma unroll
    for (int i = 0; i < HEADER_WORDS; i++)
        copy.words[i] = LOAD(question->copy.words[i]);
    return consult(question->now, &crossing, question->is_management, &copy.header,
                   question->payload);
}
