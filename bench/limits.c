/* limits WORK CPU PEER_CPU: prints what this machine can do with no library in the way.
 *   cache-line    microseconds for a store to reach another process, one way
 *   writev-small  microseconds for one process_vm_writev of 8 bytes
 *   writev-rate   millions of those in a second */
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define BATCHES 21

static struct {
	alignas(128) atomic_uint ping;
	alignas(128) atomic_uint pong;
} * lines;
static pid_t peer;

static void bounce(void)
{
	static unsigned turn;

	atomic_store_explicit(&lines->ping, ++turn, memory_order_release);
	while (atomic_load_explicit(&lines->pong, memory_order_acquire) != turn)
		;
}

static void write_to_peer(void)
{
	static uint64_t word;
	struct iovec both = { &word, sizeof(word) };

	if (process_vm_writev(peer, &both, 1, &both, 1, 0) != sizeof(word))
		err(1, "process_vm_writev");
}

static void pin(const char *cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(strtoul(cpu, NULL, 10), &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		err(1, "CPU %s", cpu);
}

static void start_peer(void)
{
	lines = mmap(NULL, sizeof(*lines), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	if (lines == MAP_FAILED)
		err(1, "mmap");
	peer = fork();
	if (peer < 0)
		err(1, "fork");
	if (peer > 0)
		return;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	for (unsigned turn = 1;; turn++) {
		while (atomic_load_explicit(&lines->ping, memory_order_acquire) != turn)
			;
		atomic_store_explicit(&lines->pong, turn, memory_order_release);
	}
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

/* Seconds for one call, in the median batch. */
static double measure(void (*work)(void), int calls)
{
	double seconds[BATCHES];

	for (int batch = 0; batch < BATCHES; batch++) {
		double start = now();

		for (int i = 0; i < calls; i++)
			work();
		seconds[batch] = (now() - start) / calls;
	}
	qsort(seconds, BATCHES, sizeof(seconds[0]), ascending);
	return seconds[BATCHES / 2];
}

int main(int argc, char **argv)
{
	if (argc != 4)
		errx(2, "usage: limits cache-line|writev-small|writev-rate CPU PEER_CPU");
	pin(argv[3]);
	start_peer();
	pin(argv[2]);
	bounce();
	if (strcmp(argv[1], "cache-line") == 0)
		printf("%f\n", measure(bounce, 1000) / 2 * 1e6);
	else if (strcmp(argv[1], "writev-small") == 0)
		printf("%f\n", measure(write_to_peer, 2000) * 1e6);
	else if (strcmp(argv[1], "writev-rate") == 0)
		printf("%f\n", 1e-6 / measure(write_to_peer, 2000));
	else
		errx(2, "\"%s\" is no kind of work", argv[1]);
	return 0;
}
