#include "transport/linger.h"

#include "base/adapter.h"
#include "fabric/table.h"
#include "observe/check/check.h"
#include "observe/check/draw.h"
#include "transport/roles.h"

#include <stdlib.h>

#define SHORT_PAUSE (100 * ANYV_US)
#define LONG_PAUSE (2 * ANYV_MS) /* for a thread that shares its core to have a look */
#define LONGEST_WRITE (4U << 20)
#define FIRST_MESSAGES 1024 /* after these, a QP lingers seldom and briefly */

/* A WRITE or an atomic that has yet to take its full effect. */
struct anyv_withheld {
	bool has_arrived; /* all of it */
	struct anyv_packet last;
	struct ibv_sge range;
	uint32_t left;			/* a WRITE's first bytes, which have not been placed */
	struct anyv_resource *resource; /* an atomic's; NULL for a WRITE */
	uint64_t loaded;
	unsigned atomics; /* the fabric's count when the word was loaded */
	char bytes[];
};

/* Many programs count on neither of these happening, so they need a profile. */
static bool places_out_of_order(const struct anyv_qp *qp)
{
	return anyv_adapter_name() && !qp->domain &&
	       !anyv_adapter_of(qp->verbs.context)->of[ANYV_LIMIT_DATA_IN_ORDER];
}

static bool loses_stores(void)
{
	return anyv_adapter_name() && anyv_adapter_atomic_cap() == IBV_ATOMIC_HCA;
}

bool anyv_linger_needs_packets(void)
{
	return anyv_load(&anyv_devices()->own.places_in_order) ||
	       (anyv_checking &&
		(loses_stores() || (anyv_adapter_name() && !anyv_adapter_data_in_order())));
}

/* For the message being served; 0 for none. An XRC QP's messages move between processes. */
static uint64_t choose_pause(const struct anyv_qp *qp)
{
	uint32_t msn = qp->transport->responder.msn;
	uint64_t choice = anyv_draw(qp->transport->stream, msn);

	if (qp->domain || choice % (msn < FIRST_MESSAGES ? 2 : 8))
		return 0;
	return msn < FIRST_MESSAGES && choice % 16 == 0 ? LONG_PAUSE : SHORT_PAUSE;
}

/* A pause that has begun is not made longer, so a stream of requests is still answered. */
static void begin_pause(struct anyv_qp *qp, uint64_t pause)
{
	struct anyv_responder *responder = &qp->transport->responder;

	if (!responder->silent_until)
		responder->silent_until = anyv_now() + pause;
	anyv_up.reply_soon(qp);
}

void anyv_linger_read(struct anyv_qp *qp)
{
	uint64_t pause = choose_pause(qp);

	if (pause)
		begin_pause(qp, pause);
}

/* The bytes before the last word. No aligned word is torn. */
static uint32_t body_length(const struct ibv_sge *range)
{
	uint64_t tail = sizeof(uint64_t) + (range->addr + range->length) % sizeof(uint64_t);

	return range->length > tail ? range->length - (uint32_t)tail : 0;
}

static void forget(struct anyv_responder *responder)
{
	free(responder->withheld);
	responder->withheld = NULL;
}

/* The key may have gone since the request was admitted. */
static enum anyv_cause reach(const struct anyv_qp *qp, const struct ibv_sge *range, unsigned needed,
			     struct anyv_span *span)
{
	struct anyv_access access = { anyv_own_arena(), qp->pd, qp->verbs.qp_num,
				      ANYV_KEY_VALID | needed };

	return anyv_span_resolve(span, &access, range);
}

static enum anyv_cause place(struct anyv_qp *qp, const struct anyv_withheld *write, uint32_t from,
			     uint32_t to)
{
	struct ibv_sge part = { write->range.addr + from, to - from, write->range.lkey };
	struct anyv_spans target = { .count = 1 };
	enum anyv_cause cause = reach(qp, &part, IBV_ACCESS_REMOTE_WRITE, target.at);

	/* The first bytes go last. */
	if (!cause && !from)
		anyv_responder_put_by(qp, ANYV_ACKNOWLEDGE, write->last.psn);
	return cause ? cause : anyv_spans_scatter(&target, write->bytes + from, true);
}

bool anyv_linger_write(struct anyv_qp *qp, const struct anyv_packet *packet, const void *payload)
{
	struct anyv_responder *responder = &qp->transport->responder;
	const struct ibv_sge *range = &responder->write;
	uint32_t traits = anyv_opcode_traits(packet->opcode);
	struct anyv_withheld *write;

	if (traits & ANYV_STARTS) {
		forget(responder);
		if (places_out_of_order(qp) && body_length(range) &&
		    range->length <= LONGEST_WRITE && choose_pause(qp))
			responder->withheld = calloc(1, sizeof(*write) + range->length);
	}
	write = responder->withheld;
	if (!write)
		return false;
	memcpy(write->bytes + responder->offset, payload, packet->length);
	if (!(traits & ANYV_ENDS))
		return true;
	write->range = *range;
	write->has_arrived = true;
	write->last = *packet;
	write->left = range->length;
	if (!place(qp, write, body_length(range), range->length))
		write->left = body_length(range);
	begin_pause(qp, choose_pause(qp));
	return true;
}

