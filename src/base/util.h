/* Small macros that every layer uses. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define ANYV_CACHE_LINE 64
#define ANYV_OWN_LINE _Alignas(ANYV_CACHE_LINE)
#define ANYV_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ANYV_MIN(a, b) ((a) < (b) ? (a) : (b))
#define ANYV_MAX(a, b) ((a) > (b) ? (a) : (b))
#define ANYV_CONTAINER(pointer, type, member) \
	((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define ANYV_THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#define ANYV_ALWAYS_INLINE inline __attribute__((always_inline))
/* A hot entry point is compiled as one function, which stops at what is out of line or cold. */
#define ANYV_FLATTEN __attribute__((flatten))
#define ANYV_OUT_OF_LINE __attribute__((noinline))
#define ANYV_COLD __attribute__((cold, noinline))
#define anyv_likely(condition) __builtin_expect(!!(condition), 1)
#define anyv_unlikely(condition) __builtin_expect(!!(condition), 0)

/* Takes the set bits of `mask`, as it is at the start, from the lowest. */
#define anyv_for_each_bit(bit, mask) \
	for (unsigned bit##_left = (mask), (bit); \
	     bit##_left && ((bit) = (unsigned)__builtin_ctz(bit##_left), 1); \
	     bit##_left &= bit##_left - 1)

/* `unit` is a power of two. */
static inline uint64_t anyv_align_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) & ~(unit - 1);
}

static inline size_t anyv_saturated_product(size_t count, size_t size)
{
	return __builtin_mul_overflow(count, size, &size) ? SIZE_MAX : size;
}

static inline uint32_t anyv_power_of_two_above(uint32_t at_least)
{
	return at_least <= 1 ? 1 : 1U << (32 - __builtin_clz(at_least - 1));
}

/* Verbs carry addresses as integers. */
static inline void *anyv_pointer(uint64_t address)
{
	return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

/* memcpy, without the call for a word or two. */
static inline void anyv_copy_bytes(void *to, const void *from, size_t length)
{
	if (anyv_unlikely(length - sizeof(uint64_t) > sizeof(uint64_t))) {
		memcpy(to, from, length);
		return;
	}
	memcpy(to, from, sizeof(uint64_t));
	memcpy((char *)to + length - sizeof(uint64_t),
	       (const char *)from + length - sizeof(uint64_t), sizeof(uint64_t));
}
