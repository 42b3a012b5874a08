/* Cleanup for a call that sleeps. A program may leave one by cancelling its thread, or by
 * longjmp() from a signal handler. pthread_cleanup_push() misses the second, and pthread_exit()
 * then crashes in the dead frame. glibc's older form runs for both, but no header declares it. */
#pragma once

#include <pthread.h>

/* A jump finds the buffer by its address, so ASan must leave it on the real stack. */
#define ANYV_HAS_CLEANUP __attribute__((no_sanitize_address))

void _pthread_cleanup_push(struct _pthread_cleanup_buffer *buffer, void (*routine)(void *),
			   void *argument);
void _pthread_cleanup_pop(struct _pthread_cleanup_buffer *buffer, int runs);
