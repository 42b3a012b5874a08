/* Handles on a receiving XRC QP of another process. Each verb is a call to the owner's library
 * thread. Hold the loop lock. */
#pragma once

#include "link/xrc/note.h"

/* `attr` is NULL if the note has none, and may be unaligned. */
void anyv_handles_hear(anyv_member from, const struct anyv_xrc_note *note, const void *attr);

void anyv_handles_member_died(anyv_member member);
