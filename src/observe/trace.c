#include "observe/trace.h"

#include "observe/log.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* Whether the call writes the argument, rather than reads it. */
static bool is_output(const struct anyv_call *call, enum anyv_type type)
{
	switch (type) {
	case ANYV_TYPE_PORT_ATTR:
	case ANYV_TYPE_GID_OUT:
	case ANYV_TYPE_CM_EVENT_OUT:
	case ANYV_TYPE_ID_OUT:
	case ANYV_TYPE_CQ_OUT:
	case ANYV_TYPE_INT_OUT:
		return true;
	case ANYV_TYPE_WC:
		return call->id == ANYV_CALL_ibv_poll_cq;
	case ANYV_TYPE_ASYNC_EVENT:
		return call->id == ANYV_CALL_ibv_get_async_event;
	case ANYV_TYPE_AH_ATTR:
		return call->id == ANYV_CALL_ibv_init_ah_from_wc;
	default:
		return type > ANYV_TYPE_QP_EX &&
		       (call->id == ANYV_CALL_ibv_query_qp || call->id == ANYV_CALL_ibv_query_srq ||
			call->id == ANYV_CALL_rdma_init_qp_attr);
	}
}

static int attribute_mask(const struct anyv_call *call)
{
	return call->id == ANYV_CALL_rdma_init_qp_attr ? *(int *)anyv_argument(call, 2)
						       : (int)call->arguments[2].bits;
}

static void print_argument(FILE *out, const struct anyv_call *call, unsigned index,
			   const char *name)
{
	const struct anyv_value *argument = &call->arguments[index];
	const void *pointer = anyv_argument(call, index);

	fprintf(out, "%s=", name);
	if (argument->type == ANYV_TYPE_NUMBER) {
		anyv_trace_number(out, name, argument->bits);
	} else if (call->id == ANYV_CALL_ibv_poll_cq && argument->type == ANYV_TYPE_WC) {
		for (int64_t i = 0; i < call->result; i++) {
			fputs(i ? ", " : "[", out);
			anyv_trace_pointer(out, ANYV_TYPE_WC, (const struct ibv_wc *)pointer + i,
					   0);
		}
		fputc(']', out);
	} else {
		anyv_trace_pointer(out, argument->type, pointer,
				   argument->type == ANYV_TYPE_QP_ATTR ? attribute_mask(call) : 0);
	}
}

static void print_arguments(FILE *out, const struct anyv_call *call, bool outputs)
{
	const char *separator = outputs ? " -> " : "";
	char name[32];
	int length;

	for (unsigned index = 0, at = 0; sscanf(call->names + at, " %31[^,]%n", name, &length) == 1;
	     index++) {
		at += (unsigned)length + (call->names[at + (unsigned)length] == ',');
		if (is_output(call, call->arguments[index].type) != outputs)
			continue;
		fputs(separator, out);
		print_argument(out, call, index, name);
		separator = ", ";
	}
}

struct line {
	FILE *out;
	char *text;
	size_t length;
};

static bool begin_line(struct line *line)
{
	line->out = open_memstream(&line->text, &line->length);
	return line->out && fprintf(line->out, "anyverbs[%d]: ", getpid());
}

static void end_line(struct line *line)
{
	fputc('\n', line->out);
	if (!fclose(line->out))
		anyv_log_write(line->text, line->length);
	free(line->text);
}

/* Programs do come back to a CM channel that they have just destroyed. The answer is then moot. */
__attribute__((no_sanitize_address)) static bool may_sleep(const struct anyv_call *call)
{
	const void *first = anyv_argument(call, 0);
	int fd;

	if (call->id == ANYV_CALL_ibv_get_cq_event)
		fd = ((const struct ibv_comp_channel *)first)->fd;
	else if (call->id == ANYV_CALL_ibv_get_async_event)
		fd = ((const struct ibv_context *)first)->async_fd;
	else if (call->id == ANYV_CALL_rdma_get_cm_event && first)
		fd = ((const struct rdma_event_channel *)first)->fd;
	else
		return call->id == ANYV_CALL_rdma_get_request;
	return !(fcntl(fd, F_GETFL) & O_NONBLOCK);
}

void anyv_trace_begin(struct anyv_call *call)
{
	size_t length;
	FILE *out = open_memstream(&call->trace, &length);
	struct line line;

	if (!out)
		return;
	fprintf(out, "%s(", anyv_call_kinds[call->id].name);
	print_arguments(out, call, false);
	fputc(')', out);
	fclose(out);
	if (call->trace && may_sleep(call) && begin_line(&line)) {
		fprintf(line.out, "%s ...", call->trace);
		end_line(&line);
	}
}

static bool found_nothing(const struct anyv_call *call, int error)
{
	switch (call->id) {
	case ANYV_CALL_ibv_poll_cq:
	case ANYV_CALL_anyv_poll_packed:
		return !call->result;
	case ANYV_CALL_ibv_start_poll:
	case ANYV_CALL_ibv_next_poll:
		return call->result == ENOENT;
	case ANYV_CALL_ibv_get_cq_event:
	case ANYV_CALL_ibv_get_async_event:
	case ANYV_CALL_rdma_get_cm_event:
		return call->result && error == EAGAIN;
	default:
		return false;
	}
}

static void print_result(FILE *out, const struct anyv_call *call, int error)
{
	enum anyv_failure failure = anyv_call_kinds[call->id].failure;
	const char *name;

	if (failure == ANYV_GIVES_NOTHING)
		return;
	fputs(" = ", out);
	if (call->result_type == ANYV_TYPE_NUMBER)
		fprintf(out, "%" PRId64, call->result);
	else
		anyv_trace_pointer(out, call->result_type, anyv_pointer((uint64_t)call->result), 0);
	if (!anyv_call_failed(call)) {
		print_arguments(out, call, true);
		return;
	}
	if (failure == ANYV_GIVES_ERRNO || failure == ANYV_GIVES_NEGATED)
		error = abs((int)call->result);
	/* It may also give an error of getaddrinfo's, which is no errno. */
	else if (call->id == ANYV_CALL_rdma_getaddrinfo && call->result != -1)
		return;
	name = strerrorname_np(error);
	fprintf(out, " %s%s", name ? name : "E?", call->injected ? " (injected)" : "");
}

void anyv_trace_end(struct anyv_call *call, int error)
{
	struct line line;

	if ((call->refusal || !found_nothing(call, error)) && begin_line(&line)) {
		fputs(call->trace, line.out);
		print_result(line.out, call, error);
		end_line(&line);
	}
	free(call->trace);
}

void anyv_trace_aside(const char *label, enum anyv_type type, const void *value)
{
	struct line line;

	if (!begin_line(&line))
		return;
	fprintf(line.out, "  %s=", label);
	anyv_trace_pointer(line.out, type, value, 0);
	end_line(&line);
}
