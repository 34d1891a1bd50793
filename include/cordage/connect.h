/* Connections by host and port that exchange no message, and regions that are found by name.
 *
 * The queue pairs are ordinary reliable ones: post to them with ibv_post_send and ibv_post_recv,
 * and end them with ibv_destroy_qp. A host is a name, an IP address or a LID; NULL or "" is the
 * caller's. The protection domain must be a cordage device's, or the call fails with EOPNOTSUPP. */
#ifndef CORDAGE_CONNECT_H
#define CORDAGE_CONNECT_H

#include <cordage/error.h>
#include <infiniband/verbs.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a queue pair as ibv_create_qp would, connected to a port and ready to send. Its one-sided
 * requests reach the regions of the domain in which the port was bound. When the other side hangs
 * up or ends, it goes to the error state.
 *
 * ECONNREFUSED: nobody has bound the port. EHOSTUNREACH: there is no such host.
 * EACCES: policy keeps the two tenants apart. ENOMEM: the process has as many queue pairs as it
 * may. */
int cordage_connect(struct ibv_pd *pd, const char *host, uint16_t port,
                    struct ibv_qp_init_attr *init, struct ibv_qp **qp);

/* Makes a queue pair that takes messages from every caller of *port. Zero asks for any free port,
 * which is stored there. `cap` sizes its receive queue and each caller's send queue; NULL means
 * 1,024 receives and 128 sends. Each receive that is posted to it must hold `receive_size` bytes,
 * from 256; zero means 4,096. A longer message is READ from its sender's memory.
 *
 * EADDRINUSE: a live process has the port. */
int cordage_bind(struct ibv_pd *pd, uint16_t *port, const struct ibv_qp_cap *cap,
                 uint32_t receive_size, struct ibv_qp **bound);

enum cordage_event_type {
    /* A message is in the receive wc.wr_id. */
    CORDAGE_MESSAGE = 1,
    /* A message of wc.byte_len bytes fits no receive. Call cordage_fetch, or destroy qp. */
    CORDAGE_LARGE,
    /* A request that was posted on qp has finished, or a fetch or a receive has failed. */
    CORDAGE_COMPLETED,
    /* The caller has hung up, failed or ended. Destroy qp. */
    CORDAGE_CLOSED,
};

struct cordage_event {
    enum cordage_event_type type;
    /* The queue pair that replies to the caller, and the same in all its events. Its qp_context is
     * yours, and NULL at first. Destroying it hangs up, and events that were under way then have
     * NULL here. */
    struct ibv_qp *qp;
    struct ibv_wc wc;
};

/* Takes a bound queue pair's next event. It waits up to timeout_ms, or for ever if that is
 * negative. It is no cancellation point: a thread that is to be cancelled waits on the descriptor
 * that cordage_arm gives.
 *
 * EAGAIN: there was none. */
int cordage_pop(struct ibv_qp *bound, struct cordage_event *event, int timeout_ms);

/* READs the message that CORDAGE_LARGE announced on qp into the list. It is then popped as a
 * CORDAGE_MESSAGE with this wr_id.
 *
 * EMSGSIZE: the list is too short, and the message still waits. */
int cordage_fetch(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge *sg_list, int num_sge);

/* Stores a descriptor for poll or epoll, which the bound queue pair's next event makes readable.
 * Pop until EAGAIN before waiting on it, and arm again after each wait. Do not read or close it. */
int cordage_arm(struct ibv_qp *bound, int *fd);

/* Who a caller is. What is not known is -1 or NULL. */
struct cordage_identity {
    int64_t uid, pid;
    /* Under a daemon. It lasts as long as the queue pair. */
    const char *tenant;
    uint16_t lid;
};

int cordage_identify(struct ibv_qp *qp, struct cordage_identity *identity);

struct cordage_publication;

/* Publishes a region under a name of up to 64 bytes, with some of the IBV_ACCESS_REMOTE_* rights.
 * Until it is withdrawn, the region cannot be deregistered or registered afresh.
 *
 * EADDRINUSE: a live process has the name. */
int cordage_publish(struct ibv_mr *mr, const char *name, unsigned int access,
                    struct cordage_publication **publication);

/* Frees the name. No request of those who had looked it up touches the memory afterwards. */
int cordage_withdraw(struct cordage_publication *publication);

/* A published region. Its addresses count from zero, and qp reaches nothing else. */
struct cordage_region {
    struct ibv_qp *qp;
    uint64_t length;
    uint32_t rkey;
    unsigned int access;
};

/* Finds a published region, and connects to it as cordage_connect does.
 *
 * ENOENT: nobody has published the name. */
int cordage_look_up(struct ibv_pd *pd, const char *host, const char *name,
                    struct ibv_qp_init_attr *init, struct cordage_region *region);

#ifdef __cplusplus
}
#endif

#endif
