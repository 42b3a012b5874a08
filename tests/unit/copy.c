/* A copy by system call whose iovecs the owner empties late, when it was defusing the last one. */
#include "link/shm/copy.h"

#include "device/device.h"
#include "fabric/table.h"

#include <setjmp.h>
#include <stdarg.h>
#include <sys/syscall.h>

#include <cmocka.h>

enum { MEMBER = 1, LENGTH = 64, PIECES = 2 };

/* Without this, link-time analysis finds that nothing sets the link up, and warns of its uses. */
__attribute__((used)) static int (*const keep_link)(void) = anyv_device_join;

static struct anyv_lane lane;
static unsigned first_emptied;

/* Stands in for libc's, to act between the writing of the iovecs and the kernel's reading. */
long syscall(long number, ...) // NOLINT(readability-inconsistent-declaration-parameter-name)
{
	long copied = 0;

	assert_int_equal(number, SYS_process_vm_writev);
	for (unsigned i = 0; i < PIECES; i++) {
		if (i >= first_emptied)
			lane.iovecs[i].iov_len = 0;
		copied += (long)lane.iovecs[i].iov_len;
	}
	return copied;
}

static void a_late_defusing_is_no_fault(void **state)
{
	static struct anyv_table table;
	static struct anyv_arena arena;
	static char from[LENGTH], to[LENGTH];
	struct anyv_spans local = { 1, { { (uintptr_t)from, LENGTH, 0 } } };
	struct anyv_spans remote = { 1, { { (uintptr_t)to, LENGTH, 0 } } };
	struct anyv_peer peer = { .ready = MEMBER,
				  .arena = &arena,
				  .lane = &lane,
				  .mark = 3,
				  .can_copy = true,
				  .thread = getpid() };

	(void)state;
	anyv_table = &table;
	table.presence[MEMBER].life.__data.__lock = getpid();
	table.presence[MEMBER].member = MEMBER;
	arena.keys[0].access = ANYV_KEY_UNMAPPABLE;
	lane.defused = 1;
	for (first_emptied = 0; first_emptied <= PIECES; first_emptied++) {
		assert_int_equal(anyv_peer_copy(&peer, NULL, ANYV_TO_PEER, &local, &remote),
				 first_emptied < PIECES ? ANYV_USE_PACKETS : ANYV_DONE);
		assert_true(peer.can_copy);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(a_late_defusing_is_no_fault) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
