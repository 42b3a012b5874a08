/* From addresses to a path by which a QP reaches its peer. Hold the loop lock. */
#pragma once

#include "cm/id.h"

#define ANYV_CM_HOP_LIMIT 64

/* Records the id's own address, with its port; a wildcard has no `phys_port`. */
void anyv_route_set_source(struct anyv_id *id, const struct anyv_phys_port *phys_port,
			   const union ibv_gid *address, sa_family_t family);

/* Fills in the path from the id's device to a port of the fabric or the wire. */
void anyv_route_aim(struct anyv_id *id, const union ibv_gid *dgid, uint16_t dlid);

/* A member with other --devices or --ports has an address on another port than ours would be. Its
 * answer, which came along `path`, shows which, and what `mtu` that port allows. */
void anyv_route_follow_answer(struct anyv_id *id, const struct anyv_path *path, uint8_t mtu);

/* Shows the id's route to the program as a path record. */
void anyv_route_publish(struct anyv_id *id);

/* RDMA_OPTION_IB_PATH. */
int anyv_route_set_path(struct anyv_id *id, const void *value, size_t size);

void anyv_route_ah_attr(const struct anyv_id *id, struct ibv_ah_attr *attr);

/* The P_Key's place in the table, whether as a full or a limited member, or -1. */
int anyv_pkey_index(const struct anyv_identity *identity, uint16_t pkey);
