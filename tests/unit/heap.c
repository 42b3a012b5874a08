/* The sockets' heap, with threads that give back each other's blocks. */
#include "preload/sockets/heap.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "harness/check.h"

enum { THREADS = 3, PLACES = 512, ROUNDS = 4000, LARGEST_ORDER = 20 };

/* A block starts with its size, and the rest is that size's low byte. */
static size_t *_Atomic places[PLACES];

static void expect_bytes(const void *start, size_t length, uint8_t value)
{
	const uint8_t *bytes = start;

	CHECK(!length || (bytes[0] == value && !memcmp(bytes, bytes + 1, length - 1)));
}

static void *trade(void *seed)
{
	for (int round = 0; round < ROUNDS; round++) {
		size_t size = sizeof(size_t) +
			      (size_t)rand_r(seed) % (2UL << rand_r(seed) % LARGEST_ORDER);
		size_t alignment = (size_t)ANYV_HEAP_MOST_ALIGNMENT >> rand_r(seed) % 14;
		size_t *block = anyv_heap_take(alignment, size, round % 2);

		CHECK(block && anyv_heap_has(block) && anyv_heap_usable(block) >= size);
		CHECK_EQ((uintptr_t)block % (alignment < 16 ? 16 : alignment), 0);
		expect_bytes(block, round % 2 ? size : 0, 0);
		memset(block, (uint8_t)size, anyv_heap_usable(block));
		*block = size;
		block = atomic_exchange(&places[rand_r(seed) % PLACES], block);
		if (!block)
			continue;
		expect_bytes(block + 1, *block - sizeof(*block), (uint8_t)*block);
		anyv_heap_give(block);
	}
	return NULL;
}

int main(void)
{
	unsigned seeds[THREADS] = { 1, 2, 3 };
	pthread_t threads[THREADS];

	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, trade, &seeds[i]));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	CHECK(!anyv_heap_has(NULL) && !anyv_heap_has(seeds));
	REFUSED(anyv_heap_take(0, SIZE_MAX, false), ENOMEM);
	return 0;
}
