/* Waits for its device to fail and, after SIGUSR1, opens it again with the old context still open. */
#include <assert.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdio.h>

static struct ibv_mr *registered(struct ibv_context *context) {
    static char memory[64];
    struct ibv_pd *pd = ibv_alloc_pd(context);
    return pd ? ibv_reg_mr(pd, memory, sizeof memory, 0) : NULL;
}

int main(void) {
    sigset_t go_on;
    sigemptyset(&go_on);
    sigaddset(&go_on, SIGUSR1);
    sigprocmask(SIG_BLOCK, &go_on, NULL);
    setvbuf(stdout, NULL, _IONBF, 0);

    struct ibv_device *device = ibv_get_device_list(NULL)[0];
    struct ibv_context *old = ibv_open_device(device);
    assert(old && registered(old));
    puts("opened");

    struct ibv_async_event event;
    assert(ibv_get_async_event(old, &event) == 0 && event.event_type == IBV_EVENT_DEVICE_FATAL);
    ibv_ack_async_event(&event);
    assert(!registered(old) && !ibv_open_device(device));
    puts("failed");

    assert(sigwaitinfo(&go_on, NULL) == SIGUSR1);
    struct ibv_context *fresh = ibv_open_device(device);
    assert(fresh && registered(fresh));
    return ibv_close_device(old) || ibv_close_device(fresh);
}
