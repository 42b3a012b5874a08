/* Two QPs of one process, which is then its own peer and has no socket to itself. */
#include "harness/endpoint.h"

#include <pthread.h>

struct poster {
	struct endpoint *endpoint;
	bool returned;
};

static void *post_while_cancelled(void *argument)
{
	struct poster *poster = argument;

	OK(pthread_cancel(pthread_self()));
	post(poster->endpoint, request(poster->endpoint, IBV_WR_RDMA_WRITE, 0, 64));
	poster->returned = true;
	pthread_testcancel();
	return NULL;
}

/* On the ring path the post has to wake the library thread, and holds locks while it does. */
static void posting_is_no_cancellation_point(void)
{
	struct endpoint *sender = ENDPOINT(RC), *target = ENDPOINT(RC);
	struct poster poster = { sender, false };
	pthread_t thread;

	connect_locally(sender, target);
	fill(sender->buffer, 64, 1);
	sleep_ms(SETTLE_MS);
	OK(pthread_create(&thread, NULL, post_while_cancelled, &poster));
	OK(pthread_join(thread, NULL));
	CHECK(poster.returned);
	expect(sender->send_cq, sender->last_id, IBV_WC_SUCCESS);
	CHECK_FILLED(target->buffer, 64, 1);
}

/* clang-format off */
CASES({ "loopback.cancel", SOLO, posting_is_no_cancellation_point, 0 })
