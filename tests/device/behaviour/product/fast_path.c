/* Small sends, polled, make no system call and no allocation once a connection is warm. */
#include "harness/endpoint.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define WARM_UP 20
#define ROUNDS 300 /* with BURST, enough to wrap every queue */
#define BURST 8
#define LENGTH 8

static atomic_ulong allocations;
static unsigned long allocations_when_warm, allocations_at_end;
static atomic_int trapped_call = -1;
static bool intact = true, finished;

#ifdef __SANITIZE_ADDRESS__
void __sanitizer_malloc_hook(void *memory, size_t size)
{
	(void)memory;
	(void)size;
	allocations++;
}
#else
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return __libc_calloc(count, size);
}

void *realloc(void *memory, size_t size)
{
	allocations++;
	return __libc_realloc(memory, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
	allocations++;
	return __libc_memalign(alignment, size);
}

int posix_memalign(void **memory, size_t alignment, size_t size)
{
	*memory = aligned_alloc(alignment, size);
	return *memory ? 0 : ENOMEM;
}
#endif

/* The one call that the filter lets by. It is ours alone, as libc sleeps with clock_nanosleep. */
static void nap(long nanoseconds)
{
	syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = nanoseconds }, NULL);
}

/* Returning would take a system call, so the thread stays here. */
static void on_system_call(int number, siginfo_t *info, void *context)
{
	(void)number;
	(void)context;
	trapped_call = info->si_syscall;
	for (;;)
		nap(999999999);
}

static void forbid_system_calls(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_nanosleep, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
	};
	struct sigaction action = { .sa_sigaction = on_system_call, .sa_flags = SA_SIGINFO };

	OK(sigaction(SIGSYS, &action, NULL));
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		 &(struct sock_fprog){ COUNT(filter), filter }));
}

static void take(struct ibv_cq *cq)
{
	struct ibv_wc wc = { 0 };

	for (unsigned spins = 0; ibv_poll_cq(cq, 1, &wc) == 0; spins++)
		if (spins > 1000)
			nap(20000);
	intact &= wc.status == IBV_WC_SUCCESS;
}

/* Inline and not, signalled and not. */
static void send_burst(struct endpoint *ep, uint64_t round)
{
	for (size_t i = 0; i < BURST; i++) {
		struct ibv_send_wr *wr = request(ep, IBV_WR_SEND, KIB + i * LENGTH, LENGTH), *bad;

		fill(ep->buffer + KIB + i * LENGTH, LENGTH, round + i);
		wr->send_flags =
			(i % 2 ? IBV_SEND_INLINE : 0) | (i % 4 == 3 ? IBV_SEND_SIGNALED : 0);
		intact &= ibv_post_send(ep->qp, wr, &bad) == 0;
	}
	for (size_t i = 0; i < BURST / 4; i++)
		take(ep->send_cq);
}

static void receive_burst(struct endpoint *ep, uint64_t round)
{
	for (size_t i = 0; i < BURST; i++) {
		take(ep->recv_cq);
		intact &= is_filled(ep->buffer + i * 64 + header_size(ep), LENGTH, round + i);
		post_receive(ep, i * 64, 64);
	}
}

/* A filter cannot be taken off again, so it goes on a thread of its own. */
static void *converse(void *endpoint)
{
	for (uint64_t round = 0; round < WARM_UP + ROUNDS; round++) {
		if (round == WARM_UP) {
			/* Whatever the library's thread still had to set up is done after this. */
			sleep_ms(SETTLE_MS);
			meet();
			forbid_system_calls();
			allocations_when_warm = allocations;
		}
		if (round % 2 == side.active)
			send_burst(endpoint, round);
		else
			receive_burst(endpoint, round);
	}
	allocations_at_end = allocations;
	finished = true;
	syscall(SYS_getppid); /* shows that the trap works, and ends the run */
	return NULL;
}

static void fast_path(void)
{
	unsigned long allocations_at_start = allocations;
	bool shared = side.variant < 0;
	struct ibv_srq *srq = shared ? make_srq(64) : NULL;

	OWN(ibv_alloc_pd(side.context));
	CHECK(allocations > allocations_at_start); /* the library's allocations are counted */
	struct endpoint *ep = CONNECTED(.type = (enum ibv_qp_type)abs(side.variant), .srq = srq);
	pthread_t thread;

	for (size_t i = 0; i < BURST; i++)
		post_receive(ep, i * 64, 64);
	meet();
	OK(pthread_create(&thread, NULL, converse, ep));
	WAIT_UNTIL(trapped_call >= 0);
	if (!finished)
		FAIL("system call %d was made", trapped_call);
	CHECK(intact);
	CHECK_EQ(allocations_at_end - allocations_when_warm, 0);
}

/* An allocator may give pages back while it holds its lock. */
static void unmapping(void)
{
	uint8_t *memory = map_pages(2 * MIB);
	unsigned long before;

	OWN(ibv_reg_mr(side.pd, memory, 2 * MIB, FULL_ACCESS));
	before = allocations;
	OK(munmap(memory, MIB));
	CHECK_EQ(allocations, before);
}

/* clang-format off */
CASES({ "cost.fast_path.rc", PAIR, fast_path, IBV_QPT_RC },
      { "cost.fast_path.uc", PAIR, fast_path, IBV_QPT_UC },
      { "cost.fast_path.ud", PAIR, fast_path, IBV_QPT_UD },
      { "cost.fast_path.srq", PAIR, fast_path, -IBV_QPT_RC },
      { "cost.unmapping", SOLO, unmapping, 0 })
