/* Finds the system calls that machine code makes itself, and not through libc. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether one of them can take memory away, or has a number that the code does not show. */
bool anyv_code_may_unmap(const uint8_t *code, size_t length);
