/* Atomics on a word whose page may go at any moment. Linux has no call for one of 64 bits, and the
 * signal handlers are the program's. So a child process runs them, which shares the memory and has
 * handlers of its own. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* For what the child runs. Sanitizers would take it for a fork, and its stack for a stranger's. */
#define ANYV_SHIELDED __attribute__((no_sanitize("address", "thread")))

/* It may end at any access to the word, so it takes no lock. */
typedef void anyv_word_operation(_Atomic uint64_t *word, void *context);

/* False if the page has gone. Hold the loop lock. */
bool anyv_shielded_run(anyv_word_operation *operate, _Atomic uint64_t *word, void *context);
