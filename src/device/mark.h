/* A mark on a mapping, which a new mapping at the same address lacks. It goes on whole mappings, so
 * that none is split, and changes nothing that the program does with them. */
#pragma once

#include "device/pages_maps.h"

/* Whether the mapping can be marked. Call it first. Hold the loop lock for these two. */
bool anyv_mark_fits(const struct anyv_mapping *mapping);
bool anyv_mark_set(const struct anyv_mapping *mapping);

/* False only if one of these whole pages is known to lack the mark. */
bool anyv_mark_is_on(uint64_t start, uint64_t end);
