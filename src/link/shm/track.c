#include "link/shm/track.h"

#include "device/arena.h"

/* Every poll looks at all of its track's lanes. Senders beyond these stay in their main lanes. */
enum { LANES_PER_TRACK = 16, INTRUSIONS_BEFORE_TRACK = 16 };

_Static_assert(ANYV_TRACKS <= ANYV_LOOP_SHARES, "each track has a share of the loop lock");

static struct track {
	ANYV_OWN_LINE struct anyv_lock lock;
	/* A reader keeps its lane for good. It is free for another sender while it has no peer. */
	ANYV_OWN_LINE atomic_uint count;
	bool is_shared; /* with the loop lock */
	bool lacks_memory;
	struct anyv_reader readers[LANES_PER_TRACK];
} tracks[ANYV_TRACKS];

static atomic_bool any_in_use;

static struct track *track_of(const struct anyv_cq *cq)
{
	return &tracks[anyv_load(&cq->track) - 1];
}

static struct anyv_reader *find_free_reader(struct track *track)
{
	unsigned count = anyv_load(&track->count);
	struct anyv_reader *reader = track->readers;

	for (; reader < track->readers + count; reader++)
		if (!reader->peer)
			return reader;
	if (count == LANES_PER_TRACK || track->lacks_memory)
		return NULL;
	reader->lane = anyv_arena_alloc(ANYV_LANE_SIZE);
	track->lacks_memory = !reader->lane;
	if (!reader->lane)
		return NULL;
	anyv_store(&any_in_use, true);
	anyv_release(&track->count, count + 1);
	return reader;
}

ANYV_OUT_OF_LINE void anyv_track_note_intrusion(struct anyv_reader *main, struct anyv_cq *cq)
{
	struct anyv_reader *side;
	struct track *track;
	atomic_uint *offer;

	if (!anyv_load(&cq->track)) {
		if (++cq->intrusions < INTRUSIONS_BEFORE_TRACK)
			return;
		anyv_cq_choose_track(cq);
	}
	track = track_of(cq);
	if (!track->is_shared)
		anyv_loop_add_share(&track->lock);
	track->is_shared = true;
	offer = &main->lane->sides[track - tracks];
	if (anyv_load(offer) || !(side = find_free_reader(track)))
		return;
	anyv_reader_attach(side, main);
	anyv_release(offer, anyv_arena_offset(side->lane));
}

static struct anyv_reader *find_work(struct track *track)
{
	struct anyv_reader *end = track->readers + anyv_acquire(&track->count);

	for (struct anyv_reader *reader = track->readers; reader < end; reader++)
		if (anyv_reader_next_slot(reader))
			return reader;
	return NULL;
}

struct anyv_reader *anyv_track_find_work(const struct anyv_cq *cq)
{
	return find_work(track_of(cq));
}

ANYV_OUT_OF_LINE ANYV_FLATTEN uint32_t anyv_track_hand_over(struct anyv_reader *reader,
							    struct anyv_cq *cq, struct ibv_wc *wc,
							    uint32_t most)
{
	struct track *track = track_of(cq);
	uint32_t taken;

	if (anyv_unlikely(anyv_loop_held()))
		return 0;
	anyv_lock(&track->lock);
	taken = anyv_likely(reader->peer) ? anyv_reader_hand_over(reader, cq, wc, most) : 0;
	anyv_unlock(&track->lock);
	return taken;
}

static enum anyv_drained drain(struct track *track, unsigned budget)
{
	enum anyv_drained worst = ANYV_DRAINED_ALL;

	for (unsigned i = 0; i < anyv_load(&track->count); i++) {
		enum anyv_drained drained =
			track->readers[i].peer ? anyv_reader_drain_side(&track->readers[i], budget)
					       : ANYV_DRAINED_ALL;

		worst = ANYV_MAX(worst, drained);
	}
	return worst;
}

ANYV_OUT_OF_LINE enum anyv_drained anyv_track_drain(const struct anyv_cq *cq, unsigned budget)
{
	struct track *track = track_of(cq);
	enum anyv_drained drained;

	if (!find_work(track))
		return ANYV_DRAINED_NOTHING;
	if (anyv_unlikely(anyv_loop_held()))
		return ANYV_DRAINED_TO_OBSTACLE;
	anyv_lock(&track->lock);
	drained = drain(track, budget);
	anyv_unlock(&track->lock);
	return drained;
}

bool anyv_tracks_have_work(void)
{
	for (unsigned i = 0; anyv_load(&any_in_use) && i < ANYV_TRACKS; i++)
		if (find_work(&tracks[i]))
			return true;
	return false;
}

/* The only obstacle is then a main lane that has more. */
bool anyv_tracks_drain(unsigned budget)
{
	bool more = false;

	for (unsigned i = 0; anyv_load(&any_in_use) && i < ANYV_TRACKS; i++)
		more |= drain(&tracks[i], budget) > ANYV_DRAINED_ALL;
	return more;
}

void anyv_tracks_forget(void)
{
	for (struct track *track = tracks; track < tracks + ANYV_TRACKS; track++)
		if (track->is_shared)
			memset(track, 0, sizeof(*track));
	anyv_store(&any_in_use, false);
}
