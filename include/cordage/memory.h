/* Memory that peers reach by a plain copy. */
#ifndef CORDAGE_MEMORY_H
#define CORDAGE_MEMORY_H

#include <cordage/error.h>
#include <infiniband/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates `length` zeroed bytes, aligned to a page, and registers them as ibv_reg_mr would. They
 * are at (*mr)->addr until ibv_dereg_mr or ibv_close_device frees them. Peers of the same user on
 * the same host map them, and any other region within them, so that their WRITEs and READs need no
 * system call and no thread of this process. It takes a descriptor, and a forked child shares the
 * bytes.
 *
 * ENOMEM: there is not that much memory, or the tenant may register no more.
 * EOPNOTSUPP: the protection domain is not a cordage device's. */
int cordage_alloc_mr(struct ibv_pd *pd, size_t length, unsigned int access, struct ibv_mr **mr);

#ifdef __cplusplus
}
#endif

#endif
