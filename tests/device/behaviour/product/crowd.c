/* Many processes sending into one SRQ: rings that go idle and wake, and senders that are killed. */
#include "harness/endpoint.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { SENDERS = 12, DEPTH = 32, SHORT = 16, LONG = 20000, KILLS = 60 };

/* In memory that the receiver shares with one child. */
struct sender {
	struct address receiver, own;
	atomic_uint allowed; /* how many messages it may have sent; 0 until the receiver is ready */
	atomic_bool addressed;
	size_t length;
	pid_t pid;
	struct endpoint *endpoint; /* the receiver's */
	unsigned received;
};

static struct endpoint *pool; /* owns the receive buffers */
static struct ibv_srq *srq;
static struct ibv_cq *cq;
static struct sender *senders;

static void post_to_pool(size_t offset)
{
	struct ibv_sge sge = sge_at(pool, offset, LONG);
	struct ibv_recv_wr *bad_wr;

	OK(ibv_post_srq_recv(srq, &(struct ibv_recv_wr){ offset, NULL, &sge, 1 }, &bad_wr));
}

static void set_up(void)
{
	senders = mmap(NULL, SENDERS * sizeof(*senders), PROT_READ | PROT_WRITE,
		       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(senders != MAP_FAILED);
	srq = make_srq(DEPTH);
	cq = make_cq(DEPTH, NULL);
	pool = ENDPOINT(.size = DEPTH * LONG);
	for (size_t i = 0; i < DEPTH; i++)
		post_to_pool(i * LONG);
}

static _Noreturn void send_for_ever(struct sender *sender)
{
	struct endpoint *ep;

	OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	open_device();
	ep = ENDPOINT(RC);
	aim(ep, sender->receiver);
	bring_up(ep, IBV_QPS_RTS);
	sender->own = address_of(ep);
	sender->addressed = true;
	for (unsigned sent = 0;; sent++) {
		while (sent == sender->allowed)
			sleep_ms(1);
		send_pattern(ep, sender->length, sent);
	}
}

static void start(struct sender *sender, size_t length)
{
	struct endpoint *ep = ENDPOINT(.srq = srq, .recv_cq = cq, .size = 4096);
	pid_t child;

	*sender = (struct sender){ .receiver = address_of(ep), .length = length, .endpoint = ep };
	child = fork();
	CHECK_GE(child, 0);
	if (!child)
		send_for_ever(sender);
	sender->pid = child;
	WAIT_UNTIL(sender->addressed);
	aim(ep, sender->own);
	bring_up(ep, IBV_QPS_RTS);
}

static void stop(struct sender *sender)
{
	int status;

	OK(kill(sender->pid, SIGKILL));
	CHECK_EQ(waitpid(sender->pid, &status, 0), sender->pid);
	CHECK(WIFSIGNALED(status));
}

/* Checks that a message is whole and its sender's next. */
static void check_message(const struct ibv_wc *wc)
{
	struct sender *sender = senders;

	while (sender->endpoint->qp->qp_num != wc->qp_num)
		CHECK(++sender < senders + SENDERS);
	/* A message that was arriving in packets when its QP failed. */
	if (wc->status == IBV_WC_WR_FLUSH_ERR && !sender->pid)
		return;
	CHECK_EQ(wc->status, IBV_WC_SUCCESS);
	CHECK_EQ(wc->byte_len, sender->length);
	CHECK_FILLED(pool->buffer + wc->wr_id, sender->length, sender->received++);
}

static void receive(unsigned count)
{
	while (count--) {
		struct ibv_wc wc = next_completion(cq);

		check_message(&wc);
		post_to_pool(wc.wr_id);
	}
}

/* This process talks to itself for long enough that the other rings are no longer polled. */
static void idle_rings(void)
{
	struct endpoint *talker, *listener;

	set_up();
	for (size_t i = 0; i < SENDERS; i++)
		start(&senders[i], SHORT);
	talker = ENDPOINT(RC);
	listener = ENDPOINT(.srq = srq, .recv_cq = cq, .size = 4096);
	aim(talker, address_of(listener));
	aim(listener, address_of(talker));
	bring_up(talker, IBV_QPS_RTS);
	bring_up(listener, IBV_QPS_RTS);
	for (size_t round = 0; round < 3; round++) {
		for (size_t i = 0; i < SENDERS; i++)
			senders[i].allowed += 2;
		receive(2 * SENDERS);
		for (unsigned i = 0; i < 20000; i++) {
			struct ibv_wc wc;

			send_pattern(talker, SHORT, i);
			wc = next_completion(cq);
			CHECK_FILLED(pool->buffer + wc.wr_id, SHORT, i);
			post_to_pool(wc.wr_id);
		}
	}
	for (size_t i = 0; i < SENDERS; i++)
		senders[i].allowed++;
	receive(SENDERS);
	for (size_t i = 0; i < SENDERS; i++)
		stop(&senders[i]);
}

/* A sender killed between claiming a receive and filling it must not cost the SRQ that receive. */
static void kills(void)
{
	unsigned seed = 1;
	struct ibv_wc wc;

	set_up();
	for (size_t kill = 0; kill < KILLS; kill++) {
		start(senders, kill % 2 ? SHORT : LONG);
		senders->allowed = ~0U;
		receive(1 + (unsigned)rand_r(&seed) % 100);
		stop(senders);
		senders->pid = 0;
		move(senders->endpoint, IBV_QPS_ERR);
		while (ibv_poll_cq(cq, 1, &wc) > 0) {
			check_message(&wc);
			post_to_pool(wc.wr_id);
		}
		RELEASE(senders->endpoint->qp);
	}
	start(senders, SHORT);
	senders->allowed = DEPTH;
	for (size_t i = 0; i < DEPTH; i++) {
		wc = next_completion(cq);
		check_message(&wc);
	}
	stop(senders);
}

CASES({ "crowd.idle_rings", SOLO, idle_rings, 0 }, { "crowd.kills", SOLO, kills, 0 })
