/*
 * Cases that check a verbs device from the outside. Each file in cases/ is a topic.
 *
 * A case runs in fresh processes: one, or an initiator and a target that both run its body and
 * branch on `is_target`. A function marked "collective" has to be called by both.
 */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define EACH(item, array) \
    for (__auto_type item = &(array)[0]; item < (array) + COUNT(array); item++)

/* Cases: main.c */

enum {
    SOLO = 0,
    PAIR = 1 << 0,
    /* A pair, run cold and after much traffic, each with a passive and a polling target. */
    EVERY_PATH = PAIR | 1 << 1,
    /* Soft-RoCE behaves otherwise, or the case is about cordage's own promises. */
    CORDAGE_ONLY = 1 << 2,
    /* The target ends by SIGKILL or `_exit`. */
    TARGET_LEAVES = 1 << 3,
    /* The case calls `open_device` itself. */
    UNOPENED = 1 << 4,
};

void add_case(const char *file, const char *name, void (*body)(void), int flags);

#define CASE(name, flags)                                       \
    static void name(void);                                     \
    __attribute__((constructor)) static void add_##name(void) { \
        add_case(__FILE__, #name, name, flags);                 \
    }                                                           \
    static void name(void)

extern bool is_target;
/* Whether this process polls a CQ while it waits for its peer, or makes no verbs call. */
extern bool polls_while_waiting;
extern int peer_socket;

/* Checks: check.c */

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line,
                                                             const char *format, ...);
