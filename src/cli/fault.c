/* anyverbs fault */
#include "base/timer.h"
#include "cli/survey.h"
#include "observe/rule.h"

#include <stdlib.h>

#define PATIENCE (5 * ANYV_SECOND)

static char *read_rules(char **arguments)
{
	static struct anyv_rule_list rules;
	char *text;

	for (; *arguments; arguments++)
		if (!anyv_rule_list_parse(&rules, *arguments))
			anyv_cli_fail("%s", rules.error);
	if (!rules.count)
		anyv_cli_fail("no rule; try `anyverbs fault event=port-down,for=2s`");
	text = anyv_rule_list_text(&rules);
	if (!text)
		anyv_cli_fail("out of memory");
	return text;
}

static noreturn void fault(const struct anyv_command *command, char **arguments)
{
	bool clears = anyv_survey_parse(command, arguments), failed = false;
	unsigned reached = 0, waiting = 0;
	json_t *processes, *process;
	char *rules;
	size_t i;

	if (clears && *arguments)
		anyv_cli_fail("--clear removes all rules, and takes none");
	rules = clears ? NULL : read_rules(arguments);
	processes = anyv_survey(clears ? ANYV_CLEAR : ANYV_INJECT, rules, PATIENCE);
	json_array_foreach (processes, i, process) {
		const json_t *answer = json_object_get(process, "taken");
		json_int_t taken = json_integer_value(answer),
			   pid = json_integer_value(json_object_get(process, "pid"));

		if (!answer)
			anyv_cli_warn("process %lld is %s; this takes effect there when it goes on",
				      pid, json_string_value(json_object_get(process, "state")));
		else if (taken == -ENOSPC)
			anyv_cli_warn(
				"process %lld took no rule: it may have %d; --clear removes them",
				pid, ANYV_MAX_RULES);
		else if (taken < 0)
			anyv_cli_warn("process %lld took no rule: %s", pid, strerror((int)-taken));
		waiting += !answer;
		reached += taken > 0;
		failed |= taken < 0;
	}
	json_decref(processes);
	free(rules);
	if (!clears && !reached && !waiting && !failed)
		anyv_cli_exit(EXIT_FAILURE,
			      i ? "no process of the fabric %s matches; `anyverbs ps` lists them"
				: "no process is using the fabric %s",
			      anyv_settings()->fabric);
	printf("%s %u process%s\n", clears ? "Cleared the rules of" : "Injected into", reached,
	       reached == 1 ? "" : "es");
	if (failed)
		exit(EXIT_FAILURE);
	anyv_cli_finish();
}

const struct anyv_command anyv_fault_command = {
	.name = "fault",
	.usage = "[--fabric DIR] RULE... | --clear",
	.summary = "Inject faults into the programs that are running",
	.own = { "clear", NULL, "Remove all rules, those of the launch too" },
	.only_fabric = true,
	.run = fault,
};
