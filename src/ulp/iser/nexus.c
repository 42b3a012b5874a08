#include "ulp/iser/nexus.h"

#include <stdarg.h>
#include <stdio.h>

enum function {
	ABORT_TASK = 1,
	ABORT_TASK_SET = 2,
	CLEAR_TASK_SET = 4,
	UNIT_RESET = 5,
	WARM_RESET = 6,
	COLD_RESET = 7,
};

enum { FUNCTION_COMPLETE, NO_SUCH_TASK };

const struct anyv_bridge_protocol anyv_bridge_iser = {
	.name = "iser",
	.tcp_port = 3260,
	.rdma_port = 3260,
	.rdma_server = &anyv_iser_target,
	.rdma_client = &anyv_iser_initiator,
};

bool anyv_nexus_refuse(struct anyv_nexus *nexus, bool from_client, const char *format, ...)
{
	char reason[200];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(reason, sizeof(reason), format, arguments);
	va_end(arguments);
	anyv_session_fail(&nexus->session, "a bad iSCSI PDU from the %s: %s",
			  from_client ? "client" : "server", reason);
	return false;
}

/* SNACK is left out: it needs an error recovery level above 0. */
static bool may_send(bool client, enum anyv_iscsi_opcode opcode)
{
	if (client)
		return opcode <= ANYV_ISCSI_LOGOUT;
	return (opcode >= ANYV_ISCSI_NOP_IN && opcode <= ANYV_ISCSI_LOGOUT_RESPONSE) ||
	       opcode == ANYV_ISCSI_R2T || opcode == ANYV_ISCSI_ASYNC ||
	       opcode == ANYV_ISCSI_REJECT;
}

static bool is_login(const struct anyv_pdu *pdu)
{
	return anyv_pdu_opcode(pdu) == ANYV_ISCSI_LOGIN ||
	       anyv_pdu_opcode(pdu) == ANYV_ISCSI_LOGIN_RESPONSE;
}

static bool has_keys(const struct anyv_pdu *pdu)
{
	return is_login(pdu) || anyv_pdu_opcode(pdu) == ANYV_ISCSI_TEXT ||
	       anyv_pdu_opcode(pdu) == ANYV_ISCSI_TEXT_RESPONSE;
}

bool anyv_nexus_check_header(struct anyv_nexus *nexus, bool from_client, const struct anyv_pdu *pdu,
			     uint32_t most)
{
	enum anyv_iscsi_opcode opcode = anyv_pdu_opcode(pdu);

	if (!may_send(from_client, opcode))
		return anyv_nexus_refuse(nexus, from_client, "opcode 0x%02x is not one of its own",
					 opcode);
	if (is_login(pdu) == nexus->keys.logged_in)
		return anyv_nexus_refuse(nexus, from_client,
					 "opcode 0x%02x comes %s the login ends", opcode,
					 nexus->keys.logged_in ? "after" : "before");
	if (has_keys(pdu))
		most = ANYV_ISER_INLINE;
	if (anyv_pdu_length(pdu) > most)
		return anyv_nexus_refuse(nexus, from_client,
					 "opcode 0x%02x has %u bytes of data, and may have %u",
					 opcode, anyv_pdu_length(pdu), most);
	return true;
}

bool anyv_nexus_check_message(struct anyv_nexus *nexus, const struct anyv_buffer *buffer)
{
	const struct anyv_iser_message *message = anyv_iser_message_in(buffer);
	bool from_client = nexus->keys.serves_rdma;
	size_t needed = sizeof(*message);

	if (buffer->length >= needed)
		needed += 4U * message->pdu.header_words + anyv_pdu_length(&message->pdu);
	if (buffer->length < needed)
		return anyv_nexus_refuse(nexus, from_client,
					 "its SEND has %u bytes, and its headers call for %zu",
					 buffer->length, needed);
	if ((message->iser.flags & ANYV_ISER_KIND) != ANYV_ISER_CONTROL)
		return anyv_nexus_refuse(nexus, from_client,
					 "its iSER header starts with 0x%02x; expected 0x1X",
					 message->iser.flags);
	return anyv_nexus_check_header(nexus, from_client, &message->pdu, ANYV_ISER_INLINE);
}

bool anyv_nexus_translate(struct anyv_nexus *nexus, bool from_client, struct anyv_pdu *pdu)
{
	if (has_keys(pdu) && anyv_iser_keys_edit(&nexus->keys, pdu))
		return anyv_nexus_refuse(nexus, from_client, "%s", nexus->keys.problem);
	return true;
}

void anyv_nexus_discard(struct anyv_nexus *nexus, struct anyv_buffer *buffer)
{
	anyv_session_receive(&nexus->session, &nexus->receives, buffer);
}

static void on_forwarded(struct anyv_output *output)
{
	struct anyv_buffer *buffer =
		ANYV_CONTAINER(output, struct anyv_iser_arrival, output)->buffer;

	anyv_nexus_discard(buffer->owner, buffer);
}

