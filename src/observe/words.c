#include "observe/words.h"

#include "base/util.h"

#include <limits.h>

enum { LONGEST = 40 };

/* Not tolower(), which follows the program's locale. */
static int fold(char c)
{
	return c == '_' ? '-' : c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

/* The edit distance, in which swapping two neighbours is one edit. An omission costs half of the
 * others, and a missing end only as much as one, so that an abbreviation finds its word. */
static unsigned distance(const char *text, const char *word)
{
	size_t typed = strnlen(text, LONGEST), length = strnlen(word, LONGEST);
	uint8_t cost[LONGEST + 1][LONGEST + 1];

	for (unsigned i = 0; i <= typed; i++) {
		for (unsigned j = 0; j <= length; j++) {
			unsigned best = 2 * i + j;

			if (i && j) {
				best = ANYV_MIN(cost[i - 1][j] + 2U, cost[i][j - 1] + 1U);
				best = ANYV_MIN(
					best,
					cost[i - 1][j - 1] +
						(fold(text[i - 1]) == fold(word[j - 1]) ? 0U : 2U));
			}
			if (i > 1 && j > 1 && fold(text[i - 1]) == fold(word[j - 2]) &&
			    fold(text[i - 2]) == fold(word[j - 1]))
				best = ANYV_MIN(best, cost[i - 2][j - 2] + 2U);
			cost[i][j] = (uint8_t)best;
		}
	}
	return typed && typed < length && !cost[typed][typed] ? 1 : cost[typed][length];
}

unsigned anyv_word_nearest(const char *text, anyv_word_at *word_at, unsigned count, bool *exact)
{
	unsigned nearest = 0, least = UINT_MAX;

	for (unsigned index = 0; index < count && least; index++) {
		const char *word = word_at(index);
		unsigned cost = word ? distance(text, word) : UINT_MAX;

		if (cost < least) {
			least = cost;
			nearest = index;
		}
	}
	*exact = !least;
	return nearest;
}
