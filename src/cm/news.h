/* What the link tells the connection manager, as in struct anyv_upcalls. */
#pragma once

#include "link/gsi.h"

void anyv_cm_mad_received(anyv_member from, const struct anyv_path *path,
			  const uint8_t mad[ANYV_MAD_SIZE]);
void anyv_cm_member_died(anyv_member member);
uint64_t anyv_cm_rejection(const uint8_t request[ANYV_MAD_SIZE], uint8_t rejection[ANYV_MAD_SIZE]);
void anyv_cm_devices_dying(uint32_t ports);

/* The process is ending. Takes the loop lock itself. */
void anyv_cm_tell_the_wire(void);
