/* The mapped path: the parts of a peer's regions that this process has mapped. A mapping is asked
 * for over the socket, and used from whenever the answer comes. */
#pragma once

#include "link/shm/control.h"

struct anyv_mapping {
	uint32_t serial; /* of the registration that this is about */
	uint16_t uses;
	bool writable;
	uint64_t start, length; /* in the peer's memory; empty unless granted */
	char *local;
};

/* Counts a use of the region, and may ask for it. Inside anyv_peer_enter(). */
void anyv_mapping_note_use(struct anyv_peer *peer, uint32_t slot);

/* The region's mapping, or NULL. Inside anyv_peer_enter(), with a key checked that lies in it. */
static inline const struct anyv_mapping *anyv_mapping_find(struct anyv_peer *peer, uint32_t slot,
							   bool for_writing)
{
	const struct anyv_mapping *mapping;

	slot %= ANYV_MAX_KEYS;
	mapping = slot < peer->mappings_used ? &peer->mappings[slot] : NULL;
	if (mapping && mapping->serial == peer->arena->keys[slot].serial && mapping->length)
		return mapping->writable || !for_writing ? mapping : NULL;
	anyv_mapping_note_use(peer, slot);
	return NULL;
}

/* Hold the loop lock. `fd` stays the caller's. */
void anyv_mapping_take_message(struct anyv_peer *peer, const struct anyv_control *message, int fd);

/* Hold the peer's lock. */
void anyv_mappings_drop_all(struct anyv_peer *peer);
