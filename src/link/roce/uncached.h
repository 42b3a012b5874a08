/* Stores that go past the cache, where the CPU has them. They suit memory that another core read
 * last, since an ordinary store would wait for each line. */
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define ANYV_UNCACHED_UNIT 16

/* `to` is aligned to a unit. */
static inline void anyv_uncached_store(uint8_t *to, const uint8_t *from)
{
#ifdef __x86_64__
	_mm_stream_si128((__m128i *)(void *)to, _mm_loadu_si128((const __m128i_u *)from));
#else
	memcpy(to, from, ANYV_UNCACHED_UNIT);
#endif
}

/* Makes them as good as ordinary stores, which C11's fences would not. */
static inline void anyv_uncached_fence(void)
{
#ifdef __x86_64__
	_mm_sfence();
#endif
}
