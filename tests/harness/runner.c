/* Selects cases, starts their sides and reports. */
#include "runner.h"

#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define MAX_CASES 1024
#define WAITS_PER_CASE 12

enum verdict { PASSED, FAILED, SKIPPED };

static const char usage[] =
	"usage: %s [OPTION]... [CASE-OR-PREFIX]...\n"
	"  --list                    print the selected cases\n"
	"  --except PREFIX           leave cases out; may be repeated\n"
	"  --device NAME             default: the first\n"
	"  --gid INDEX               default: 0\n"
	"  --patience SECONDS        the limit on any one wait; default: 10\n"
	"  --no-skips                a missing feature is a failure\n"
	"  --active-prefix COMMAND   start the active side through this shell command\n"
	"  --passive-prefix COMMAND  the same for the passive side\n";

struct options options = { .patience = 10 };

static const struct test_case *cases[MAX_CASES];
static size_t case_count;
static const char *exceptions[MAX_CASES];
static size_t exception_count;
static const char *prefixes[2]; /* indexed by `active` */
static bool no_skips, list_only;
static char **arguments;
static int argument_count;

void add_cases(const struct test_case *added, size_t count)
{
	CHECK_LE(case_count + count, MAX_CASES);
	for (size_t i = 0; i < count; i++)
		cases[case_count++] = &added[i];
}

static bool starts_with_any(const char *name, const char *const *starts, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (strncmp(name, starts[i], strlen(starts[i])) == 0)
			return true;
	return false;
}

/* Runs: sh -c 'exec PREFIX "$@"' sh THIS-PROGRAM --side CASE,ACTIVE,SOCKET ARGUMENTS... */
static _Noreturn void execute_side(size_t index, bool active, int socket)
{
	char **command = calloc((size_t)argument_count + 7, sizeof(*command));

	CHECK(command);
	command[0] = command[3] = "sh";
	command[1] = "-c";
	CHECK(asprintf(&command[2], "exec %s \"$@\"", prefixes[active]) > 0);
	command[4] = realpath("/proc/self/exe", NULL);
	command[5] = "--side";
	CHECK(asprintf(&command[6], "%zu,%d,%d", index, active, socket) > 0);
	memcpy(&command[7], &arguments[1], (size_t)(argument_count - 1) * sizeof(*command));
	execv("/bin/sh", command);
	FAIL("cannot run /bin/sh");
}

/* Each side leads a process group, so that all that it started can be ended with it. */
static pid_t start_side(size_t index, bool active, const int sockets[2], int output)
{
	pid_t pid = fork();

	CHECK(pid >= 0);
	if (pid > 0) {
		setpgid(pid, pid);
		return pid;
	}
	setpgid(0, 0);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	dup2(output, STDOUT_FILENO);
	dup2(output, STDERR_FILENO);
	close(sockets[!active]);
	if (prefixes[active])
		execute_side(index, active, sockets[active]);
	play_side(cases[index], active, sockets[active]);
}

/* Gives the status as a shell would, or -1 after the deadline. */
static int finish_side(pid_t pid, uint64_t deadline)
{
	siginfo_t ended = { 0 };

	while (waitid(P_PID, (id_t)pid, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 &&
	       !ended.si_pid && now_us() < deadline)
		sleep_ms(1);
	kill(-pid, SIGKILL); /* not yet reaped, so the number is still ours */
	waitpid(pid, NULL, 0);
	if (!ended.si_pid)
		return -1;
	return ended.si_code == CLD_EXITED ? ended.si_status : 128 + ended.si_status;
}

static enum verdict judge(enum cast cast, int active, int passive)
{
	if (active == 0 && passive == (cast == FATAL ? 128 + SIGKILL : 0))
		return PASSED;
	if (active == EXIT_SKIPPED &&
	    (cast == SOLO || passive == EXIT_SKIPPED || passive == EXIT_DESERTED))
		return SKIPPED;
	return active == EXIT_DESERTED && passive == EXIT_SKIPPED ? SKIPPED : FAILED;
}

static void show_output(int output, enum verdict verdict)
{
	static char text[16 * KIB];
	ssize_t length = pread(output, text, sizeof(text) - 1, 0);

	text[length > 0 ? length : 0] = '\0';
	for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
		printf("    %s\n", line);
		if (verdict == SKIPPED)
			break; /* both sides give the same reason */
	}
}

static void show_status(const char *name, int status)
{
	if (status < 0)
		printf("    %s: ran out of time\n", name);
	else if (status > 128)
		printf("    %s: %s\n", name, strsignal(status - 128));
}

static enum verdict run_case(size_t index)
{
	static const char *const words[] = { "PASS", "FAIL", "SKIP" };
	const struct test_case *test = cases[index];
	uint64_t start = now_us();
	uint64_t deadline = start + UINT64_C(1000000) * WAITS_PER_CASE * options.patience;
	int output = memfd_create("output", MFD_CLOEXEC);
	int sockets[2] = { -1, -1 };
	pid_t passive_pid = 0;

