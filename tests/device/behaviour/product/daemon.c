/* What a program does to itself on becoming a daemon, once it has opened the device. */
#include "harness/endpoint.h"

#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/close_range.h>
#include <linux/securebits.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { FILES = 64, MOST_FDS = 1024, NOBODY = 65534 };
enum closer { ONE_BY_ONE, RANGE, FROM, BY_NUMBER };

static void use_device(void)
{
	struct ibv_comp_channel *channel = OWN(ibv_create_comp_channel(side.context));
	struct endpoint *ep = CONNECTED(RC, .recv_cq = make_cq(64, channel));

	post_receive(ep, 0, 8);
	OK(ibv_req_notify_cq(ep->recv_cq, 0));
	meet();
	send_pattern(ep, 8, 1);
	expect_notification(ep->recv_cq);
	expect(ep->recv_cq, 0, IBV_WC_SUCCESS);
	exercise(ep);
}

static void close_all_from(int first)
{
	if (side.variant == RANGE)
		OK(close_range((unsigned)first, ~0U, 0));
	else if (side.variant == FROM)
		closefrom(first);
	else if (side.variant == BY_NUMBER)
		OK(syscall(SYS_close_range, first, ~0U, 0));
	for (int fd = first; side.variant == ONE_BY_ONE && fd < MOST_FDS; fd++)
		close(fd);
}

/* The objects that it had are then given back, and their descriptors must not be closed again. */
static void closes_all(void)
{
	int first = dup(STDERR_FILENO), files[FILES];
	struct stat status;

	OK(close(first));
	use_device();
	OWN(ibv_create_comp_channel(OWN(ibv_open_device(side.context->device))));
	meet();
	close_all_from(first);
	for (size_t i = 0; i < FILES; i++)
		CHECK_GE(files[i] = memfd_create("the program's", 0), 0);
	release_all();
	open_device();
	use_device();
	for (size_t i = 0; i < FILES; i++) {
		OK(fstat(files[i], &status));
		CHECK_EQ(status.st_size, 0);
		CHECK_EQ(status.st_nlink, 0);
	}
}

static void ours_cannot_be_replaced(void)
{
	unsigned refused = 0;

	use_device();
	meet();
	for (int fd = 600; fd < 640; fd++) {
		bool is_open = fcntl(fd, F_GETFD) >= 0;

		CHECK_EQ(dup2(STDERR_FILENO, fd), is_open ? -1 : fd);
		refused += is_open;
	}
	CHECK_GE(refused, 1);
	use_device();
}

/* Both sides, before either has joined; or with the variant, when they are connected. */
static void changes_root(void)
{
	char root[] = "/tmp/anyverbs-root-XXXXXX";
	int directory;

	if (side.variant)
		use_device();
	CHECK(mkdtemp(root));
	directory = open(root, O_DIRECTORY);
	OK(rmdir(root));
	OK(fchdir(directory));
	OK(chroot("."));
	use_device();
}

/* One side, so the other cannot be reached by a system call, and is of another user. */
static void drops_privileges(void)
{
	require(geteuid() == 0, "being root");
	if (side.variant)
		use_device();
	meet();
	if (side.active) {
		OK(setgroups(0, NULL));
		OK(setgid(NOBODY));
		OK(setuid(NOBODY));
	}
	use_device();
}

static void set_capabilities(uint32_t mask)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, gettid() };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { { mask, mask, 0 } };
	DIR *threads = opendir("/proc/self/task");

	OK(syscall(SYS_capset, &header, sets));
	CHECK(threads);
	for (struct dirent *entry; (entry = readdir(threads));) {
		header.pid = (int)strtol(entry->d_name, NULL, 10);
		OK(syscall(SYS_capget, &header, sets));
		CHECK(sets[0].effective == mask && sets[0].permitted == mask && !sets[1].permitted);
	}
	OK(closedir(threads));
}

/* In setpriv's order. libc would abort if the library thread got another result from setgid(). */
static void keeps_capabilities(void)
{
	require(geteuid() == 0, "being root");
	use_device();
	meet();
	if (side.active) {
		OK(side.variant ? prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP)
				: prctl(PR_SET_KEEPCAPS, 1));
		OK(setuid(NOBODY));
		set_capabilities(CAP_TO_MASK(CAP_SETGID));
		OK(setgid(NOBODY));
		set_capabilities(0);
		CHECK(setgid(0) && errno == EPERM);
	}
	use_device();
}

/* clang-format off */
CASES({ "daemon.closes.one_by_one", PAIR, closes_all, ONE_BY_ONE },
      { "daemon.closes.range", PAIR, closes_all, RANGE },
      { "daemon.closes.from", PAIR, closes_all, FROM },
      { "daemon.closes.by_syscall", PAIR, closes_all, BY_NUMBER },
      { "daemon.closes.by_dup2", PAIR, ours_cannot_be_replaced, 0 },
      { "confines_itself.root.at_once", PAIR, changes_root, false },
      { "confines_itself.root.later", PAIR, changes_root, true },
      { "confines_itself.user.at_once", PAIR, drops_privileges, false },
      { "confines_itself.user.later", PAIR, drops_privileges, true },
      { "confines_itself.user.keeps_capabilities", PAIR, keeps_capabilities, false },
      { "confines_itself.user.secure_bits", PAIR, keeps_capabilities, true })
