/*
 * Seeded sequences of verbs calls, and a transcript that holds nothing particular to a device: no
 * number, key, address, limit or timing. Each line reads "CALL -> RESULT".
 */
#pragma once

#include "../verbs/harness/harness.h"

/* The episodes. Each makes its own objects and destroys them. */
void objects_episode(void);
void transitions_episode(void);
void queues_episode(void);
void traffic_episode(void);

/* Draws. Make at most one in an expression, since C leaves their order open. */
unsigned below(unsigned limit);
bool one_in(unsigned odds);
#define ANY(array) ((array)[below(COUNT(array))])

/* Adds to the present line. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
/* Whether to make this mistake, which it then names. A line has one mistake at most. */
bool mistake(unsigned odds, const char *name);
/* Ends the line. */
__attribute__((format(printf, 1, 2))) void result(const char *format, ...);
/* Ends it with an error number, and returns whether that is zero. */
bool returned(int error);
/* Ends it with "ok", or with errno if there is no object. */
void *made(void *object);

const char *type_name(enum ibv_qp_type type);
const char *state_name(enum ibv_qp_state state);
/* Prints a line with the fields of a completion that are defined. */
void report(const char *queue, const struct ibv_wc *wc, enum ibv_qp_type type);

/* One end of the traffic: memory.c */

#define ARENA (64 * KIB)

struct area {
    struct ibv_mr *mr;
    uint64_t iova;
    size_t length;
};

struct window {
    struct ibv_mw *mw;
    uint32_t key;
    uint64_t address;
    size_t length; /* Zero while it is unbound. */
};

struct end {
    const char *name;
    struct ibv_qp *qp;
    unsigned receives; /* Posted and not yet reported. */
    uint8_t *bytes;
    /* All of the bytes with every right, with none, and in another domain; and a part of them. */
    struct area whole, bare, foreign, part;
    uint32_t stale_key;
    struct window windows[2]; /* Of type 1 and of type 2. */
};

void register_memory(struct end *end, struct ibv_pd *foreign);
void release_memory(struct end *end);
/* Fills `list` with pieces of `length` bytes in all, and returns their number. */
int choose_list(struct end *end, struct ibv_sge *list, size_t length, bool written);
/* May spoil a piece of such a list. */
void spoil_list(struct end *end, struct ibv_sge *list, int count, bool written);
struct remote choose_remote(struct end *end, size_t length, bool aligned);
/* Chooses what a window is to cover. */
struct ibv_mw_bind_info choose_binding(struct end *end, struct window *window);
uint32_t checksum(const struct end *end);
