/* scale WORK SIZE: runs one workload under a limit of 1,024 descriptors, and prints a name and a
 * figure on each line. */
#include "rig.h"

#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { DESCRIPTORS = 1024 };

static const struct {
	const char *name, *size;
	void (*run)(unsigned size);
} works[] = {
	{ "qps", "QPS", run_qps },
	{ "latency", "QPS", run_latency },
	{ "futex", "ROUNDS", run_futex },
	{ "threads", "THREADS", run_threads },
	{ "regions", "REGIONS", run_regions },
	{ "sparse", "GIB", run_sparse },
	{ "sleeping", "PROCESSES", run_sleeping_crowd },
	{ "polling", "PROCESSES", run_polling_crowd },
	{ "connections", "CONNECTIONS", run_connections },
};

static pthread_barrier_t *barrier;

void *shared_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

void run_processes(unsigned count, void (*work)(unsigned rank))
{
	pthread_barrierattr_t attr;
	int status;

	barrier = shared_memory(sizeof(*barrier));
	pthread_barrierattr_init(&attr);
	pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(barrier, &attr, count);
	for (unsigned rank = 0; rank < count; rank++) {
		pid_t child = fork();

		if (child < 0)
			err(1, "fork");
		if (child)
			continue;
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		work(rank);
		_exit(0);
	}
	while (wait(&status) > 0)
		if (status)
			errx(1, "a process ended with wait status %#x", status);
}

void meet(void)
{
	pthread_barrier_wait(barrier);
}

void pin(unsigned index)
{
	cpu_set_t set;
	size_t cpu = 0;

	if (sched_getaffinity(0, sizeof(set), &set))
		err(1, "sched_getaffinity");
	for (index %= (unsigned)CPU_COUNT(&set); !CPU_ISSET(cpu, &set) || index--;)
		cpu++;
	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		err(1, "CPU %zu", cpu);
}

void report(const char *name, double figure)
{
	dprintf(STDOUT_FILENO, "%s %f\n", name, figure);
}

double now_us(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b)
{
	double difference = *(const double *)a - *(const double *)b;

	return (difference > 0) - (difference < 0);
}

double median(double *figures, size_t count)
{
	qsort(figures, count, sizeof(*figures), ascending);
	return figures[count / 2];
}

/* Each page that two processes share counts half in each. */
double resident_kib(void)
{
	FILE *file = fopen("/proc/self/smaps_rollup", "re");
	char line[128];
	double total = 0;

	if (!file)
		err(1, "/proc/self/smaps_rollup");
	while (fgets(line, sizeof(line), file))
		if (strncmp(line, "Pss_Anon:", 9) == 0 || strncmp(line, "Pss_Shmem:", 10) == 0)
			total += strtod(strchr(line, ':') + 1, NULL);
	(void)fclose(file);
	return total;
}

unsigned open_descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	unsigned count = 0;

	if (!directory)
		err(1, "/proc/self/fd");
	for (const struct dirent *entry; (entry = readdir(directory));)
		count += entry->d_name[0] != '.';
	closedir(directory);
	return count - 1;
}

int main(int argc, char **argv)
{
	const size_t count = sizeof(works) / sizeof(*works);
	struct rlimit limit = { 0 };
	char *end = NULL;
	unsigned long size = argc == 3 ? strtoul(argv[2], &end, 10) : 0;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = DESCRIPTORS;
	if (setrlimit(RLIMIT_NOFILE, &limit))
		err(1, "cannot limit descriptors to %d", DESCRIPTORS);
	for (size_t i = 0; size && size <= INT32_MAX && !*end && i < count; i++) {
		if (strcmp(argv[1], works[i].name) == 0) {
			works[i].run((unsigned)size);
			return 0;
		}
	}
	for (size_t i = 0; i < count; i++)
		warnx("usage: scale %s %s", works[i].name, works[i].size);
	return 2;
}
