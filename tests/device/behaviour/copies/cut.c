/* A file is cut between the check of its pages and the copy. The process lives, and the request
 * fails: it does not report bytes that never moved. */
#include "probe.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define SIZE (64 * KIB)

static atomic_int checks_left;
static _Atomic uint64_t *_Atomic contended;
static char path[32];

/* The library does not see O_TRUNC, as it would not see another process. */
static void count_check(void)
{
	if (checks_left && !--checks_left)
		OK(close(open(path, O_RDWR | O_TRUNC)));
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int madvise(void *address, size_t length, int advice)
{
	int result = (int)syscall(SYS_madvise, address, length, (long)advice);

	if (advice == MADV_POPULATE_READ || advice == MADV_POPULATE_WRITE)
		count_check();
	return result;
}

/* This comes just before an atomic. */
// NOLINTBEGIN(*-reserved-identifier,cert-dcl*)
int __clone(int (*run)(void *), void *stack, int flags, void *argument);
int __clone(int (*run)(void *), void *stack, int flags, void *argument)
{
	count_check();
	if (contended)
		atomic_fetch_add(contended, 1);
	return ((typeof(&__clone))dlsym(RTLD_NEXT, "__clone"))(run, stack, flags, argument);
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)

static void use_file(struct endpoint *ep)
{
	int file = memfd_create("cut", MFD_CLOEXEC);

	OK(ftruncate(file, SIZE));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	use_memory(ep, mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), SIZE,
		   FULL_ACCESS);
}

/* False if the request made fewer checks. */
static bool cut_after(int checks, enum ibv_wr_opcode opcode, bool at_requester, size_t length)
{
	struct endpoint *ep = CONNECTED(RC, .size = SIZE);
	bool has_file = side.active == at_requester, was_cut;
	bool is_source = side.active != (opcode == IBV_WR_RDMA_READ);
	enum ibv_wc_status status = IBV_WC_SUCCESS;

	note("opcode %d of %zu bytes, cut at the %s after %d checks", opcode, length,
	     at_requester ? "requester" : "target", checks);
	check_connection(ep);
	/* Time for the requester to map the target, if it can. */
	for (int i = 0; side.active && is_atomic(opcode) && i < 10; i++) {
		perform(ep, IBV_WR_RDMA_WRITE, 0, 8);
		sleep_ms(1);
	}
	meet();
	if (has_file) {
		use_file(ep);
		checks_left = checks;
	}
	if (is_source)
		fill(ep->buffer, length, 2);
	post_receive(ep, 0, SIZE);
	trade_target(ep, ep->iova, ep->mr->rkey);
	if (side.active) {
		post(ep, request(ep, opcode, 0, length));
		status = next_completion(ep->send_cq).status;
	}
	meet();
	was_cut = has_file && !atomic_exchange(&checks_left, 0);
	was_cut |= trade_number(was_cut);
	if (side.active)
		CHECK_EQ(status, !was_cut	   ? IBV_WC_SUCCESS
				 : at_requester	   ? IBV_WC_LOC_PROT_ERR
				 : is_send(opcode) ? IBV_WC_REM_OP_ERR
						   : IBV_WC_REM_ACCESS_ERR);
	else if (!was_cut && is_send(opcode))
		expect(ep->recv_cq, 0, IBV_WC_SUCCESS);
	if (!was_cut && !is_atomic(opcode))
		CHECK_FILLED(ep->buffer, length, 2);
	RELEASE(ep->qp);
	return was_cut;
}

static void cut_at_each_check(void)
{
	enum ibv_wr_opcode opcode = (enum ibv_wr_opcode)side.variant;

	for (int i = 0; i < 4; i++)
		for (int checks = 1; cut_after(checks, opcode, i % 2, i / 2 ? 20 * KIB : 8);
		     checks++)
			continue;
}

static void on_child(int number)
{
	(void)number;
	abort();
}

static void cut_under_atomic(void)
{
	struct sigaction action;
	int checks = 1;

	signal(SIGCHLD, on_child);
	OK(sigaction(SIGBUS, &(struct sigaction){ .sa_handler = SIG_IGN }, NULL));
	while (cut_after(checks, IBV_WR_ATOMIC_FETCH_AND_ADD, false, 8))
		checks++;
	CHECK(checks > 1);
	for (checks = 1; cut_after(checks, IBV_WR_ATOMIC_FETCH_AND_ADD, true, 8); checks++)
		continue;
	OK(sigaction(SIGBUS, NULL, &action));
	CHECK(action.sa_handler == SIG_IGN);
	CHECK(side.active || waitpid(-1, NULL, WNOHANG | __WCLONE) < 0);
	signal(SIGCHLD, SIG_DFL);
	meet();
}

/* Starting the child takes far longer than a thread of the program needs to change the word. */
static void contended_atomic(void)
{
	struct endpoint *ep = CONNECTED(RC);
	struct ibv_send_wr *wr;

	use_file(ep);
	contended = side.active ? NULL : (_Atomic uint64_t *)word_at(ep, 0);
	trade_target(ep, ep->iova, ep->mr->rkey);
	wr = request(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
	wr->wr.atomic.compare_add = 100;
	if (side.active)
		complete(ep, wr);
	meet();
	CHECK_EQ(*word_at(ep, 0), side.active ? 1 : 101);
}

/* A rule drops each side's first packet. The target's is the refusal, and it ends before it can
 * repeat it. */
static void refusal_is_lost(void)
{
	struct endpoint *ep = ENDPOINT(RC);

	ep->attr.timeout = 12;
	connect_sides(ep);
	use_file(ep);
	checks_left = !side.active;
	trade_target(ep, ep->iova, ep->mr->rkey);
	if (!side.active) {
		expect_event(IBV_EVENT_QP_ACCESS_ERR, ep->qp);
		raise(SIGKILL);
	}
	post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, 8));
	CHECK(next_completion(ep->send_cq).status != IBV_WC_SUCCESS);
}

CASES({ "cut.send", PAIR, cut_at_each_check, IBV_WR_SEND },
      { "cut.write", PAIR, cut_at_each_check, IBV_WR_RDMA_WRITE },
      { "cut.read", PAIR, cut_at_each_check, IBV_WR_RDMA_READ },
      { "cut.atomic", PAIR, cut_under_atomic, 0 },
      { "cut.contended_atomic", PAIR, contended_atomic, 0 },
      { "lost_refusal", FATAL, refusal_is_lost, 0 })
