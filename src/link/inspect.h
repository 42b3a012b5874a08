/* What a member does for `anyverbs ps`, `top` and `fault`. A command sends a file over the member's
 * socket, and the member writes its answer there as JSON and hangs up. Hold the loop lock. */
#pragma once

#include "link/shm/control.h"

/* For ANYV_INJECT the file starts with the rules, and the answer replaces them. */
void anyv_inspect(enum anyv_control_type request, int fd);
