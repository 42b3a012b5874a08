#include "link/shm/mapping.h"

#include "base/restartable.h"
#include "base/sparse.h"
#include "device/region.h"

#include <sys/mman.h>
#include <unistd.h>

/* False if it has been asked for already. */
static bool note_asking(struct anyv_peer *peer, uint32_t slot, uint32_t serial)
{
	struct anyv_mappings *mappings = anyv_load(&peer->mappings);

	if (!mappings) {
		mappings = anyv_sparse_map(sizeof(*mappings), PROT_READ | PROT_WRITE,
					   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		anyv_release(&peer->mappings, mappings);
	}
	if (!mappings || mappings->by_slot[slot].asked == serial + 1)
		return false;
	mappings->by_slot[slot].asked = serial + 1;
	return true;
}

ANYV_OUT_OF_LINE void anyv_mapping_ask(struct anyv_peer *peer, uint32_t slot, uint32_t serial)
{
	struct anyv_control request = { .type = ANYV_MAP_REQUEST,
					.map = { .slot = slot, .serial = serial } };
	bool asks;

	if (!anyv_restartable_works() ||
	    anyv_load(&anyv_local()->mapping_count) == ANYV_MAX_PEER_MAPPINGS)
		return;
	anyv_lock(&peer->lock);
	asks = note_asking(peer, slot, serial);
	anyv_unlock(&peer->lock);
	if (asks)
		anyv_control_send(peer, request, -1);
}

static void grant(struct anyv_peer *peer, struct anyv_control message)
{
	struct anyv_extent extent;

	if (anyv_region_share(message.map.slot, message.map.serial, &extent))
		return;
	message.type = ANYV_MAP_GRANT;
	message.map.start = extent.start;
	message.map.length = extent.length;
	message.map.file_offset = extent.file_offset;
	message.map.writable = extent.writable;
	anyv_control_send(peer, message, extent.fd);
	close(extent.fd);
}

/* With `keys`, only those whose registration has ended. */
static void drop(struct anyv_mappings *mappings, const struct anyv_shared_key *keys)
{
	for (uint32_t i = mappings->count; i-- > 0;) {
		struct anyv_peer_mapping *mapping = &mappings->by_slot[mappings->slots[i]];

		if (keys && mapping->serial == anyv_load(&keys[mappings->slots[i]].serial))
			continue;
		munmap(mapping->local, mapping->length);
		mapping->length = 0;
		mappings->slots[i] = mappings->slots[--mappings->count];
		atomic_fetch_sub(&anyv_local()->mapping_count, 1);
	}
}

static void install(struct anyv_mappings *mappings, const struct anyv_control *message, int fd)
{
	uint32_t slot = message->map.slot % ANYV_MAX_KEYS;
	struct anyv_peer_mapping *mapping = &mappings->by_slot[slot];

	if (mapping->length || anyv_load(&anyv_local()->mapping_count) == ANYV_MAX_PEER_MAPPINGS)
		return;
	mapping->local = anyv_sparse_map(message->map.length,
					 PROT_READ | (message->map.writable ? PROT_WRITE : 0),
					 MAP_SHARED, fd, message->map.file_offset);
	if (!mapping->local)
		return;
	mapping->serial = message->map.serial;
	mapping->writable = message->map.writable;
	mapping->start = message->map.start;
	mapping->length = message->map.length;
	mappings->slots[mappings->count++] = slot;
	atomic_fetch_add(&anyv_local()->mapping_count, 1);
}

/* A recall names no region, so one that a full socket loses is made good by those before it. */
void anyv_mapping_take_message(struct anyv_peer *peer, const struct anyv_control *message, int fd)
{
	struct anyv_mappings *mappings = anyv_acquire(&peer->mappings);

	if (message->type == ANYV_MAP_REQUEST) {
		grant(peer, *message);
	} else if (mappings) {
		anyv_peer_lock_producers(peer);
		if (message->type == ANYV_MAP_GRANT && fd >= 0)
			install(mappings, message, fd);
		else
			drop(mappings, anyv_producer_of(peer->member, 0)->arena->keys);
		anyv_peer_unlock_producers(peer);
	}
}

void anyv_mappings_recall(void)
{
	anyv_for_each_peer (peer)
		anyv_control_send(peer, (struct anyv_control){ .type = ANYV_MAP_RECALL }, -1);
}

void anyv_mappings_drop_all(struct anyv_peer *peer)
{
	struct anyv_mappings *mappings = atomic_exchange(&peer->mappings, NULL);

	if (!mappings)
		return;
	drop(mappings, NULL);
	munmap(mappings, sizeof(*mappings));
}
