/* A connection's move, for the program's threads. None of this takes a lock. */
#pragma once

#include "preload/tcp/state.h"

/* What a program's thread sends the TCP thread, with the socket. */
struct anyv_tcp_offer {
	uint64_t password;
	uint32_t move, serial;
};

/* Counts a call, and starts a move if that makes the connection busy. Then as the next. */
struct anyv_tcp_move *anyv_move_use(struct anyv_tcp_file *file, bool sends);
/* NULL unless it has moved. The rings stay mapped until it is dropped. */
struct anyv_tcp_move *anyv_move_hold(struct anyv_tcp_file *file);
void anyv_move_drop(struct anyv_tcp_move *move);
/* For a move that is held across a system call or a spin. _pthread_cleanup_pop() then drops it, and
 * so does a signal handler that jumps out. */
void anyv_move_drop_with(struct _pthread_cleanup_buffer *cleanup, struct anyv_tcp_move *move);

/* False if its descriptor has been closed unseen, and may be another file's. That costs a system
 * call, unless a wait has asked while it had nothing to do, and has only just returned. */
bool anyv_move_is_current(const struct anyv_tcp_move *move);
void anyv_move_vouch(const struct anyv_tcp_move *move, uint64_t now);

/* Waits until the TCP thread has done it. */
void anyv_move_ask(struct anyv_tcp_move *move, enum anyv_tcp_request request);
/* In any phase. On return nobody else holds the socket. */
void anyv_move_end(struct anyv_tcp_file *file);
void anyv_move_explain_reset(struct anyv_tcp_file *file);

/* For a reader that will soon look at the input ring again. Returns whether that is open. */
bool anyv_move_open_input(struct anyv_tcp_move *move);
/* For one that is about to wait in the kernel. False if the ring has bytes. */
bool anyv_move_sleep(struct anyv_tcp_move *move);
/* Makes the kernel's socket show all the input. */
void anyv_move_flush_input(struct anyv_tcp_move *move);

void anyv_tcp_ring_doorbell(void);

static inline bool anyv_move_has_input(const struct anyv_tcp_move *move)
{
	return anyv_tcp_ring_length(anyv_tcp_ring_look(move->input));
}
