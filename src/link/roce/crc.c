#include "link/roce/crc.h"

#include <isa-l/crc.h>

static uint32_t library_crc(uint32_t crc, const void *bytes, size_t size)
{
	return size ? crc32_gzip_refl(crc, bytes, size) : crc;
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

static WIDE __m256i load(const uint8_t *bytes)
{
	return _mm256_loadu_si256((const __m256i_u *)bytes);
}

/* Adds `earlier` to data that lies `distance` on, in a way that leaves the CRC as it is. */
static WIDE __m256i fold(__m256i earlier, __m256i distance, __m256i later)
{
	return _mm256_clmulepi64_epi128(earlier, distance, 0x00) ^
	       _mm256_clmulepi64_epi128(earlier, distance, 0x11) ^ later;
}

/* `size` is a multiple of VECTOR, and STRIDE at least. */
static WIDE uint32_t wide_crc(uint32_t crc, const uint8_t *bytes, size_t size)
{
	const uint8_t *end = bytes + size;
	__m256i a = load(bytes) ^ _mm256_setr_epi64x(~crc, 0, 0, 0);
	__m256i b = load(bytes + VECTOR);
	__m256i c = load(bytes + 2 * VECTOR);
	__m256i d = load(bytes + 3 * VECTOR);

	for (bytes += STRIDE; (size_t)(end - bytes) >= STRIDE; bytes += STRIDE) {
		a = fold(a, OVER_STRIDE, load(bytes));
		b = fold(b, OVER_STRIDE, load(bytes + VECTOR));
		c = fold(c, OVER_STRIDE, load(bytes + 2 * VECTOR));
		d = fold(d, OVER_STRIDE, load(bytes + 3 * VECTOR));
	}
	a = fold(fold(fold(a, OVER_VECTOR, b), OVER_VECTOR, c), OVER_VECTOR, d);
	for (; bytes < end; bytes += VECTOR)
		a = fold(a, OVER_VECTOR, load(bytes));
	/* The starting value is folded in already, and all ones stands for none. */
	return library_crc(UINT32_MAX, &a, VECTOR);
}

uint32_t anyv_crc32(uint32_t crc, const void *bytes, size_t size)
{
	size_t odd = size % VECTOR;

	if (size < WIDE_FROM || !__builtin_cpu_supports("vpclmulqdq") ||
	    !__builtin_cpu_supports("avx2") || __builtin_cpu_supports("avx512f"))
		return library_crc(crc, bytes, size);
	return wide_crc(library_crc(crc, bytes, odd), (const uint8_t *)bytes + odd, size - odd);
}
#else
uint32_t anyv_crc32(uint32_t crc, const void *bytes, size_t size)
{
	return library_crc(crc, bytes, size);
}
#endif
