/* Sends of medium length go both ways in turn: copied into place, and through the lane. */
#include "probe.h"

enum { MESSAGES = 200, WINDOW = 8 };

#define SLOT (64 * KIB)

static size_t length_of(size_t message)
{
	return message % 3 ? 16 * KIB + 1 + message * 211 : SLOT;
}

/* The receiver polls only when a whole window has completed, which is more than the lane holds. */
static void both_ways(void)
{
	struct endpoint *ep = connect_probed(WINDOW * SLOT);
	size_t in_place = 0;

	for (size_t base = 0; base < MESSAGES; base += WINDOW) {
		for (size_t i = 0; !side.active && i < WINDOW; i++)
			post_receive(ep, i * SLOT, SLOT);
		meet();
		for (size_t i = base; side.active && i < base + WINDOW; i++) {
			unsigned before = calls;

			send_pattern(ep, length_of(i), i);
			in_place += calls != before;
		}
		meet();
		for (size_t i = 0; !side.active && i < WINDOW; i++)
			expect_pattern(ep, i * SLOT, length_of(base + i), base + i);
	}
	CHECK(!side.active || (in_place > 0 && in_place < MESSAGES));
}

CASES({ "medium.both_ways", PAIR, both_ways, 0 })
