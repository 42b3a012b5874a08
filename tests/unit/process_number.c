#include "base/directory.h"
#include "observe/calls.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

static void only_a_private_directory_gives_a_number(void **state)
{
	char fabric[] = "/tmp/anyverbs-number-XXXXXX";

	(void)state;
	assert_non_null(mkdtemp(fabric));
	assert_int_equal(setenv("ANYVERBS_FABRIC", fabric, 1), 0);
	assert_int_equal(chmod(fabric, 0755), 0);
	assert_int_equal(anyv_process_number(), 0);
	assert_int_equal(rmdir(fabric), 0); /* nothing was written there */
	assert_int_equal(anyv_process_number(), 1);
	assert_int_equal(anyv_directory_remove(fabric), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_a_private_directory_gives_a_number),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
