#include "cli/survey.h"

#include "base/proc.h"
#include "base/timer.h"
#include "cli/environment.h"
#include "cli/flags.h"
#include "link/question.h"
#include "observe/meters_tcp.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

bool anyv_survey_parse(const struct anyv_command *command, char **arguments)
{
	char **kept = arguments;
	struct rlimit files;
	bool own = false;

	while (*arguments) {
		struct anyv_given given;

		if (!anyv_starts_with_dash(*arguments)) {
			*kept++ = *arguments++;
		} else if (anyv_cli_is(*arguments, "--")) {
			arguments++;
		} else {
			given = anyv_take_flag(command, arguments);
			if (given.setting)
				anyv_set_variable(given.setting->variable, given.value);
			own |= !given.setting;
			arguments += given.length;
		}
	}
	*kept = NULL;
	/* Each process takes two descriptors. */
	if (!getrlimit(RLIMIT_NOFILE, &files))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){ files.rlim_max, files.rlim_max });
	return own;
}

/* False if the slot holds no process. */
static bool ask(struct anyv_question *question, const struct anyv_onlooker *fabric, unsigned slot,
		enum anyv_control_type request, const char *rules)
{
	int error = anyv_question_put(question, fabric, slot, request, rules);

	if (error == -EPROTO)
		anyv_cli_fail(
			"the fabric %s is in use with format %u, and this anyverbs has format %u",
			anyv_settings()->fabric, fabric->table->presence[slot].version,
			ANYV_FABRIC_VERSION);
	if (error && error != -ESRCH)
		anyv_cli_fail("cannot ask process %d: %s", question->pid, strerror(-error));
	return !error;
}

/* JSON holds only UTF-8. */
static json_t *text_of(const char *bytes)
{
	json_t *text = json_string(bytes);
	char ascii[PATH_MAX];

	if (text)
		return text;
	snprintf(ascii, sizeof(ascii), "%s", bytes);
	for (char *c = ascii; *c; c++)
		if (*c & 0x80)
			*c = '?';
	return json_string(ascii);
}

/* NULL for a process that has ended meanwhile. */
static json_t *take_answer(struct anyv_question *question, const struct anyv_onlooker *fabric,
			   uint64_t deadline)
{
	json_t *answer = NULL, *process = NULL;
	FILE *file = anyv_question_await(question, deadline) ? fdopen(question->file, "r") : NULL;

	if (file) {
		rewind(file);
		answer = json_loadf(file, 0, NULL);
		fclose(file);
		question->file = -1;
	}
	if (answer ||
	    anyv_onlooker_member_at(fabric, anyv_member_slot(question->member)) == question->member)
		process = json_pack("{si so ss}", "pid", question->pid, "name",
				    text_of(question->name), "state",
				    answer		? "running"
				    : question->stopped ? "stopped"
							: "silent");
	json_object_update_new(process, answer);
	anyv_question_close(question);
	return process;
}

/* Processes of different containers may have one pid, and `top` needs them to keep their order. */
static int by_pid(const void *left, const void *right)
{
	const struct anyv_question *a = left, *b = right;

	return a->pid != b->pid ? a->pid - b->pid
				: (a->member > b->member) - (a->member < b->member);
}

json_t *anyv_survey(enum anyv_control_type request, const char *rules, uint64_t patience)
{
	static struct anyv_question questions[ANYV_SLOTS];
	json_t *processes = json_array();
	struct anyv_onlooker fabric;
	char why[PATH_MAX + 256];
	uint64_t deadline;
	size_t count = 0;

	if (anyv_onlooker_open(&fabric, why, sizeof(why)))
		anyv_cli_fail("%s", why);
	for (unsigned slot = 0; slot < ANYV_SLOTS; slot++)
		count += ask(&questions[count], &fabric, slot, request, rules);
	deadline = anyv_now() + patience;
	qsort(questions, count, sizeof(*questions), by_pid);
	for (size_t i = 0; i < count; i++)
		json_array_append_new(processes, take_answer(&questions[i], &fabric, deadline));
	anyv_onlooker_close(&fabric);
	return processes;
}

