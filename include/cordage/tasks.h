/* A dataflow task runtime with deadlines. Link with `pkg-config --libs cordage-tasks`.
 *
 * A generator lends memory to a system as buffers, and pushes tasks that declare how they use them.
 * The result is that of running the tasks in the order in which they were pushed.
 *
 * Each call that returns an int returns zero or an error number, and cordage_tasks_error says more.
 * Structures must start as zeros, which are the defaults. No callback may throw or jump out. */
#ifndef CORDAGE_TASKS_H
#define CORDAGE_TASKS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct cordage_runtime;
/* Valid inside the generator that was given it, on that thread. */
struct cordage_system;
struct cordage_kernel;
struct cordage_server;

/* These two are plain values. They mean something only in the system that made them. */
struct cordage_buffer {
    uint64_t opaque[4];
};
struct cordage_task {
    uint64_t opaque[3];
};

struct cordage_span {
    void *data;
    size_t size;
};

/* Each returns zero for success. `buffers` are the declared ones, in order. */
typedef int cordage_task_fn(void *context, const struct cordage_span *buffers);
typedef int cordage_generator_fn(struct cordage_system *system, void *context,
                                 const struct cordage_span *buffers);
/* It must depend on nothing else, since a call may be repeated in another process. */
typedef int cordage_kernel_fn(uint64_t parameter, const struct cordage_span *inputs,
                              size_t input_count, const struct cordage_span *outputs,
                              size_t output_count);

/* Why this thread's last failed call failed. It is valid until the next one does. */
const char *cordage_tasks_error(void);

struct cordage_pool {
    const char *kind;
    /* The first pool may have none. For a remote pool: the calls that it is given at once. */
    size_t threads;
    /* Each thread is pinned to one of these, in turn. */
    const size_t *cores;
    size_t core_count;
    /* With a port, the pool is a server on the fabric that $CORDAGE_FABRIC names. NULL is this
     * host. */
    const char *host;
    uint16_t port;
    /* How long a remote call may take. Zero is a minute. */
    uint64_t timeout_ns;
    uint64_t reserved[2];
};

enum cordage_policy { CORDAGE_FIFO, CORDAGE_PRIORITY, CORDAGE_EARLIEST_DEADLINE };

struct cordage_runtime_options {
    /* Without a local one there is a pool of kind "cpu", with a thread for every core but one. */
    const struct cordage_pool *pools;
    size_t pool_count;
    uint32_t policy;
    /* How many tasks may be unfinished. Zero is 4,096. */
    size_t capacity;
    /* How many tasks to record for cordage_write_recording. */
    size_t record;
    /* Called by the thread that finishes a task after its deadline. */
    void (*on_missed_deadline)(void *context, const char *task, uint64_t late_ns);
    void *context;
    /* Where agents attach, such as "0.0.0.0:7000". The policy then decides while there is none. */
    const char *agent_address;
    const char *agent_secret;
    uint64_t reserved[4];
};

int cordage_runtime_create(const struct cordage_runtime_options *options,
                           struct cordage_runtime **runtime);
/* No run may be under way. */
void cordage_runtime_destroy(struct cordage_runtime *runtime);

/* Calls the generator, and works until all its tasks have ended.
 * ECANCELED: a task or the generator has failed. */
int cordage_run(struct cordage_runtime *runtime, cordage_generator_fn *generator, void *context);

/* Lends memory until the system's tasks have all ended, which is after its generator has returned.
 * Buffers must not overlap. A nested system may lend the buffers that it declared, whole or in
 * parts. */
int cordage_lend(struct cordage_system *system, void *data, size_t size,
                 struct cordage_buffer *buffer);

enum cordage_mode {
    /* It waits for the last writer, and is cancelled if that did not succeed. */
    CORDAGE_READ,
    /* It replaces all of the buffer, after the earlier users, however they ended. */
    CORDAGE_WRITE,
    /* Both. */
    CORDAGE_UPDATE
};

struct cordage_use {
    const struct cordage_buffer *buffer;
    uint32_t mode;
};

enum cordage_push_flags {
    /* It waits for cordage_release, any wait, or the generator's end. */
    CORDAGE_HOLD = 1,
    /* A full pool is EAGAIN at once. Otherwise the caller runs tasks until there is room. */
    CORDAGE_NO_WAIT = 2
};

struct cordage_task_spec {
    /* Exactly one of these three. Only a kernel can run in a remote pool. */
    cordage_task_fn *function;
    cordage_generator_fn *generator;
    const struct cordage_kernel *kernel;
    void *context;
    uint64_t parameter;
    /* At most 8. */
    const struct cordage_use *uses;
    size_t use_count;
    /* It is cancelled unless these all succeed. */
    const struct cordage_task *after;
    size_t after_count;
    /* Its first 32 bytes are copied. */
    const char *name;
    /* NULL is the first pool's. */
    const char *kind;
    /* On CLOCK_MONOTONIC. Where this or the priority is zero, the task has its system's. */
    uint64_t deadline_ns;
    uint64_t worst_case_ns;
    int32_t priority;
    uint32_t flags;
    uint64_t reserved[2];
};

/* Adds a task, and does not wait for it. `task` may be NULL.
 * EAGAIN: the pool is full, and the flags or the tasks that are held forbid waiting. */
int cordage_push(struct cordage_system *system, const struct cordage_task_spec *spec,
                 struct cordage_task *task);
/* Makes a held task wait for another. EDEADLK: that would close a cycle, whose tasks the error
 * names. */
int cordage_order(struct cordage_system *system, const struct cordage_task *before,
                  const struct cordage_task *held);
int cordage_release(struct cordage_system *system, const struct cordage_task *held);
/* Later tasks start only when all earlier ones have ended. It does not wait. */
int cordage_barrier(struct cordage_system *system);
/* Works until a task has ended, or for NULL all of the system's. ECANCELED: not with success. */
int cordage_wait(struct cordage_system *system, const struct cordage_task *task);

struct cordage_statistics {
    uint64_t succeeded, failed, cancelled, missed_deadlines, overruns;
    uint64_t remote_calls, repeated_calls, agent_decisions;
    uint64_t reserved[8];
};

int cordage_statistics(struct cordage_runtime *runtime, struct cordage_statistics *statistics);
/* Writes what has been recorded as a trace for Perfetto and as a graph in DOT, and starts afresh.
 * Either path may be NULL. */
int cordage_write_recording(struct cordage_runtime *runtime, const char *trace, const char *graph);

/* A kernel must outlast the tasks that call it. A server finds its own copy by the name. */
int cordage_kernel_create(const char *name, cordage_kernel_fn *function,
                          struct cordage_kernel **kernel);
void cordage_kernel_destroy(struct cordage_kernel *kernel);

/* Takes *port on the fabric, or for zero any, which is stored there. It copies the kernels. */
int cordage_server_create(uint16_t *port, const struct cordage_kernel *const *kernels, size_t count,
                          struct cordage_server **server);
/* Runs calls until cordage_server_stop. Each thread that calls it is one processor of the pool. */
int cordage_serve(struct cordage_server *server);
int cordage_server_stop(struct cordage_server *server);
/* No thread may be serving. */
void cordage_server_destroy(struct cordage_server *server);

#ifdef __cplusplus
}
#endif

#endif
