/* Protection, parent, thread and XRC domains. Hold the loop lock for every call. */
#pragma once

#include "device/context.h"

struct anyv_td {
	struct ibv_td verbs;
	struct anyv_object object;
	unsigned users;
};

/* verbs.handle identifies the protection; a parent domain has that of its base. */
struct anyv_pd {
	struct ibv_pd verbs;
	struct anyv_object object;
	unsigned users;
	struct anyv_pd *base;
	struct anyv_td *td;
};

struct anyv_xrcd {
	struct ibv_xrcd verbs;
	struct anyv_object object;
	unsigned users;
	/* Handles with the same pair are one domain: a file's, or else one that no file has. */
	uint64_t file_device, file_inode;
	struct anyv_node node;
};

static inline struct anyv_pd *anyv_pd_of(struct ibv_pd *pd)
{
	return (struct anyv_pd *)pd;
}

static inline struct anyv_xrcd *anyv_xrcd_of(struct ibv_xrcd *xrcd)
{
	return (struct anyv_xrcd *)xrcd;
}

static inline bool anyv_xrcd_same(const struct anyv_xrcd *a, const struct anyv_xrcd *b)
{
	return a->file_device == b->file_device && a->file_inode == b->file_inode;
}

int anyv_pd_create(struct ibv_context *context, struct ibv_pd **created);
int anyv_parent_domain_create(struct ibv_context *context,
			      const struct ibv_parent_domain_init_attr *attr,
			      struct ibv_pd **created);
int anyv_td_create(struct ibv_context *context, const struct ibv_td_init_attr *attr,
		   struct ibv_td **created);
int anyv_xrcd_open(struct ibv_context *context, const struct ibv_xrcd_init_attr *attr,
		   struct ibv_xrcd **opened);
