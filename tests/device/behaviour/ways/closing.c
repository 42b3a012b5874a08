/* Programs that end a connection, or themselves, without waiting. */
#include "harness/endpoint.h"

#include <signal.h>
#include <sys/time.h>

enum { DESTROYED = IBV_QPS_UNKNOWN, WRITES = 4, EXITS = 20 };

static void last_writes_land(void)
{
	struct endpoint *ep = CONNECTED(RC);

	check_connection(ep);
	if (!side.active) {
		WAIT_UNTIL(__atomic_load_n(word_at(ep, KIB + 8 * (WRITES - 1)), __ATOMIC_ACQUIRE));
		for (size_t i = 0; i < WRITES; i++)
			CHECK_EQ(*word_at(ep, KIB + 8 * i), i + 1);
		return;
	}
	for (size_t i = 0; i < WRITES; i++) {
		struct ibv_send_wr *wr = request(ep, IBV_WR_RDMA_WRITE, KIB + 8 * i, 8);

		*word_at(ep, KIB + 8 * i) = i + 1;
		wr->send_flags = 0;
		post(ep, wr);
	}
	if (side.variant == DESTROYED)
		RELEASE(ep->qp);
	else
		move(ep, (enum ibv_qp_state)side.variant);
}

/* The bind waits for the answer to a packet, which may come during the deregistration. */
static void bind_meets_deregistration(void)
{
	struct endpoint *ep = ENDPOINT(RC), *target = ENDPOINT(RC);
	struct ibv_mr *mr = ibv_reg_mr(side.pd, ep->buffer, KIB, IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = ibv_alloc_mw(side.pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { 0, IBV_SEND_SIGNALED, { mr, ep->iova, KIB, 0 } };
	int error;

	aim(ep, address_of(target));
	aim(target, address_of(ep));
	bring_up(target, IBV_QPS_RTR);
	bring_up(ep, IBV_QPS_RTS);
	post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, 8));
	OK(ibv_bind_mw(ep->qp, mw, &bind));
	error = ibv_dereg_mr(mr);
	expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
	expect(ep->send_cq, 0, error == EBUSY ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR);
	OK(ibv_dealloc_mw(mw));
	OK(error && ibv_dereg_mr(mr));
}

static void *registered;

static void free_registered(void)
{
	free(registered);
}

static void exit_on_signal(int number)
{
	(void)number;
	exit(0); // NOLINT(bugprone-signal-handler,cert-sig30-c): programs do
}

static _Noreturn void work_until_signalled(void)
{
	struct endpoint *sender, *receiver;

	alarm(20);
	open_device();
	sender = ENDPOINT(RC);
	receiver = ENDPOINT(RC);
	connect_locally(sender, receiver);
	registered = malloc(KIB);
	OWN(ibv_reg_mr(side.pd, registered, KIB, 0));
	OK(atexit(free_registered));
	signal(SIGPROF, exit_on_signal);
	OK(setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_usec = 2000 }, NULL));
	for (;;) {
		post_receive(receiver, 0, 16 * KIB);
		perform(sender, IBV_WR_SEND, 0, 16 * KIB);
		expect(receiver->recv_cq, 0, IBV_WC_SUCCESS);
	}
}

/* The signal mostly finds the thread inside the library, with a lock. */
static void handler_frees_and_exits(void)
{
	for (int i = 0; i < EXITS; i++) {
		pid_t child = fork();

		CHECK_GE(child, 0);
		if (!child)
			work_until_signalled();
		await_child(child);
	}
}

/* clang-format off */
CASES({ "closing.last_writes.destroy", PAIR, last_writes_land, DESTROYED },
      { "closing.last_writes.reset", PAIR, last_writes_land, IBV_QPS_RESET },
      { "closing.last_writes.error", PAIR, last_writes_land, IBV_QPS_ERR },
      { "closing.bind_meets_deregistration", SOLO, bind_meets_deregistration, 0 },
      { "closing.exit_in_handler", SOLO, handler_frees_and_exits, 0 })
