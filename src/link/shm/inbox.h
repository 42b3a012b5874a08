/* Reading this process's lanes. Active lanes are polled; the others announce themselves in the
 * arena's ready word, so a poll costs by active peers. */
#pragma once

#include "device/cq.h"

/* Takes no lock. It may say yes for nothing, but never no while a published slot waits. */
bool anyv_inbox_has_work(void);

/* The same, and sets `found` to the reader of a lane with work if it knows of one, or to NULL. */
struct anyv_reader;
bool anyv_inbox_find_work(struct anyv_reader **found);

/* The rest needs the loop lock, and no QP's. */

/* Delivers up to `budget` slots from each lane. True if some lane may have more. */
bool anyv_inbox_drain(unsigned budget);

/* Delivers up to `most` messages for `cq` from the front of that reader's lane, with their
 * completions going to `wc`. Stops at any slot that needs anyv_inbox_drain(). */
uint32_t anyv_inbox_hand_over(struct anyv_reader *reader, struct anyv_cq *cq, struct ibv_wc *wc,
			      uint32_t most);

/* Delivers what a dead sender left, and clears its lane. True if it died in mid-request. */
bool anyv_inbox_close(unsigned sender_slot);

/* In a forked child. */
void anyv_inbox_forget(void);
