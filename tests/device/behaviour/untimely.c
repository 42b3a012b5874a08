/* Calls that meet the library in the middle of another: in a fork handler, or on a second thread.
 */
#include "harness/endpoint.h"

#include <dirent.h>
#include <dlfcn.h>
#include <linux/ioctl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define SIZE (64 * KIB)

static void (*before_fork)(void), (*in_child)(void);
static struct endpoint *sender, *target;
static atomic_int step;
static bool exiting;
static uint8_t *vacated;
extern void (*after_dlclose)(void);

#ifndef ANYV_SANITIZED
/* The program seems to have an allocator of its own. */
void *__libc_malloc(size_t size); // NOLINT(*-reserved-identifier,cert-dcl*)
__attribute__((visibility("default"))) void *malloc(size_t size)
{
	return __libc_malloc(size);
}
#endif

static void run_before_fork(void)
{
	if (before_fork)
		before_fork();
}

static void run_in_child(void)
{
	if (in_child)
		in_child();
}

static void linger(int status, void *unused)
{
	(void)status, (void)unused;
	if (exiting)
		sleep_ms(10000);
}

/* Like an allocator's, they come before the library's. So those of fork() run while it holds its
 * locks, and that of exit() after its destructors. */
static void install_handlers(void)
{
	pthread_atfork(run_before_fork, NULL, run_in_child);
	OK(on_exit(linger, NULL));
}

__attribute__((used, section(".preinit_array"))) static void (*installer)(void) = install_handlers;

static void connect_both(void)
{
	sender = ENDPOINT(RC);
	target = ENDPOINT(RC);
	use_memory(target, map_pages(SIZE), SIZE, FULL_ACCESS);
	connect_locally(sender, target);
}

static void fork_briefly(void)
{
	pid_t child = fork();

	if (!child)
		_exit(0);
	await_child(child);
}

static void discard(void)
{
	OK(madvise(target->buffer, SIZE, MADV_DONTNEED));
}

static void discard_in_child(void)
{
	connect_both();
	in_child = discard;
	fork_briefly();
	perform(sender, IBV_WR_RDMA_WRITE, 0, 8);
}

/* No fork handler runs for it. */
static void unmap_in_raw_child(void)
{
	pid_t child;

	connect_both();
	child = (pid_t)syscall(SYS_clone, (long)SIGCHLD, 0L, 0L, 0L, 0L);
	if (!child) {
		discard();
		_exit(munmap(target->buffer, SIZE));
	}
	await_child(child);
	perform(sender, IBV_WR_RDMA_WRITE, 0, 8);
}

static void *discard_when_asked(void *unused)
{
	WAIT_UNTIL(step == 1);
	discard();
	step = 2;
	WAIT_UNTIL(step == 3);
	return unused;
}

static void await_discard(void)
{
	step = 1;
	WAIT_UNTIL(step == 2);
}

/* The library waits for the allocator, as it would in malloc(). */
static void discard_by_allocator(void)
{
	pthread_t thread;

	connect_both();
	OK(pthread_create(&thread, NULL, discard_when_asked, NULL));
	before_fork = await_discard;
	fork_briefly();
	step = 3;
	OK(pthread_join(thread, NULL));
	expect_failure(sender, request(sender, IBV_WR_RDMA_WRITE, 0, 8), IBV_WC_REM_ACCESS_ERR);
}

static uint8_t *_Atomic neighbour;