/* From triples of group, label and value. */
static json_t *add_up_meters(const json_t *triples)
{
	json_t *groups = json_object(), *triple;
	size_t i;

	json_array_foreach (triples, i, triple) {
		const char *name, *label;
		json_int_t value;
		json_t *group;

		if (json_unpack(triple, "[ssI]", &name, &label, &value))
			continue;
		if (!json_object_get(groups, name))
			json_object_set_new(groups, name, json_object());
		group = json_object_get(groups, name);
		json_object_set_new(
			group, label,
			json_integer(value + json_integer_value(json_object_get(group, label))));
	}
	return groups;
}

static json_int_t pid_of(const json_t *process)
{
	return json_integer_value(json_object_get(process, "pid"));
}

/* Takes it from `members`, since containers may have one pid and name; or else lists it with
 * nothing in its queues. `seen_as` is its pid in our namespace. */
static json_t *process_of(json_t *processes, json_t *members, const struct anyv_tcp_meters *meters,
			  pid_t seen_as)
{
	json_t *name = text_of(meters->name), *process;
	size_t i;

	json_array_foreach (members, i, process) {
		if (pid_of(process) == meters->pid &&
		    json_equal(name, json_object_get(process, "name"))) {
			json_decref(name);
			json_array_remove(members, i);
			return process;
		}
	}
	json_array_foreach (processes, i, process)
		if (pid_of(process) > meters->pid)
			break;
	process = json_pack(
		"{sI so ss ss sI si si si si si si si s[]}", "pid", (json_int_t)meters->pid, "name",
		name, "state",
		anyv_proc_thread_state(-1, seen_as) == ANYV_THREAD_STOPPED ? "stopped" : "running",
		"port", "active", "time_ns", (json_int_t)anyv_now(), "sends", 0, "send_bytes", 0,
		"rnrs", 0, "retransmits", 0, "errors", 0, "recvs", 0, "recv_bytes", 0, "meters");
	json_array_insert_new(processes, i, process);
	return process;
}

static void add_moved_tcp(json_t *processes)
{
	char path[PATH_MAX + sizeof(ANYV_TCP_METERS_FILE) + 1];
	struct anyv_tcp_meters meters;
	json_t *members;
	int fd;

	snprintf(path, sizeof(path), "%s/" ANYV_TCP_METERS_FILE, anyv_settings()->fabric);
	if ((fd = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC)) < 0)
		return;
	members = json_copy(processes);
	for (off_t offset = 0; read(fd, &meters, sizeof(meters)) == sizeof(meters);
	     offset += (off_t)sizeof(meters)) {
		struct flock lock = anyv_tcp_meters_lock(offset);
		json_t *triples;

		if (!meters.connections || fcntl(fd, F_GETLK, &lock) || lock.l_type == F_UNLCK)
			continue;
		meters.name[sizeof(meters.name) - 1] = '\0';
		triples = json_pack("[[ssI] [ssI] [ssI]]", "sdp", "connections",
				    (json_int_t)meters.connections, "sdp", "bytes_sent",
				    (json_int_t)meters.bytes_sent, "sdp", "bytes_received",
				    (json_int_t)meters.bytes_received);
		json_array_extend(
			json_object_get(process_of(processes, members, &meters, lock.l_pid),
					"meters"),
			triples);
		json_decref(triples);
	}
	json_decref(members);
	close(fd);
}

json_t *anyv_survey_report(uint64_t patience)
{
	json_t *processes = anyv_survey(ANYV_REPORT, NULL, patience), *process;
	size_t i;

	add_moved_tcp(processes);
	json_array_foreach (processes, i, process) {
		json_object_set_new(process, "meters",
				    add_up_meters(json_object_get(process, "meters")));
		/* Scripts can walk these in every process. */
		json_object_update_missing_new(
			process, json_pack("{s[] s[] s[] s[]}", "qps", "cqs", "faults", "hangs"));
	}
	return json_pack("{so so}", "fabric", text_of(anyv_settings()->fabric), "processes",
			 processes);
}
