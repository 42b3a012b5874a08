/* Which XRC domains exist in the fabric. A domain lasts while some process holds it. Needs a joined
 * process and the loop lock. Holds do not nest. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>

/* Never 0, and below ANYV_XRC_PRIVATE_DOMAIN. */
uint64_t anyv_xrc_domain_of_file(const struct stat *file);

#define ANYV_XRC_PRIVATE_DOMAIN (1ULL << 63)

/* -ENOENT without O_CREAT if no other process holds it; -EEXIST with O_EXCL if one does. */
int anyv_xrc_domain_hold(uint64_t domain, int flags);
void anyv_xrc_domain_release(uint64_t domain);
