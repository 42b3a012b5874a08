/* When responders answer. Acknowledgements are coalesced over a batch of packets, and leave before
 * the call that served it returns: the program may crash on what it has just received. Hold the
 * loop lock. */
#pragma once

#include "link/endpoint.h"

/* As in struct anyv_upcalls. */
void anyv_acks_reply_soon(struct anyv_qp *qp);
bool anyv_acks_run_soon(struct anyv_qp *qp);

/* The first ends a batch, and says whether any QP owed something. It locks QPs. */
bool anyv_acks_send_owed(void);
void anyv_acks_forget(struct anyv_endpoint *endpoint);

/* The process is ending. Its program has seen messages arrive, so their senders must too, and
 * queued requests meet it as it was. Takes the lock itself. */
void anyv_acks_await_last(void);
