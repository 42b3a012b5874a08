#include "observe/check/misuse.h"

#include "observe/check/shadow.h"

#include <stdarg.h>
#include <stdio.h>

static const struct {
	const char *name, *advice;
	bool may_survive; /* on Linux */
} misuses[] = {
	[ANYV_MISUSE_NULL] = { .name = "null-argument",
			       .advice =
				       "set that argument, and check the result of the call that made it" },
	[ANYV_MISUSE_FIELD] = { .name = "field-not-requested",
				.advice =
					"name the field in wc_flags when calling ibv_create_cq_ex" },
	[ANYV_MISUSE_OPERATION] = { .name = "operation-not-requested",
				    .advice =
					    "name the operation in send_ops_flags when calling ibv_create_qp_ex" },
	[ANYV_MISUSE_ACKNOWLEDGEMENT] = { .name = "events-overacknowledged",
					  .advice =
						  "acknowledge each event once, and only after the call that gets it has succeeded" },
	[ANYV_MISUSE_UNACKNOWLEDGED] = { .name = "events-unacknowledged",
					 .advice =
						 "call rdma_ack_cm_event first; a request counts against its listener",
					 .may_survive = true },
	[ANYV_MISUSE_NO_DEVICE] = { .name = "id-without-device",
				    .advice =
					    "bind the id to an address of the device, or first take its RDMA_CM_EVENT_ADDR_RESOLVED" },
	[ANYV_MISUSE_ENDLESS_WAIT] = { .name = "endless-wait",
				       .advice =
					       "leave the call out, or give the id an event channel" },
	[ANYV_MISUSE_TOO_EARLY] = { .name = "destroyed-too-early",
				    .advice =
					    "destroy the ids before their channel, and leave id->verbs and the default id->pd to librdmacm",
				    .may_survive = true },
};

/* A sweep looks for crashes and hangs, and this would have been one. */
static ANYV_COLD void tell_sweep(const char *name, const char *text)
{
	char line[512];

	(void)snprintf(line, sizeof(line), "anyverbs: error: %s: %s", name, text);
	anyv_tell_sweep(&(struct anyv_note){ .kind = ANYV_NOTE_ERROR, .text = line });
}

void anyv_misuse(enum anyv_misuse_kind kind, const char *format, ...)
{
	int saved_errno = errno;
	va_list arguments;
	char text[256];

	va_start(arguments, format);
	(void)vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	if (anyv_checking) {
		anyv_check_lock();
		anyv_report(&(struct anyv_finding){ true,
						    misuses[kind].name,
						    misuses[kind].advice,
						    { { "noticed", anyv_stack_here() } } },
			    "%s", text);
		anyv_check_unlock();
	} else {
		anyv_explain_cause(format, "%s", text);
		if (anyv_is_swept() && !misuses[kind].may_survive)
			tell_sweep(misuses[kind].name, text);
	}
	errno = saved_errno;
}
