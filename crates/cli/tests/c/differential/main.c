/*
 * usage: verbs-differential FIRST COUNT
 *
 * Prints the transcripts of COUNT seeds from FIRST on. Each starts with the line "seed N".
 */
#include <stdarg.h>
#include <stdio.h>

#include "differential.h"

bool is_target, polls_while_waiting;
int peer_socket = -1;

static unsigned short generator[3];
static bool mistaken;

unsigned below(unsigned limit) { return (nrand48(generator) >> 4) % limit; }

bool one_in(unsigned odds) { return below(odds) == 0; }

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
}

bool mistake(unsigned odds, const char *name) {
    if (mistaken || !one_in(odds))
        return false;
    say(" !%s", name);
    return mistaken = true;
}

void result(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs(" -> ", stdout);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
    mistaken = false;
    errno = 0;
}

bool returned(int error) {
    result("%s", error ? strerrorname_np(error) ?: "negative" : "ok");
    return !error;
}

void *made(void *object) {
    returned(object ? 0 : errno ?: -1);
    return object;
}

const char *type_name(enum ibv_qp_type type) {
    return type == IBV_QPT_RC ? "RC" : type == IBV_QPT_UC ? "UC" : "UD";
}

const char *state_name(enum ibv_qp_state state) {
    static const char *names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    return state < COUNT(names) ? names[state] : "unknown";
}

void report(const char *queue, const struct ibv_wc *wc, enum ibv_qp_type type) {
    say("%s completion %lu", queue, wc->wr_id);
    unsigned flags = wc->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV);
    if (type == IBV_QPT_UD)
        flags |= wc->wc_flags & IBV_WC_GRH;
    if (wc->status != IBV_WC_SUCCESS)
        result("%s", ibv_wc_status_str(wc->status));
    else if (wc->opcode & IBV_WC_RECV)
        result("opcode %d, %u bytes, flags %#x, immediate %#x", wc->opcode, wc->byte_len, flags,
               flags & IBV_WC_WITH_IMM ? wc->imm_data : 0);
    else if (wc->opcode >= IBV_WC_RDMA_READ && wc->opcode <= IBV_WC_FETCH_ADD)
        result("opcode %d, %u bytes", wc->opcode, wc->byte_len);
    else
        result("opcode %d", wc->opcode);
}

int main(int argc, char **argv) {
    static void (*const episodes[])(void) = {
        objects_episode, transitions_episode, queues_episode,  traffic_episode,
        traffic_episode, traffic_episode,     traffic_episode, traffic_episode,
    };
    CHECK(argc == 3);
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_device();
    for (unsigned seed = atoi(argv[1]), end = seed + atoi(argv[2]); seed < end; seed++) {
        printf("seed %u\n", seed);
        step("seed %u", seed);
        fail_after(60);
        uint64_t mixed = (seed + 1) * 0x9e3779b97f4a7c15;
        mixed ^= mixed >> 29;
        memcpy(generator, &mixed, sizeof generator);
        episodes[seed % COUNT(episodes)]();
    }
    close_device();
    return 0;
}