void anyv_nexus_forward(struct anyv_nexus *nexus, struct anyv_buffer *buffer)
{
	struct anyv_iser_arrival *arrival = &nexus->arrivals[buffer - nexus->receives.all];
	struct anyv_pdu *pdu = &anyv_iser_message_in(buffer)->pdu;
	uint32_t length = anyv_pdu_length(pdu);

	*arrival = (struct anyv_iser_arrival){
		.output = { arrival->parts, ANYV_COUNT(arrival->parts), .done = on_forwarded },
		.parts = { { pdu, anyv_pdu_header_size(pdu) + length }, anyv_pdu_padding(length) },
		.buffer = buffer,
	};
	anyv_session_write(&nexus->session, &arrival->output);
}

static void on_received(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_nexus *nexus = buffer->owner;

	if (!anyv_session_received(&nexus->session, wc))
		return;
	buffer->length = wc->byte_len;
	nexus->arrived(nexus, buffer);
}

int anyv_nexus_prepare(struct anyv_nexus *nexus, bool serves_rdma, struct rdma_conn_param *param)
{
	struct anyv_session *session = &nexus->session;
	int error = anyv_buffers_open(&nexus->receives, session->conn.pd, ANYV_ISER_RECEIVES,
				      ANYV_ISER_HEADERS + ANYV_ISER_INLINE, 0, nexus, on_received);

	anyv_iser_keys_init(&nexus->keys, serves_rdma, session->local);
	param->private_data = nexus->private_data;
	param->private_data_len = sizeof(nexus->private_data);
	return error ? error : anyv_buffers_receive_all(&nexus->receives, session->conn.queue);
}

static size_t bucket_of(uint32_t tag)
{
	return (tag ^ tag >> 8 ^ tag >> 16 ^ tag >> 24) % ANYV_ISER_BUCKETS;
}

struct anyv_iser_task *anyv_nexus_find(const struct anyv_nexus *nexus, uint32_t tag)
{
	anyv_list_for_each (node, &nexus->buckets[bucket_of(tag)]) {
		struct anyv_iser_task *task = ANYV_CONTAINER(node, struct anyv_iser_task, by_tag);

		if (task->request.task_tag == tag)
			return task;
	}
	return NULL;
}

bool anyv_nexus_open(struct anyv_nexus *nexus, struct anyv_iser_task *task,
		     const struct anyv_pdu *request)
{
	if (request->task_tag == ANYV_ISCSI_NO_TAG || anyv_nexus_find(nexus, request->task_tag))
		return anyv_nexus_refuse(nexus, true, "task tag 0x%x is reserved or in flight",
					 be32toh(request->task_tag));
	if (!anyv_session_begin(&nexus->session))
		return false;
	*task = (struct anyv_iser_task){ .request = *request };
	anyv_list_append(&nexus->tasks, &task->by_age);
	anyv_list_append(&nexus->buckets[bucket_of(request->task_tag)], &task->by_tag);
	return true;
}

static void retire(struct anyv_nexus *nexus, struct anyv_iser_task *task)
{
	anyv_list_remove(&nexus->tasks, &task->by_age);
	anyv_list_remove(&nexus->buckets[bucket_of(task->request.task_tag)], &task->by_tag);
	anyv_session_finish(&nexus->session);
	nexus->retired(nexus, task);
}

static bool aborts(const struct anyv_pdu *manage, uint8_t response, const struct anyv_pdu *command)
{
	switch ((enum function)(manage->flags & ~ANYV_ISCSI_FINAL)) {
	case ABORT_TASK:
		return response <= NO_SUCH_TASK && command->task_tag == manage->referenced_tag;
	case ABORT_TASK_SET:
	case CLEAR_TASK_SET:
	case UNIT_RESET:
		return response == FUNCTION_COMPLETE &&
		       !memcmp(command->lun, manage->lun, sizeof(manage->lun));
	case WARM_RESET:
	case COLD_RESET:
		return response == FUNCTION_COMPLETE;
	}
	return false;
}

/* An aborted command gets no answer of its own. */
static void retire_aborted(struct anyv_nexus *nexus, struct anyv_iser_task *manage,
			   uint8_t response)
{
	anyv_list_for_each (node, &nexus->tasks) {
		struct anyv_iser_task *task = ANYV_CONTAINER(node, struct anyv_iser_task, by_age);

		if (task == manage)
			return;
		if (anyv_pdu_opcode(&task->request) == ANYV_ISCSI_COMMAND &&
		    aborts(&manage->request, response, &task->request))
			retire(nexus, task);
	}
}

void anyv_nexus_conclude(struct anyv_nexus *nexus, struct anyv_pdu *answer)
{
	enum anyv_iscsi_opcode opcode = anyv_pdu_opcode(answer);
	struct anyv_iser_task *task;

	if (opcode == ANYV_ISCSI_LOGOUT_RESPONSE ||
	    (opcode == ANYV_ISCSI_LOGIN_RESPONSE && answer->login_status[0]))
		nexus->session.farewell = true;
	task = anyv_nexus_find(nexus, anyv_pdu_subject(answer)->task_tag);
	if (!task)
		return;
	if (opcode == ANYV_ISCSI_MANAGE_RESPONSE)
		retire_aborted(nexus, task, answer->response);
	retire(nexus, task);
}