struct lingering_atomic {
	struct anyv_qp *qp;
	const struct anyv_packet *packet;
	const struct anyv_withheld *early;
	uint64_t *answer;
};

/* `early` is taken for the word's value, so what the CPU has stored since is lost. What another
 * atomic has stored must not be, and processes may share the word; so the fabric counts atomics,
 * and `early` holds only if no other has begun. */
static ANYV_SHIELDED void store_result(_Atomic uint64_t *word, void *context)
{
	const struct lingering_atomic *atomic = context;
	const struct anyv_packet *packet = atomic->packet;
	const struct anyv_withheld *early = atomic->early;
	uint64_t found = atomic_load(word), answer, result;

	do {
		answer = early && atomic_load(&anyv_fabric_table()->atomics_begun) ==
						 early->atomics + 1
				 ? early->loaded
				 : found;
		result = anyv_atomic_result(packet->opcode & ANYV_OPERATION_MASK, answer,
					    packet->operand, packet->compare);
		anyv_store(&atomic->qp->shared->parting_value, answer);
		anyv_responder_put_by(atomic->qp, ANYV_ATOMIC_ACKNOWLEDGE, packet->psn);
	} while (result != answer && !atomic_compare_exchange_strong(word, &found, result));
	*atomic->answer = answer;
}

static ANYV_SHIELDED void load_word(_Atomic uint64_t *word, void *value)
{
	*(uint64_t *)value = atomic_load(word);
}

static enum anyv_cause apply_atomic(struct anyv_qp *qp, const struct anyv_packet *packet,
				    struct anyv_resource *resource, const struct anyv_span *word,
				    const struct anyv_withheld *early)
{
	struct lingering_atomic atomic = { qp, packet, early, &resource->address };
	enum anyv_cause cause;

	atomic_fetch_add(&anyv_fabric_table()->atomics_begun, 1);
	cause = anyv_span_operate(word, store_result, &atomic);
	atomic_fetch_add(&anyv_fabric_table()->atomics_ended, 1);
	return cause;
}

bool anyv_linger_takes_atomic(const struct anyv_packet *packet)
{
	return loses_stores() && (packet->opcode & ANYV_OPERATION_MASK) != ANYV_ATOMIC_WRITE;
}

enum anyv_cause anyv_linger_atomic(struct anyv_qp *qp, const struct anyv_packet *packet,
				   struct anyv_resource *resource, const struct anyv_span *word)
{
	struct anyv_responder *responder = &qp->transport->responder;
	struct anyv_table *table = anyv_fabric_table();
	uint64_t pause = choose_pause(qp), loaded;
	unsigned ended = atomic_load(&table->atomics_ended);

	forget(responder);
	if (!pause || atomic_load(&table->atomics_begun) != ended ||
	    anyv_span_operate(word, load_word, &loaded) ||
	    !(responder->withheld = malloc(sizeof(*responder->withheld))))
		return apply_atomic(qp, packet, resource, word, NULL);
	*responder->withheld = (struct anyv_withheld){
		.has_arrived = true,
		.last = *packet,
		.range = { packet->address, sizeof(uint64_t), packet->rkey },
		.resource = resource,
		.loaded = loaded,
		.atomics = ended,
	};
	begin_pause(qp, pause);
	return ANYV_FINE;
}

static enum anyv_cause finish_atomic(struct anyv_qp *qp, const struct anyv_withheld *atomic)
{
	struct anyv_span word;
	enum anyv_cause cause = reach(qp, &atomic->range, IBV_ACCESS_REMOTE_ATOMIC, &word);

	if (cause || (cause = apply_atomic(qp, &atomic->last, atomic->resource, &word, atomic)))
		atomic->resource->pending = false;
	return cause;
}

bool anyv_linger_finish(struct anyv_qp *qp)
{
	struct anyv_responder *responder = &qp->transport->responder;
	struct anyv_withheld *withheld = responder->withheld;
	enum anyv_cause cause = ANYV_FINE;

	if (!withheld || !withheld->has_arrived)
		return true;
	responder->withheld = NULL;
	/* A QP in error touches no more memory, so the request is never answered. */
	if (!anyv_qp_receives(qp))
		responder->ack_due = false;
	else if (withheld->resource)
		cause = finish_atomic(qp, withheld);
	else
		cause = place(qp, withheld, 0, withheld->left);
	if (cause)
		anyv_responder_refuse(qp, withheld->last.psn, ANYV_NAK_ACCESS, cause);
	free(withheld);
	return !cause && anyv_qp_receives(qp);
}

bool anyv_linger_is_over(struct anyv_qp *qp)
{
	struct anyv_responder *responder = &qp->transport->responder;

	if (anyv_qp_receives(qp) && anyv_now() < responder->silent_until)
		return false;
	responder->silent_until = 0;
	anyv_linger_finish(qp);
	return true;
}
