/* Tracks keep apart the threads that poll different CQs.
 *
 * A sender has one lane to this process, so such threads deliver each other's messages, under the
 * loop lock. A CQ to which that keeps happening is put on a track, and its RC senders are each
 * offered a side lane on that track. Only the polls of the track's CQs look at those lanes, and
 * they need only the track's lock. Whoever has the loop lock has the lock of every track too.
 *
 * A side lane carries nothing but whole messages that plan.c has checked. The order with all that
 * stays in the main lane is kept: see anyv_reader_drain(). */
#pragma once

#include "link/shm/reader.h"

/* With the loop lock: a message from that main lane is going to a CQ that another thread polls. */
void anyv_track_note_intrusion(struct anyv_reader *main, struct anyv_cq *cq);

/* These three are for a poll of a CQ that is on a track, and take what lock they need. */

/* The reader of a side lane that has work for the CQ's track, or NULL. */
struct anyv_reader *anyv_track_find_work(const struct anyv_cq *cq);

/* As anyv_reader_hand_over(). */
uint32_t anyv_track_hand_over(struct anyv_reader *reader, struct anyv_cq *cq, struct ibv_wc *wc,
			      uint32_t most);

/* Delivers up to `budget` slots from each of the track's lanes. Gives the worst of the results. */
enum anyv_drained anyv_track_drain(const struct anyv_cq *cq, unsigned budget);

/* For all tracks, as in inbox.h. */
bool anyv_tracks_have_work(void);
bool anyv_tracks_drain(unsigned budget);
void anyv_tracks_forget(void);
