/* A compare-and-swap on a word whose page may go at any moment. Linux has no call for one of 64
 * bits, and the signal handlers are the program's. So a child process makes it, which shares the
 * memory and has handlers of its own. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Stores `desired` if the word is `*found`, and otherwise updates that. False if the page has gone.
 * Hold the loop lock. */
bool anyv_shielded_swap(uint64_t *word, uint64_t *found, uint64_t desired);
