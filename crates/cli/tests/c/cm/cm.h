/* Cases for the connection manager, through the stock librdmacm. Usage: cm-cases CASE ADDRESS... */
#pragma once

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EQUAL(found, wanted) equal((long)(found), (long)(wanted), #found, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define FAILS(call, error) (EQUAL(call, -1), EQUAL(errno, error))
/* The channel's next event, which must be of this kind. */
#define NEXT(channel, kind) next(channel, RDMA_CM_EVENT_##kind, __FILE__, __LINE__)

/* Defines a case that main() can find by name. */
#define CASE(name)                                                                      \
    static void name(void);                                                             \
    __attribute__((constructor)) static void enrol_##name(void) { enrol(#name, name); } \
    static void name(void)

/* A copy of an event that has been acknowledged. */
struct event {
    struct rdma_cm_event cm;
    char data[256];
};

/* The other process of a case. */
struct peer {
    pid_t pid;
    int socket;
};

/* The addresses on the command line. Most cases use the first. */
extern char **addresses;

void enrol(const char *name, void (*run)(void));
void equal(long found, long wanted, const char *what, const char *file, int line);
struct event next(struct rdma_event_channel *channel, enum rdma_cm_event_type kind,
                  const char *file, int line);

struct peer start(void (*run)(struct peer));
void finish(struct peer peer);
void tell(struct peer peer, int value);
int hear(struct peer peer);

/* Valid until the fourth call after it. */
struct sockaddr *address(const char *text, int port);
bool same_host(struct sockaddr *found, const char *text);
int port_of(struct rdma_cm_id *id);
bool readable(struct rdma_event_channel *channel, int milliseconds);
void set_flag(struct rdma_cm_id *id, int option, int value);

struct rdma_event_channel *new_channel(void);
struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space);
struct rdma_cm_id *listening(struct rdma_event_channel *channel, enum rdma_port_space space,
                             const char *text, int backlog);
struct rdma_cm_id *routed(struct rdma_event_channel *channel, enum rdma_port_space space,
                          const char *text, int port);
struct rdma_cm_id *connected(struct rdma_event_channel *channel, const char *text, int port);
struct rdma_cm_id *accepted(struct rdma_event_channel *channel);

/* Gives an id a queue pair with one receive posted. */
void equip(struct rdma_cm_id *id);
void destroy(struct rdma_cm_id *id);
/* `to` is the destination of a datagram, or NULL on a connection. */
void send_number(struct rdma_cm_id *id, int number, struct rdma_ud_param *to);
int receive_number(struct rdma_cm_id *id);
