/* The memory that a socket offers to its peers. */
#pragma once

#include "ulp/rds/state.h"

#include <linux/rds.h>

/* Registers memory where every link of the socket can use it. */
int anyv_rds_register(const struct anyv_rds_socket *socket, const struct rds_iovec *range,
		      uint64_t iova, unsigned access, struct ibv_mr **mr);

/* Writes the cookie to args->cookie_addr too. */
int anyv_rds_region_open(struct anyv_rds_socket *socket, const struct rds_get_mr_args *args,
			 uint64_t *cookie);
/* -EINVAL if the socket has no such region. */
int anyv_rds_region_close(struct anyv_rds_socket *socket, uint64_t cookie);
void anyv_rds_region_used(struct anyv_rds_socket *socket, uint32_t key);
void anyv_rds_regions_close(struct anyv_rds_socket *socket);

bool anyv_rds_region_exists(const struct anyv_rds_socket *socket, uint64_t cookie);
/* The bytes that a peer names so, or NULL if it may not have them. */
void *anyv_rds_region_reach(const struct anyv_rds_socket *socket, uint32_t key, uint64_t address,
			    uint64_t size);
