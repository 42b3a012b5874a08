/* The parts of a peer's regions that this process has mapped. A mapping is asked for over the
 * socket, and used from whenever the answer comes. */
#pragma once

#include "link/shm/control.h"
#include "link/shm/producer.h"

/* For all peers together. Further regions are reached by system call, and the program keeps most
 * of vm.max_map_count. */
#define ANYV_MAX_PEER_MAPPINGS 4096U

struct anyv_peer_mapping {
	/* These change only while all producers to the peer are locked. */
	uint32_t serial; /* of the registration that is mapped */
	bool writable;
	uint64_t start, length; /* in the peer's memory */
	char *local;
	uint32_t asked; /* one past the serial that was last asked for; with the peer's lock */
};

struct anyv_mappings {
	uint32_t count, slots[ANYV_MAX_PEER_MAPPINGS]; /* with the loop lock */
	struct anyv_peer_mapping by_slot[ANYV_MAX_KEYS];
};

void anyv_mapping_ask(struct anyv_peer *peer, uint32_t slot, uint32_t serial);

/* The region's mapping, or NULL. Inside the producer, with a key checked that lies in it. */
static inline const struct anyv_peer_mapping *anyv_mapping_find(struct anyv_producer *producer,
								uint32_t slot, bool for_writing)
{
	const struct anyv_mappings *mappings = anyv_acquire(&producer->peer->mappings);
	const struct anyv_shared_key *key = &producer->arena->keys[slot %= ANYV_MAX_KEYS];
	const struct anyv_peer_mapping *mapping = mappings ? &mappings->by_slot[slot] : NULL;

	if (!(anyv_load(&key->access) & ANYV_KEY_SHAREABLE))
		return NULL;
	if (mapping && mapping->length && mapping->serial == anyv_load(&key->serial))
		return mapping->writable || !for_writing ? mapping : NULL;
	anyv_mapping_ask(producer->peer, slot, anyv_load(&key->serial));
	return NULL;
}

/* The rest needs the loop lock. */

/* `fd` stays the caller's. */
void anyv_mapping_take_message(struct anyv_peer *peer, const struct anyv_control *message, int fd);

/* Has peers drop their mappings of the regions that have gone. */
void anyv_mappings_recall(void);

/* For a peer that no thread can enter any more. */
void anyv_mappings_drop_all(struct anyv_peer *peer);
