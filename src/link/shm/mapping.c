#include "link/shm/mapping.h"

#include "base/sparse.h"
#include "device/link.h"
#include "device/region.h"

#include <sys/mman.h>

#define TABLE_SIZE (ANYV_MAX_KEYS * sizeof(struct anyv_mapping))

/* Finding out whether ordinary memory is a memfd costs its owner about this many copies. */
enum { USES_BEFORE_ASKING = 32, ASKED = UINT16_MAX };

static void drop(struct anyv_mapping *mapping)
{
	if (mapping->length)
		munmap(mapping->local, mapping->length);
	*mapping = (struct anyv_mapping){ 0 };
}

ANYV_OUT_OF_LINE void anyv_mapping_note_use(struct anyv_peer *peer, uint32_t slot)
{
	const struct anyv_shared_key *region = &peer->arena->keys[slot];
	unsigned flags = anyv_load(&region->access);
	struct anyv_mapping *mapping;

	if (flags & ANYV_KEY_UNMAPPABLE)
		return;
	if (!peer->mappings)
		peer->mappings = anyv_sparse_map(TABLE_SIZE, PROT_READ | PROT_WRITE,
						 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (!peer->mappings)
		return;
	peer->mappings_used = ANYV_MAX(peer->mappings_used, slot + 1);
	mapping = &peer->mappings[slot];
	if (mapping->serial != region->serial) {
		drop(mapping);
		mapping->serial = region->serial;
	}
	if (mapping->uses == ASKED ||
	    (++mapping->uses < USES_BEFORE_ASKING && !(flags & ANYV_KEY_SHAREABLE)))
		return;
	mapping->uses = ASKED;
	anyv_control_send(
		peer,
		(struct anyv_control){ .type = ANYV_MAP_REQUEST,
				       .map = { .slot = slot, .serial = mapping->serial } },
		-1);
}

static void grant(struct anyv_peer *peer, struct anyv_control message)
{
	struct anyv_extent extent;

	if (anyv_region_lend(message.map.slot, message.map.serial, &extent))
		return;
	message.type = ANYV_MAP_GRANT;
	message.map.start = extent.start;
	message.map.length = extent.length;
	message.map.file_offset = extent.file_offset;
	message.map.writable = extent.writable;
	anyv_control_send(peer, message, extent.fd);
	close(extent.fd);
}

void anyv_mapping_take_message(struct anyv_peer *peer, const struct anyv_control *message, int fd)
{
	struct anyv_mapping granted = { message->map.serial, ASKED, message->map.writable,
					message->map.start,  0,	    NULL };
	uint32_t slot = message->map.slot;

	if (message->type == ANYV_MAP_REQUEST) {
		grant(peer, *message);
		return;
	}
	if (message->type == ANYV_MAP_GRANT && fd >= 0)
		granted.local = anyv_sparse_map(message->map.length,
						PROT_READ | (granted.writable ? PROT_WRITE : 0),
						MAP_SHARED, fd, message->map.file_offset);
	granted.length = granted.local ? message->map.length : 0;
	anyv_lock(&peer->lock);
	if (slot < peer->mappings_used && peer->mappings[slot].serial == granted.serial) {
		struct anyv_mapping replaced = peer->mappings[slot];

		peer->mappings[slot] = granted;
		granted = replaced;
	}
	anyv_unlock(&peer->lock);
	drop(&granted);
}

void anyv_mappings_drop_all(struct anyv_peer *peer)
{
	for (uint32_t slot = 0; slot < peer->mappings_used; slot++)
		if (peer->mappings[slot].length)
			drop(&peer->mappings[slot]);
	if (peer->mappings)
		munmap(peer->mappings, TABLE_SIZE);
}

void anyv_link_region_gone(uint32_t slot, uint32_t serial)
{
	anyv_list_for_each (node, &anyv_peer_list)
		anyv_control_send(
			ANYV_CONTAINER(node, struct anyv_peer, node),
			(struct anyv_control){ .type = ANYV_UNMAP,
					       .map = { .slot = slot, .serial = serial } },
			-1);
}
