/* Every call of cordage/tasks.h. With "serve" it is the remote pool for the same program with
 * "call". */
#include <cordage/tasks.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define EXPECT(expected, call) expect((expected), (call), __LINE__)
#define OK(call) EXPECT(0, call)
#define SAYS(text) EXPECT(1, strstr(cordage_tasks_error(), text) != NULL)
#define SPEC(...) (&(struct cordage_task_spec){__VA_ARGS__})
#define USES(...)                                \
    .uses = (struct cordage_use[]){__VA_ARGS__}, \
    .use_count = sizeof((struct cordage_use[]){__VA_ARGS__}) / sizeof(struct cordage_use)

enum { CELLS = 64, PORT = 7401 };
static long cells[CELLS], total;
static char order[16], late[40];
static struct cordage_kernel *kernel;

static void expect(long expected, long got, int line) {
    if (got != expected) {
        printf("line %d: %ld, not %ld (%s)\n", line, got, expected, cordage_tasks_error());
        exit(1);
    }
}

static int fill(void *value, const struct cordage_span *buffers) {
    *(long *)buffers[0].data = (long)value;
    return 0;
}

static int add(void *context, const struct cordage_span *buffers) {
    (void)context;
    for (size_t at = 0; at < buffers[0].size / sizeof(long); at++)
        *(long *)buffers[1].data += ((long *)buffers[0].data)[at];
    return 0;
}

static int note(void *letter, const struct cordage_span *buffers) {
    (void)buffers;
    strcat(order, letter);
    return strcmp(letter, "!") == 0 ? 7 : 0;
}

static int scale(uint64_t factor, const struct cordage_span *inputs, size_t input_count,
                 const struct cordage_span *outputs, size_t output_count) {
    if (input_count != 1 || output_count != 1)
        return 1;
    *(long *)outputs[0].data = *(long *)inputs[0].data * (long)factor;
    return 0;
}

static void missed(void *context, const char *task, uint64_t late_ns) {
    if (late_ns >= 1000000)
        strcpy(context, task);
}

static int fill_cells(struct cordage_system *system, void *context,
                      const struct cordage_span *buffers) {
    (void)context;
    for (long at = 0; at < CELLS; at++) {
        struct cordage_buffer cell;
        OK(cordage_lend(system, (long *)buffers[0].data + at, sizeof(long), &cell));
        OK(cordage_push(system,
                        SPEC(.function = fill, .context = (void *)at, USES({&cell, CORDAGE_WRITE})),
                        NULL));
    }
    return 0;
}

/* Fills the cells in a nested system, adds them up, and scales the sum on the kind of processor
 * given. */
static int sum(struct cordage_system *system, void *kind, const struct cordage_span *none) {
    (void)none;
    struct cordage_buffer all, result, first;
    struct cordage_task added;
    total = 0;
    OK(cordage_lend(system, cells, sizeof cells, &all));
    OK(cordage_lend(system, &total, sizeof total, &result));
    OK(cordage_push(system, SPEC(.generator = fill_cells, USES({&all, CORDAGE_WRITE})), NULL));
    OK(cordage_push(
        system,
        SPEC(.function = add, .name = "add", USES({&all, CORDAGE_READ}, {&result, CORDAGE_UPDATE})),
        &added));
    OK(cordage_wait(system, &added));
    EXPECT(CELLS * (CELLS - 1) / 2, total);

    static long factor = 5;
    OK(cordage_lend(system, &factor, sizeof factor, &first));
    return cordage_push(system,
                        SPEC(.kernel = kernel, .parameter = (uint64_t)total, .kind = kind,
                             USES({&first, CORDAGE_READ}, {&result, CORDAGE_WRITE})),
                        NULL);
}

