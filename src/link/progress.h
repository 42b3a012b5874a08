/* Who serves incoming work: the program inside ibv_poll_cq, or the library thread.
 *
 * The thread normally sleeps until a doorbell or a packet wakes it. While the program polls and
 * packets keep coming, it naps instead: nobody wakes it, and it looks in once a millisecond in case
 * the program has stopped. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* With the loop lock: a packet or a doorbell has come. With `expect_more`, the thread stays awake.
 */
void anyv_progress_note_traffic(bool expect_more);

/* Any thread. */
void anyv_progress_note_poll(uint64_t now);
void anyv_progress_note_post(void);
bool anyv_progress_is_polled(void);
bool anyv_progress_is_napping(void);
