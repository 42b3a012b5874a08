/* Which of this process's main lanes to read. Active lanes are polled; the others announce
 * themselves in the arena's ready word, so a poll costs by active peers. */
#pragma once

#include "link/shm/reader.h"

/* Takes no lock. It may say yes for nothing, but never no while a published slot waits. */
bool anyv_inbox_has_work(void);

/* The same for the main lanes. Sets `found` to the reader of one with work, or to NULL. */
bool anyv_inbox_find_work(struct anyv_reader **found);

/* As anyv_reader_hand_over(), for that reader. Takes the loop lock. */
uint32_t anyv_inbox_hand_over(struct anyv_reader *reader, struct anyv_cq *cq, struct ibv_wc *wc,
			      uint32_t most);

/* The rest needs the loop lock, and no QP's. */

/* Delivers up to `budget` slots from each lane. True if some lane may have more. */
bool anyv_inbox_drain(unsigned budget);

/* The reader of a sender's main lane. */
struct anyv_reader *anyv_inbox_reader(unsigned sender);

/* Delivers what a dead sender left, and clears its lanes. True if it died in mid-request. */
bool anyv_inbox_close(unsigned sender_slot);

/* In a forked child. */
void anyv_inbox_forget(void);
