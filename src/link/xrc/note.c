#include "link/xrc/note.h"

#include "link/relay.h"
#include "link/xrc/delegation.h"
#include "link/xrc/handles.h"
#include "link/xrc/shadow.h"

int anyv_note_send(anyv_member to, const struct anyv_xrc_note *note, const void *payload,
		   uint32_t length)
{
	struct anyv_packet packet = { .opcode = ANYV_UD | ANYV_SEND_ONLY,
				      .dest_qpn = ANYV_NOTE_QPN,
				      .length = (uint32_t)sizeof(*note) + length };
	static char bytes[sizeof(*note) + ANYV_MAX_PAYLOAD]; /* under the loop lock */

	if (length > ANYV_MAX_PAYLOAD)
		return -EMSGSIZE;
	memcpy(bytes, note, sizeof(*note));
	if (length)
		memcpy(bytes + sizeof(*note), payload, length);
	return anyv_relay_local(to, &packet, bytes);
}

void anyv_note_received(anyv_member from, const void *bytes, uint32_t length)
{
	const char *payload = (const char *)bytes + sizeof(struct anyv_xrc_note);
	struct anyv_xrc_note note;

	if (length < sizeof(note))
		return;
	memcpy(&note, bytes, sizeof(note));
	length -= (uint32_t)sizeof(note);
	if ((note.kind == ANYV_NOTE_REQUEST || note.kind == ANYV_NOTE_REPLY) &&
	    note.request.packet.length != length)
		return;
	if (note.kind <= ANYV_NOTE_RECALL)
		anyv_shadow_hear(from, &note, payload);
	else if (note.kind <= ANYV_NOTE_REPORT)
		anyv_delegation_hear(from, &note, payload);
	else
		anyv_handles_hear(from, &note,
				  length == sizeof(struct ibv_qp_attr) ? payload : NULL);
}

struct anyv_sequence anyv_sequence_of(const struct anyv_qp *qp)
{
	const struct anyv_responder *responder = &qp->transport->responder;

	return (struct anyv_sequence){ (uint32_t)anyv_load(&qp->shared->expected), responder->msn,
				       responder->awaiting_resend };
}

void anyv_sequence_adopt(struct anyv_qp *qp, const struct anyv_sequence *sequence)
{
	anyv_store(&qp->shared->expected, anyv_psn_word(qp->epoch, sequence->expected));
	qp->transport->responder.msn = sequence->msn;
	qp->transport->responder.awaiting_resend = sequence->awaiting_resend;
}