/* Says what the case is doing, for the report of a failure or a hang. */
__attribute__((format(printf, 1, 2))) void step(const char *format, ...);
void fail_after(unsigned seconds);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define EQUAL(actual, expected)                                                        \
    ({                                                                                 \
        long long actual_ = (actual), expected_ = (expected);                          \
        if (actual_ != expected_)                                                      \
            FAIL("%s is %lld, not %s (%lld)", #actual, actual_, #expected, expected_); \
    })
#define OK(call) EQUAL(call, 0)
/* The value of a call that returns NULL on failure. */
#define MADE(call)                        \
    ({                                    \
        __auto_type made_ = (call);       \
        if (!made_)                       \
            FAIL("%s failed: %m", #call); \
        made_;                            \
    })
#define REFUSED(call, error) (errno = 0, CHECK((call) == NULL), EQUAL(errno, error))

/* Bytes that depend on `seed` and their position, none of them zero. */
void fill(void *bytes, size_t length, unsigned seed);
bool holds(const void *bytes, size_t length, unsigned seed);
bool is_zero(const void *bytes, size_t length);

/* This process: usage.c */

double now(void);
/* A number from a "Name: value" line of a file in /proc. */
long proc_value(const char *path, const char *name);
bool is_readable(int fd, int timeout_ms);
void set_nonblocking(int fd);
uint8_t *map_pages(size_t length);

struct usage {
    long descriptors, mappings, threads, resident_kib;
};
struct usage usage(void);
/* Fails if the process holds much more than it did `before`. */
void check_no_growth(struct usage before);

/* The device and the peer: device.c */

extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct ibv_device_attr limits;
extern struct ibv_port_attr port;
extern bool on_cordage;

bool device_is_cordage(void);
void open_device(void);
void close_device(void);

/* Collective: swaps `length` bytes with the peer, outside verbs. */
void exchange(const void *mine, void *theirs, size_t length);
/* Collective: returns once both have arrived. */
void barrier(void);

#define ALL_RIGHTS                                                               \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | \
     IBV_ACCESS_REMOTE_ATOMIC)

struct remote {
    uint64_t address;
    /* Wider than a key, so that no padding is sent to the peer. */
    uint64_t key;
};

/* Registered memory, and where the peer has its counterpart. */
struct region {
    uint8_t *bytes;
    struct ibv_mr *mr;
    struct remote peer;
};

/* Zeroed pages with all rights. Collective in a pair. */
struct region new_region(size_t length);
/* Collective in a pair. */
struct region share(struct ibv_mr *mr);
struct ibv_sge piece(struct region region, size_t offset, size_t length);
struct remote remote_at(struct region region, size_t offset);

/* Queue pairs: qp.c */

#define DEPTH 256
#define MAX_SGE 6
#define MAX_INLINE 64
#define QKEY 0x11223344
#define GRH 40

struct qp_options {
    enum ibv_qp_type type;
    struct ibv_cq *cq; /* NULL makes one, for both queues. */
    struct ibv_srq *srq;
    uint32_t depth;
    int rights, signal_all;
    enum ibv_mtu mtu;
    uint8_t timeout, retry_cnt, rnr_retry, min_rnr_timer;
    uint32_t psn;
    enum ibv_qp_state state; /* Where `connect_qp` stops. */
};

/* Options with defaults. The sequence numbers start just before they wrap. */
#define OPTIONS(...)                                                                             \
    ({                                                                                           \
        _Pragma("GCC diagnostic push")                                                           \
            _Pragma("GCC diagnostic ignored \"-Woverride-init\"") struct qp_options options_ = { \
                .type = IBV_QPT_RC,                                                              \
                .depth = DEPTH,                                                                  \
                .rights = ALL_RIGHTS,                                                            \
                .mtu = port.active_mtu,                                                          \
                .timeout = 16,                                                                   \
                .retry_cnt = 6,                                                                  \
                .rnr_retry = 7,                                                                  \
                .min_rnr_timer = 12,                                                             \
                .psn = 0xfffffd,                                                                 \
                .state = IBV_QPS_RTS,                                                            \
                __VA_ARGS__};                                                                    \
        _Pragma("GCC diagnostic pop") options_;                                                  \
    })

struct address {
    union ibv_gid gid;
    uint32_t qpn;
    uint16_t lid;
};

struct ibv_cq *new_cq(struct ibv_comp_channel *channel);
struct ibv_qp_init_attr qp_init_attr(struct qp_options options);
struct ibv_qp *new_qp(struct qp_options options);
/* Destroys a QP and its CQ. */
void destroy_qp(struct ibv_qp *qp);
struct address address_of(struct ibv_qp *qp);
/* Collective: the address of the peer's QP. */
struct address peer_of(struct ibv_qp *qp);
struct ibv_ah_attr path_to(struct address peer);
/* Fills in every attribute for the step up to `state`, and returns the mask that it requires. */
int transition(struct ibv_qp_attr *attr, enum ibv_qp_state state, struct qp_options options,
               struct address peer);
/* Takes a QP from RESET to `options.state`. */
void connect_qp(struct ibv_qp *qp, struct qp_options options, struct address peer);
/* A QP connected to the peer's (collective) or, in a single process, to itself. */
struct ibv_qp *connected(struct qp_options options);
enum ibv_qp_state state_of(struct ibv_qp *qp);
void move_to(struct ibv_qp *qp, enum ibv_qp_state state);

/* Requests and completions: work.c */

/* A signalled request. An atomic one adds 1, or swaps 0 for 0. */
struct ibv_send_wr request(enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge *sge,
                           struct remote remote);
/* Returns `ibv_post_send`'s result, having checked `bad_wr`. */
int try_post(struct ibv_qp *qp, struct ibv_send_wr wr);
int try_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge *sges, int count);
void post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge sge,
          struct remote remote);
void post_send(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge);
void post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge);
struct ibv_wc next_completion(struct ibv_cq *cq);
/* Whether the CQ stays empty for this long. */
bool stays_empty(struct ibv_cq *cq, double seconds);
/* Waits for the next asynchronous event, checks its type and acknowledges it. */
struct ibv_async_event expect_event(enum ibv_event_type type);
/* Collective: enough traffic for the two processes to count as busy. */
void warm_up(void);

struct ibv_wc expect_at(const char *file, int line, struct ibv_qp *qp, uint64_t id,
                        enum ibv_wc_status status);
/* Waits for the next completion on the QP's CQ and checks it. */
#define EXPECT(qp, id, status) expect_at(__FILE__, __LINE__, qp, id, status)
#define DONE(qp, id) EXPECT(qp, id, IBV_WC_SUCCESS)
