/* Errors of libcordage.
 *
 * Every other call in these headers returns zero or an error number, and sets errno to the same.
 * Outside `cordage run` they all fail with ENODEV. */
#ifndef CORDAGE_ERROR_H
#define CORDAGE_ERROR_H

#ifdef __cplusplus
extern "C" {
#endif

/* Why this thread's last failed call of libcordage failed. It is valid until the next one does. */
const char *cordage_error(void);

#ifdef __cplusplus
}
#endif

#endif
