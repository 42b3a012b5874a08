#include "device/machine_code.h"

#include "harness/check.h"

#include <stdlib.h>
#include <string.h>

/* A copy, so that ASan sees a read past either end. */
static bool may_unmap(const char *text, size_t length)
{
	uint8_t *code = memcpy(malloc(length), text, length);
	bool result = anyv_code_may_unmap(code, length);

	free(code);
	return result;
}

#define UNMAPS(text) CHECK(may_unmap(text, sizeof(text) - 1))
#define IS_HARMLESS(text) CHECK_NOT(may_unmap(text, sizeof(text) - 1))

#ifdef __x86_64__
#define CALL "\x0f\x05"
#define RETURN "\xc3"
#define BRANCH "\x74\x10"
#define MUNMAP "\xb8\x0b\0\0\0"
#define FUTEX "\xb8\xca\0\0\0"
#define KEEP_MUNMAP "\x41\xb9\x0b\0\0\0" /* in r9 */
#define KEEP_FUTEX "\x41\xb9\xca\0\0\0"
#define FROM_KEPT "\x4c\x89\xc8"
#define FROM_ARGUMENT "\x48\x89\xf8"
#define FROM_STACK "\x48\x8b\x44\x24\x08"
#define ADDRESS_AND_LENGTH "\x48\x89\xf7\x48\x89\xd6"
#else
#define CALL "\x01\0\0\xd4"
#define RETURN "\xc0\x03\x5f\xd6"
#define BRANCH "\x80\0\0\x54"
#define MUNMAP "\xe8\x1a\x80\xd2"
#define FUTEX "\x48\x0c\x80\xd2"
#define KEEP_MUNMAP "\xe9\x1a\x80\xd2" /* in x9 */
#define KEEP_FUTEX "\x49\x0c\x80\xd2"
#define FROM_KEPT "\xe8\x03\x09\xaa"
#define FROM_ARGUMENT "\xe8\x03\0\xaa"
#define FROM_STACK "\xe8\x07\x40\xf9"
#define ADDRESS_AND_LENGTH "\xe0\x03\x01\xaa\xe1\x03\x02\xaa"
#endif

static void constant_numbers(void)
{
	UNMAPS(MUNMAP CALL);
	UNMAPS(MUNMAP ADDRESS_AND_LENGTH CALL);
	UNMAPS(FUTEX CALL MUNMAP CALL);
	UNMAPS(KEEP_MUNMAP BRANCH FROM_KEPT ADDRESS_AND_LENGTH CALL);
	IS_HARMLESS(MUNMAP);
	IS_HARMLESS(FUTEX ADDRESS_AND_LENGTH CALL RETURN);
	IS_HARMLESS(MUNMAP FUTEX CALL);
	IS_HARMLESS(KEEP_FUTEX BRANCH FROM_KEPT ADDRESS_AND_LENGTH CALL);
}

static void numbers_that_do_not_show(void)
{
	UNMAPS(FROM_ARGUMENT ADDRESS_AND_LENGTH CALL);
	UNMAPS(FROM_STACK ADDRESS_AND_LENGTH CALL);
	UNMAPS(FROM_KEPT ADDRESS_AND_LENGTH CALL);
	UNMAPS(KEEP_FUTEX RETURN FROM_KEPT CALL RETURN);
}

static void bytes_that_are_no_call(void)
{
	IS_HARMLESS(CALL);
	IS_HARMLESS(FROM_STACK CALL);
	IS_HARMLESS(MUNMAP "\xe8" CALL "\0\0"); /* a function call's offset, or out of line */
}

int main(void)
{
	const struct test tests[] = { TEST(constant_numbers), TEST(numbers_that_do_not_show),
				      TEST(bytes_that_are_no_call) };

	return RUN_TESTS(tests, NULL, NULL);
}
