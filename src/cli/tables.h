#pragma once

#include <jansson.h>
#include <stdbool.h>

/* A report as lines of printable ASCII, with totals or with the rates that `top` adds. Where a
 * table is wider than `width`, it gives up detail. */
json_t *anyv_tables(const json_t *report, bool rates, size_t width);
