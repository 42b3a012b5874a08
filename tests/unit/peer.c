/* The ends of a peer's entry: its death, and a fork. */
#include "link/shm/peer.h"

#include "base/directory.h"
#include "device/arena.h"
#include "device/device.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cmocka.h>

/* Nobody holds this slot, so the member counts as dead. */
enum { STRANGER = ANYV_SLOTS + 7 };

static char fabric[] = "/tmp/anyverbs-peer-XXXXXX";
static atomic_bool copy_ended;

static void *end_late(void *fd)
{
	usleep(50000);
	copy_ended = true;
	close(*(int *)fd);
	return NULL;
}

/* Its library thread has ended, but its socket is open and its mark up. */
static void a_dying_peer_is_kept_until_its_copy_ends(void **state)
{
	struct anyv_socket *socket = calloc(1, sizeof(*socket));
	struct anyv_peer *peer;
	bool ended_first;
	pthread_t thread;
	int ends[2];

	(void)state;
	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
	anyv_loop_lock();
	peer = anyv_peer_admit(STRANGER);
	*socket = (struct anyv_socket){ .watch.fd = ends[0], .peer = peer };
	peer->sockets[0] = socket;
	anyv_lane_in(anyv_arena, anyv_member_slot(STRANGER))->mark = 1;
	assert_int_equal(pthread_create(&thread, NULL, end_late, &ends[1]), 0);
	anyv_peers_reap();
	ended_first = copy_ended;
	anyv_loop_unlock();
	pthread_join(thread, NULL);
	assert_true(ended_first);
	assert_int_equal(peer->member, 0);
}

static void a_child_inherits_no_lock_of_a_stranger(void **state)
{
	struct anyv_lock *lock = &anyv_peer_of(STRANGER)->lock;
	int status;
	pid_t child;

	(void)state;
	anyv_lock(lock);
	child = fork();
	if (!child)
		_exit(!anyv_try_lock(lock));
	anyv_unlock(lock);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

static int join(void **state)
{
	int error;

	(void)state;
	if (!mkdtemp(fabric) || setenv("ANYVERBS_FABRIC", fabric, 1))
		return -1;
	anyv_loop_lock();
	error = anyv_device_join();
	anyv_loop_unlock();
	return error;
}

static int remove_fabric(void **state)
{
	(void)state;
	return anyv_directory_remove(fabric);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_dying_peer_is_kept_until_its_copy_ends),
		cmocka_unit_test(a_child_inherits_no_lock_of_a_stranger),
	};

	return cmocka_run_group_tests(tests, join, remove_fabric);
}
