#include "link/roce/crc.h"

#include "base/util.h"
#include "link/roce/uncached.h"

#include <isa-l/crc.h>
#include <stdbool.h>

static uint32_t library_crc(uint32_t crc, const void *bytes, size_t size)
{
	return size ? crc32_gzip_refl(crc, bytes, size) : crc;
}

static uint32_t copy_then_sum(uint32_t crc, uint8_t *to, const uint8_t *bytes, size_t size)
{
	for (size_t done = 0; done < size; done += ANYV_UNCACHED_UNIT)
		anyv_uncached_store(to + done, bytes + done);
	return library_crc(crc, bytes, size);
}

#ifdef __x86_64__
#include <immintrin.h>

/* ISA-L multiplies 128 bits at a time unless the CPU has AVX-512. Those that have VPCLMULQDQ
 * without it (Zen 3, Intel's desktop cores) go twice as fast with 256. */
#define WIDE __attribute__((target("avx2,vpclmulqdq")))

#define VECTOR sizeof(__m256i)
#define STRIDE (4 * VECTOR)
#define WIDE_FROM (4 * STRIDE)

/* To move data n bits on: x^(n+32) and x^(n-32) modulo the polynomial, reflected and doubled. */
#define OVER_STRIDE _mm256_setr_epi64x(0x1e88ef372, 0x14a7fe880, 0x1e88ef372, 0x14a7fe880)
#define OVER_VECTOR _mm256_setr_epi64x(0x0f1da05aa, 0x15a546366, 0x0f1da05aa, 0x15a546366)

/* Reads the vector at `offset`, and copies it unless `to` is NULL. */
static WIDE ANYV_ALWAYS_INLINE __m256i load(uint8_t *to, const uint8_t *bytes, size_t offset)
{
	if (to) {
		anyv_uncached_store(to + offset, bytes + offset);
		anyv_uncached_store(to + offset + VECTOR / 2, bytes + offset + VECTOR / 2);
	}
	return _mm256_loadu_si256((const __m256i_u *)(bytes + offset));
}

/* Adds `earlier` to data that lies `distance` on, in a way that leaves the CRC as it is. */
static WIDE __m256i fold(__m256i earlier, __m256i distance, __m256i later)
{
	return _mm256_clmulepi64_epi128(earlier, distance, 0x00) ^
	       _mm256_clmulepi64_epi128(earlier, distance, 0x11) ^ later;
}

/* `size` is a multiple of VECTOR, and STRIDE at least. */
static WIDE ANYV_ALWAYS_INLINE uint32_t sum(uint32_t crc, uint8_t *to, const uint8_t *bytes,
					    size_t size)
{
	__m256i a = load(to, bytes, 0) ^ _mm256_setr_epi64x(~crc, 0, 0, 0);
	__m256i b = load(to, bytes, VECTOR);
	__m256i c = load(to, bytes, 2 * VECTOR);
	__m256i d = load(to, bytes, 3 * VECTOR);
	size_t done = STRIDE;

	for (; size - done >= STRIDE; done += STRIDE) {
		a = fold(a, OVER_STRIDE, load(to, bytes, done));
		b = fold(b, OVER_STRIDE, load(to, bytes, done + VECTOR));
		c = fold(c, OVER_STRIDE, load(to, bytes, done + 2 * VECTOR));
		d = fold(d, OVER_STRIDE, load(to, bytes, done + 3 * VECTOR));
	}
	a = fold(fold(fold(a, OVER_VECTOR, b), OVER_VECTOR, c), OVER_VECTOR, d);
	for (; done < size; done += VECTOR)
		a = fold(a, OVER_VECTOR, load(to, bytes, done));
	/* The starting value is folded in already, and all ones stands for none. */
	return library_crc(UINT32_MAX, &a, VECTOR);
}

static WIDE uint32_t wide_crc(uint32_t crc, const uint8_t *bytes, size_t size)
{
	return sum(crc, NULL, bytes, size);
}

/* The stores drain while the multiplier works. */
static WIDE __attribute__((nonnull)) uint32_t wide_copy(uint32_t crc, uint8_t *to,
							const uint8_t *bytes, size_t size)
{
	return sum(crc, to, bytes, size);
}

static bool goes_wide(size_t size)
{
	return size >= WIDE_FROM && __builtin_cpu_supports("vpclmulqdq") &&
	       __builtin_cpu_supports("avx2");
}

uint32_t anyv_crc32(uint32_t crc, const void *bytes, size_t size)
{
	size_t odd = size % VECTOR;

	if (!goes_wide(size) || __builtin_cpu_supports("avx512f"))
		return library_crc(crc, bytes, size);
	return wide_crc(library_crc(crc, bytes, odd), (const uint8_t *)bytes + odd, size - odd);
}

uint32_t anyv_crc32_copy(uint32_t crc, uint8_t *to, const uint8_t *bytes, size_t size)
{
	size_t odd = size % VECTOR;

	if (!goes_wide(size))
		return copy_then_sum(crc, to, bytes, size);
	return wide_copy(copy_then_sum(crc, to, bytes, odd), to + odd, bytes + odd, size - odd);
}
#else
uint32_t anyv_crc32(uint32_t crc, const void *bytes, size_t size)
{
	return library_crc(crc, bytes, size);
}

uint32_t anyv_crc32_copy(uint32_t crc, uint8_t *to, const uint8_t *bytes, size_t size)
{
	return copy_then_sum(crc, to, bytes, size);
}
#endif
