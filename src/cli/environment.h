/* The variables that put a program on anyverbs. Applying them twice changes nothing. */
#pragma once

#include "cli/options.h"

/* The directory of our libraries, which the caller frees. */
char *anyv_find_libraries(void);

/* Whether LD_PRELOAD can hold that path. If not, the variables name a link to it. */
bool anyv_loader_can_take(const char *path);

/* Both call `set` for each variable that a program needs. */
typedef void anyv_setter(const char *name, const char *value);
void anyv_export_loader(const struct anyv_options *options, anyv_setter *set);
void anyv_export_settings(const struct anyv_options *options, anyv_setter *set);

/* The setter for this process's own environment. */
void anyv_set_variable(const char *name, const char *value);
