/* Words as people type them: in any case, and with "-" for "_". */
#pragma once

#include <stdbool.h>

/* Gives the word at `index`, or NULL where there is none. */
typedef const char *anyv_word_at(unsigned index);

/* The index of the word below `count` that is nearest to `text`. Sets whether it is that word. */
unsigned anyv_word_nearest(const char *text, anyv_word_at *word_at, unsigned count, bool *exact);
