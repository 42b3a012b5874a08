#pragma once

#include <infiniband/verbs.h>

/* The name in verbs.h of an error that the device can report; NULL for any other value. */
const char *anyv_status_name(enum ibv_wc_status status);
