/* The processes of a fabric. A member holds a slot for as long as its library thread lives. */
#pragma once

#include "fabric/state.h"

#include <infiniband/verbs.h>
#include <stdbool.h>

/* Covers every layout that members share: the table, arenas, rings and control messages. */
#define ANYV_FABRIC_VERSION 8

/* The first and last slots stay empty, which keeps QP numbers 0, 1 and 0xffffff free. */
#define ANYV_SLOT_BITS 9
#define ANYV_SLOTS (1U << ANYV_SLOT_BITS)

/* A QP or SRQ number is its owner's slot, then a random index. */
#define ANYV_QPN_INDEX_BITS (24 - ANYV_SLOT_BITS)

static inline unsigned anyv_member_slot(anyv_member member)
{
	return member & (ANYV_SLOTS - 1);
}

static inline unsigned anyv_qpn_slot(uint32_t qpn)
{
	return (qpn >> ANYV_QPN_INDEX_BITS) & (ANYV_SLOTS - 1);
}

/* Takes a slot. Called on the library thread; others use anyv_device_join(). */
int anyv_member_join(void);

/* Undoes a join whose later steps failed, on the same thread. */
void anyv_member_leave(void);

/* The rest needs a joined process, takes no lock and works on any thread. */
static inline anyv_member anyv_member_self(void)
{
	return anyv_process.fabric->own.self;
}

bool anyv_member_alive(anyv_member member);

/* The living holder of a slot, or 0. */
anyv_member anyv_member_at(unsigned slot);

/* The set of the member's ports that have the GID. */
uint32_t anyv_member_ports_with(anyv_member member, const union ibv_gid *gid);
bool anyv_member_has_gid(anyv_member member, const union ibv_gid *gid);

/* Shows the others which GIDs a port of this process has now. Hold the loop lock. */
struct anyv_identity;
void anyv_member_publish_gids(const struct anyv_identity *identity);

/* The first living member that has the GID, or 0. */
anyv_member anyv_member_with_gid(const union ibv_gid *gid);

/* Identifies the member's network namespace. */
uint64_t anyv_member_netns(anyv_member member);
