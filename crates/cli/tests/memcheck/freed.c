/* Reads a protection domain that the library has freed, which valgrind must notice. */
#include <infiniband/verbs.h>
#include <stdio.h>

int main(void) {
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
    ibv_dealloc_pd(pd);
    printf("%p\n", (void *)pd->context);
    return 0;
}
