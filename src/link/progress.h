/* Who serves incoming work: the program inside ibv_poll_cq, or the library thread.
 *
 * The thread normally sleeps until a doorbell or a packet wakes it. While the program polls and
 * packets keep coming, it naps instead: nobody wakes it, and it looks in once a millisecond in case
 * the program has stopped. */
#pragma once

#include "device/qp.h"
#include "link/state.h"

extern ANYV_THREAD_LOCAL unsigned anyv_idle_polls; /* in a row, of any CQ */

/* As in struct anyv_upcalls. */
int anyv_link_join(void);
void anyv_link_drain(void);
void anyv_link_kick(struct anyv_qp *qp);
void anyv_progress_expect_sleep(struct anyv_cq *cq);

/* With the loop lock: a packet or a doorbell has come. With `expect_more`, the thread stays awake.
 */
void anyv_progress_note_traffic(bool expect_more);

/* Any thread. */
void anyv_progress_note_poll(uint64_t now);
void anyv_progress_note_post(void);
bool anyv_progress_is_polled(void);
bool anyv_progress_is_napping(void);

/* Whether a poll has more to see to than its CQ's rings. The second does so, with no lock, and
 * gives the further shards that it is to poll. */
static inline bool anyv_progress_wants_poll(void)
{
	return anyv_load(&anyv_link()->attention);
}

unsigned anyv_progress_poll(const struct anyv_cq *cq);