	CHECK(output >= 0);
	OK(fcntl(output, F_SETFL, O_APPEND));
	if (test->cast != SOLO) {
		OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
		passive_pid = start_side(index, false, sockets, output);
	}
	pid_t active_pid = start_side(index, true, sockets, output);

	if (passive_pid) {
		close(sockets[0]);
		close(sockets[1]);
	}
	int active = finish_side(active_pid, deadline);
	int passive = passive_pid ? finish_side(passive_pid, deadline) : 0;
	enum verdict verdict = judge(test->cast, active, passive);

	if (verdict == SKIPPED && no_skips)
		verdict = FAILED;
	printf("%s %s (%llu ms)\n", words[verdict], test->name,
	       (unsigned long long)(now_us() - start) / 1000);
	if (verdict != PASSED)
		show_output(output, verdict);
	if (verdict == FAILED) {
		show_status("active", active);
		show_status("passive", passive);
	}
	fflush(stdout);
	close(output);
	return verdict;
}

static int parse_number(const char *option, const char *text, long least, long most)
{
	char *end;
	long number = strtol(text, &end, 10);

	if (end == text || *end || number < least || number > most) {
		fprintf(stderr, "%s is '%s'; it takes %ld to %ld\n", option, text, least, most);
		exit(2);
	}
	return (int)number;
}

/* Gives the argument of --side, with which the runner starts itself through a prefix. */
static char *parse_options(void)
{
	static const struct option known[] = {
		{ "list", no_argument, NULL, 'l' },
		{ "except", required_argument, NULL, 'x' },
		{ "device", required_argument, NULL, 'd' },
		{ "gid", required_argument, NULL, 'g' },
		{ "patience", required_argument, NULL, 't' },
		{ "no-skips", no_argument, NULL, 'n' },
		{ "active-prefix", required_argument, NULL, 'a' },
		{ "passive-prefix", required_argument, NULL, 'p' },
		{ "side", required_argument, NULL, 's' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	char *side_to_play = NULL;
	int letter;

	while ((letter = getopt_long(argument_count, arguments, "", known, NULL)) != -1) {
		switch (letter) {
		case 'l':
			list_only = true;
			break;
		case 'x':
			CHECK(exception_count < MAX_CASES);
			exceptions[exception_count++] = optarg;
			break;
		case 'd':
			options.device = optarg;
			break;
		case 'g':
			options.gid_index = parse_number("--gid", optarg, 0, 255);
			break;
		case 't':
			options.patience = (unsigned)parse_number("--patience", optarg, 1, 86400);
			break;
		case 'n':
			no_skips = true;
			break;
		case 'a':
		case 'p':
			prefixes[letter == 'a'] = optarg;
			break;
		case 's':
			side_to_play = optarg;
			break;
		default:
			fprintf(letter == 'h' ? stdout : stderr, usage, arguments[0]);
			exit(letter == 'h' ? 0 : 2);
		}
	}
	return side_to_play;
}

static _Noreturn void play_given_side(char *fields)
{
	int numbers[3];

	for (size_t i = 0; i < COUNT(numbers); i++) {
		CHECK(fields);
		numbers[i] = parse_number("--side", strsep(&fields, ","), -1, INT32_MAX);
	}
	CHECK((size_t)numbers[0] < case_count);
	play_side(cases[numbers[0]], numbers[1], numbers[2]);
}

static bool names_a_case(const char *start)
{
	for (size_t i = 0; i < case_count; i++)
		if (starts_with_any(cases[i]->name, &start, 1))
			return true;
	return false;
}

int main(int argc, char **argv)
{
	unsigned totals[3] = { 0 };

	arguments = argv;
	argument_count = argc;
	char *side_to_play = parse_options();
	const char *const *wanted = (const char *const *)&argv[optind];
	size_t wanted_count = (size_t)(argc - optind);

	if (side_to_play)
		play_given_side(side_to_play);
	for (size_t i = 0; i < wanted_count; i++) {
		if (!names_a_case(wanted[i])) {
			fprintf(stderr, "no case starts with '%s'; try --list\n", wanted[i]);
			return 2;
		}
	}
	/* rdma-core loads its providers here: once, instead of in every side. */
	struct ibv_device **devices = list_only ? NULL : ibv_get_device_list(NULL);

	if (devices)
		ibv_free_device_list(devices);
	for (size_t i = 0; i < case_count; i++) {
		if ((wanted_count && !starts_with_any(cases[i]->name, wanted, wanted_count)) ||
		    starts_with_any(cases[i]->name, exceptions, exception_count))
			continue;
		if (list_only)
			puts(cases[i]->name);
		else
			totals[run_case(i)]++;
	}
	if (!list_only)
		printf("%u passed, %u failed, %u skipped\n", totals[PASSED], totals[FAILED],
		       totals[SKIPPED]);
	return totals[FAILED] ? 1 : 0;
}
