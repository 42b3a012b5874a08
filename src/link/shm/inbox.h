/* Reading this process's lanes. Active lanes are polled; the others announce themselves in the
 * arena's ready word, so a poll costs by active peers. */
#pragma once

#include <stdbool.h>

/* Takes no lock. It may say yes for nothing, but never no while a published slot waits. */
bool anyv_inbox_has_work(void);

/* The rest needs the loop lock, and no QP's. */

/* Delivers up to `budget` slots from each lane. True if some lane may have more. */
bool anyv_inbox_drain(unsigned budget);

/* Delivers what a dead sender left, and clears its lane. True if it died in mid-request. */
bool anyv_inbox_close(unsigned sender_slot);

/* In a forked child. */
void anyv_inbox_forget(void);
