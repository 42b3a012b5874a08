/* Under --check, the responder lingers over some requests as an adapter may: it fetches a READ's
 * bytes after later requests have taken effect, places a WRITE's last word before its others, and
 * stores an atomic's result a while after it loaded the word. docs/ordering.md has the model.
 *
 * It sends no answer meanwhile, and finishes a WRITE or an atomic before it looks at the QP's next
 * packet. Hold the loop lock. */
#pragma once

#include "transport/transport.h"

/* Whether peers must send this process packets, since only its responder lingers, or places every
 * word in order. */
bool anyv_linger_needs_packets(void);

/* Each takes a request that has been admitted under --check. The second and third give false if
 * they leave its effect to the caller; the last is for an atomic that the third has taken. */
void anyv_linger_read(struct anyv_qp *qp);
bool anyv_linger_write(struct anyv_qp *qp, const struct anyv_packet *packet, const void *payload);
bool anyv_linger_takes_atomic(const struct anyv_packet *packet);
enum anyv_cause anyv_linger_atomic(struct anyv_qp *qp, const struct anyv_packet *packet,
				   struct anyv_resource *resource, const struct anyv_span *word);

/* Finishes the WRITE or atomic that has arrived, if any. False if it could not be. */
bool anyv_linger_finish(struct anyv_qp *qp);

/* Whether the QP may answer. If so, all that has arrived is finished. */
bool anyv_linger_is_over(struct anyv_qp *qp);
