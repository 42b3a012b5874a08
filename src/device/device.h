/* The devices of this process, and their limits. */
#pragma once

#include "fabric/identity.h"

#define ANYV_PORT 1
#define ANYV_MAX_RD_ATOMIC 128

struct anyv_device {
	struct ibv_device verbs;
	/* Vendor libraries compare the word after ibv_device with their provider's address. */
	void *provider[8];
	unsigned index;
	struct anyv_identity identity;
};

/* The device with that index, or NULL past the last or if the settings are unusable. */
struct anyv_device *anyv_device_at(unsigned index);

/* Makes this process a member of the fabric, unless it is one. Hold the loop lock. */
int anyv_device_join(void);