/* Replaces the neighbour once the library has looked its mapping up. */
__attribute__((visibility("default"))) int ioctl(int fd, unsigned long request, void *argument);
int ioctl(int fd, unsigned long request, void *argument)
{
	uint8_t *page = request == UFFDIO_WRITEPROTECT ? atomic_exchange(&neighbour, NULL) : NULL;

	if (page)
		CHECK(mmap(page, SIZE, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
	return (int)syscall(SYS_ioctl, (long)fd, request, argument);
}

/* Another thread's buffer has merged with two of this one's. */
static void neighbour_goes_during_registration(void)
{
	uint8_t *memory = map_pages(4 * SIZE) + SIZE;

	connect_both();
	OK(mprotect(memory - SIZE, SIZE, PROT_NONE));
	use_memory(sender, memory + SIZE, SIZE, FULL_ACCESS);
	neighbour = memory;
	OWN(ibv_reg_mr(side.pd, memory + 2 * SIZE, SIZE, FULL_ACCESS));
	perform(sender, IBV_WR_RDMA_WRITE, 0, 8);
}

static void map_and_register(void)
{
	CHECK(mmap(vacated, KIB, PROT_READ | PROT_WRITE,
		   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == vacated);
	use_memory(sender, vacated, KIB, FULL_ACCESS);
}

/* As another thread might, in the place that the library has just left. */
static void register_during_dlclose(void)
{
	void *library;

	connect_both();
	CHECK(library = dlopen(PLUGIN, RTLD_NOW));
	vacated = dlsym(library, "plugin_buffer");
	vacated -= (uintptr_t)vacated % (size_t)getpagesize();
	after_dlclose = map_and_register;
	OK(dlclose(library));
	CHECK(sender->buffer == vacated);
	perform(sender, IBV_WR_RDMA_WRITE, 0, 8);
}

/* The library lists its files, to remove them. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) DIR *fdopendir(int fd)
{
	if (exiting && !step) {
		step = 1;
		sleep_ms(SETTLE_MS);
	}
	return ((DIR * (*)(int)) dlsym(RTLD_NEXT, "fdopendir"))(fd);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) int mkfifoat(int directory, const char *name, mode_t mode)
{
	int result = mknodat(directory, name, mode | S_IFIFO, 0);

	sleep_ms(2 * SETTLE_MS);
	return result;
}

static void *make_channel(void *unused)
{
	struct ibv_comp_channel *channel;

	WAIT_UNTIL(step == 1);
	channel = ibv_create_comp_channel(side.context);
	_exit(channel && !ibv_destroy_comp_channel(channel) ? EXIT_SUCCESS : EXIT_FAILURE);
	return unused;
}

static void create_during_exit(void)
{
	pid_t child = fork();
	pthread_t thread;

	if (child) {
		await_child(child);
		return;
	}
	open_device();
	make_cq(1, NULL);
	OK(pthread_create(&thread, NULL, make_channel, NULL));
	exiting = true;
	exit(EXIT_FAILURE);
}

static atomic_bool delays_reading;

/* The library calls it for each object whose code it reads, with the loader's lock. */
__attribute__((visibility("default"))) char *basename(const char *filename)
{
	const char *slash = strrchr(filename, '/');

	if (atomic_exchange(&delays_reading, false)) {
		step = 1;
		sleep_ms(2 * SETTLE_MS);
	}
	return (char *)(slash ? slash + 1 : filename);
}

static void *register_first(void *unused)
{
	delays_reading = true;
	OK(ibv_dereg_mr(ibv_reg_mr(side.pd, map_pages(SIZE), SIZE, 0)));
	return unused;
}

static void fork_during_registration(void)
{
	pthread_t thread;
	pid_t child;

	OK(pthread_create(&thread, NULL, register_first, NULL));
	WAIT_UNTIL(step == 1);
	if (!(child = fork()))
		_exit(!dlopen(PLUGIN, RTLD_NOW));
	await_child(child);
	OK(pthread_join(thread, NULL));
}

CASES({ "untimely.discard_in_child", SOLO, discard_in_child, 0 },
      { "untimely.unmap_in_raw_child", SOLO, unmap_in_raw_child, 0 },
      { "untimely.discard_by_allocator", SOLO, discard_by_allocator, 0 },
      { "untimely.register_during_dlclose", SOLO, register_during_dlclose, 0 },
      { "untimely.fork_during_registration", SOLO, fork_during_registration, 0 },
      { "untimely.create_during_exit", SOLO, create_during_exit, 0 },
      { "unseen.neighbour_goes", SOLO, neighbour_goes_during_registration, 0 })
