/* The TCP thread makes and ends moves, and flushes rings. It has a descriptor table of its own, so
 * the program can neither close its descriptors nor run short because of them. While there is no
 * move it never wakes. */
#pragma once

/* Not for a signal handler. It does nothing if it has been tried before. */
void anyv_tcp_start_thread(void);

/* Once all moves have been stopped. */
void anyv_tcp_await_thread_exit(void);
