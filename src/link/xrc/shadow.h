/* Shadows of other processes' receiving XRC QPs, which serve the requests for this process's SRQs.
 * A shadow is a QP like any other, but for its number and its route. Hold the loop lock. */
#pragma once

#include "link/xrc/note.h"

void anyv_shadow_hear(anyv_member from, const struct anyv_xrc_note *note, const void *payload);

/* As anyv_carrier_send(). */
bool anyv_shadow_send(struct anyv_qp *qp, const struct anyv_packet *packet,
		      const struct anyv_spans *payload);

/* Tells the owners how far their shadows have come. Called after each batch of packets. */
void anyv_shadows_report(void);

void anyv_shadows_member_died(anyv_member member);
