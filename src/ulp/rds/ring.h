/* A ring of messages in a file that two processes map: one producer, one consumer. Each call
 * commits with one store, and a successor can take over either end. Zeroed, it is empty. */
#pragma once

#include "base/util.h"
#include "ulp/rds/wire.h"

#include <stdatomic.h>

#define ANYV_RDS_RING_SIZE (2 * ANYV_RDS_MAX_MESSAGE)

struct anyv_rds_record {
	_Atomic uint64_t sequence; /* set by the gateway before it first sends the message */
	atomic_bool cancelled;
	struct anyv_rds_envelope envelope;
	_Alignas(ANYV_CACHE_LINE) uint8_t data[];
};

struct anyv_rds_ring {
	_Alignas(ANYV_CACHE_LINE) _Atomic uint64_t head;
	_Alignas(ANYV_CACHE_LINE) _Atomic uint64_t tail;
	/* A record that would wrap runs on past the end instead. */
	_Alignas(ANYV_CACHE_LINE)
		uint8_t bytes[ANYV_RDS_RING_SIZE + ANYV_RDS_MAX_MESSAGE + ANYV_CACHE_LINE];
};

static inline uint64_t anyv_rds_record_size(uint32_t length)
{
	return sizeof(struct anyv_rds_record) + anyv_align_up(length, ANYV_CACHE_LINE);
}

static inline struct anyv_rds_record *anyv_rds_ring_at(struct anyv_rds_ring *ring,
						       uint64_t position)
{
	return (void *)&ring->bytes[position % ANYV_RDS_RING_SIZE & -(uint64_t)ANYV_CACHE_LINE];
}

/* NULL if there is no room. */
static inline struct anyv_rds_record *anyv_rds_ring_put(struct anyv_rds_ring *ring,
							const struct anyv_rds_envelope *envelope,
							const uint8_t *data)
{
	uint64_t head = ring->head, end = head + anyv_rds_record_size(envelope->length);
	struct anyv_rds_record *record = anyv_rds_ring_at(ring, head);

	if (end - ring->tail > ANYV_RDS_RING_SIZE)
		return NULL;
	atomic_init(&record->sequence, 0);
	atomic_init(&record->cancelled, false);
	record->envelope = *envelope;
	memcpy(record->data, data, envelope->length);
	ring->head = end;
	return record;
}

/* The record at `*position`, which moves past it, with a checked copy of its envelope; or NULL. */
static inline struct anyv_rds_record *anyv_rds_ring_next(struct anyv_rds_ring *ring,
							 uint64_t *position,
							 struct anyv_rds_envelope *envelope)
{
	struct anyv_rds_record *record = anyv_rds_ring_at(ring, *position);

	if (*position >= ring->head)
		return NULL;
	*envelope = record->envelope;
	if (envelope->length > ANYV_RDS_MAX_MESSAGE)
		return NULL;
	*position += anyv_rds_record_size(envelope->length);
	return record;
}