static int ordering(struct cordage_system *system, void *context, const struct cordage_span *none) {
    (void)context, (void)none;
    struct cordage_task held, next, failing, foreign = {{0}};
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t past = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec - 2000000;

    OK(cordage_push(system, SPEC(note, .context = "c", .name = "c", .flags = CORDAGE_HOLD), &held));
    OK(cordage_push(
        system, SPEC(note, .context = "d", .name = "d", .after = &held, .after_count = 1), &next));
    EXPECT(EDEADLK, cordage_order(system, &next, &held));
    SAYS("\"c\" -> \"d\" -> \"c\"");
    OK(cordage_push(system, SPEC(note, .context = "b", .priority = -1), &next));
    OK(cordage_order(system, &next, &held));
    OK(cordage_release(system, &held));
    OK(cordage_push(system, SPEC(note, .context = "a", .name = "tardy", .deadline_ns = past),
                    NULL));
    OK(cordage_barrier(system));
    OK(cordage_push(system, SPEC(note, .context = "!", .name = "bad", .priority = 9), &failing));
    OK(cordage_push(system, SPEC(note, .context = "X", .after = &failing, .after_count = 1), NULL));

    EXPECT(EINVAL, cordage_release(system, &foreign));
    SAYS("not this system's");
    EXPECT(EINVAL, cordage_push(system, SPEC(.context = "X"), NULL));
    EXPECT(EINVAL, cordage_push(system, SPEC(note, .kind = "gpu"), NULL));
    EXPECT(EINVAL, cordage_push(system, SPEC(note, .reserved = {1}), NULL));
    EXPECT(EINVAL, cordage_push(system, NULL, NULL));
    int refusal;
    while (!(refusal =
                 cordage_push(system, SPEC(note, .context = "", .flags = CORDAGE_NO_WAIT), NULL))) {
    }
    EXPECT(EAGAIN, refusal);
    return cordage_wait(system, NULL);
}

int main(int count, char **arguments) {
    const char *role = count > 1 ? arguments[1] : "local";
    struct cordage_runtime *runtime;
    struct cordage_statistics statistics;
    OK(cordage_kernel_create("scale", scale, &kernel));
    if (strcmp(role, "serve") == 0) {
        struct cordage_server *server, *stopped;
        uint16_t port = PORT, any = 0;
        OK(cordage_server_create(&any, NULL, 0, &stopped));
        OK(cordage_server_stop(stopped));
        OK(cordage_serve(stopped));
        cordage_server_destroy(stopped);
        OK(cordage_server_create(&port, (const struct cordage_kernel *[]){kernel}, 1, &server));
        puts("serving");
        fflush(stdout);
        return cordage_serve(server);
    }

    int remote = strcmp(role, "call") == 0;
    struct cordage_pool pools[] = {{.kind = "cpu", .threads = 1},
                                   {.kind = "dsp", .threads = 1, .port = remote ? PORT : 0}};
    struct cordage_runtime_options options = {.pools = pools, .pool_count = 2, .record = 1000};
    options.agent_address = remote ? "127.0.0.1:7402" : NULL;
    OK(cordage_runtime_create(&options, &runtime));
    OK(cordage_run(runtime, sum, "dsp"));
    EXPECT(5 * CELLS * (CELLS - 1) / 2, total);
    OK(cordage_statistics(runtime, &statistics));
    EXPECT(CELLS + 3, (long)statistics.succeeded);
    EXPECT(remote, (long)statistics.remote_calls);
    EXPECT(remote * (CELLS + 1), (long)statistics.agent_decisions);
    OK(cordage_write_recording(runtime, "trace.json", "graph.dot"));
    cordage_runtime_destroy(runtime);

    pools[0].threads = 0;
    options = (struct cordage_runtime_options){
        pools,          1, CORDAGE_EARLIEST_DEADLINE, .capacity = 16, .on_missed_deadline = missed,
        .context = late};
    OK(cordage_runtime_create(&options, &runtime));
    EXPECT(ECANCELED, cordage_run(runtime, ordering, NULL));
    SAYS("task \"bad\" failed: it returned 7; 1 failed and 1 cancelled");
    OK(strcmp(order, "abcd!") || strcmp(late, "tardy"));
    cordage_runtime_destroy(runtime);
    cordage_kernel_destroy(kernel);
    puts("passed");
    return 0;
}
