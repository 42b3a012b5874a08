#include "ulp/iser/keys.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { OPERATIONAL_STAGE = 1, FULL_FEATURE_PHASE = 3 };
enum { LEAST_LENGTH = 512, MOST_LENGTH = (1 << 24) - 1 };

#define malformed(keys, ...) \
	(snprintf((keys)->problem, sizeof((keys)->problem), __VA_ARGS__), -EPROTO)
#define FIELD(name) offsetof(struct anyv_iser_keys, name)

enum key_index { RDMA_EXTENSIONS, INITIATOR_TAKES, TARGET_TAKES, SEGMENT };

static const struct key {
	const char *name;
	size_t field;	    /* where the value is kept, unless 0 */
	uint32_t initial;   /* 0 or 1 makes it a Boolean */
	uint32_t most;	    /* the client's offer is lowered to it, unless 0 */
	const char *forced; /* replaces the client's offer */
	bool local;	    /* it belongs to one transport, and is not passed on */
} table[] = {
	[RDMA_EXTENSIONS] = { "RDMAExtensions", FIELD(rdma_extensions), 1, .local = true },
	[INITIATOR_TAKES] = { "InitiatorRecvDataSegmentLength", FIELD(initiator_takes),
			      ANYV_ISER_INLINE, ANYV_ISER_INLINE, .local = true },
	[TARGET_TAKES] = { "TargetRecvDataSegmentLength", FIELD(target_takes), ANYV_ISER_INLINE,
			   ANYV_ISER_INLINE, .local = true },
	[SEGMENT] = { "MaxRecvDataSegmentLength", FIELD(tcp_segment), 8192, .local = true },
	/* RFC 7145's default is No, but Linux and tgt act on Yes and never say so. */
	{ "TaggedBufferForSolicitedDataOnly", FIELD(solicited_only), 1, .local = true },
	{ "MaxOutstandingUnexpectedPDUs", .local = true },
	{ "MaxAHSLength", .local = true },
	{ "iSERHelloRequired", .local = true },
	{ "ImmediateData", FIELD(immediate_data), .initial = 1 },
	{ "InitialR2T", FIELD(initial_r2t), .initial = 1 },
	{ "FirstBurstLength", FIELD(first_burst), 65536, .most = ANYV_ISER_FIRST_BURST },
	{ "MaxBurstLength", FIELD(most_burst), 262144, .most = ANYV_ISER_SEGMENT },
	{ "HeaderDigest", .forced = "None" },
	{ "DataDigest", .forced = "None" },
	{ "IFMarker", .forced = "No" },
	{ "OFMarker", .forced = "No" },
	{ "ErrorRecoveryLevel", .forced = "0" },
	{ "MaxConnections", .forced = "1" },
	{ "MaxOutstandingR2T", .forced = "1" },
	{ "DataPDUInOrder", .forced = "Yes" },
	{ "DataSequenceInOrder", .forced = "Yes" },
};

struct edit {
	struct anyv_iser_keys *keys;
	bool request, login;
	size_t length; /* may pass the end of `text`, which is then an error */
	char text[ANYV_ISER_INLINE];
};

static uint32_t *field_of(struct anyv_iser_keys *keys, const struct key *key)
{
	return (uint32_t *)((char *)keys + key->field);
}

void anyv_iser_keys_init(struct anyv_iser_keys *keys, bool serves_rdma, const char *portal)
{
	*keys = (struct anyv_iser_keys){ .serves_rdma = serves_rdma, .portal = portal };
	for (size_t i = 0; i < ANYV_COUNT(table); i++)
		if (table[i].field)
			*field_of(keys, &table[i]) = table[i].initial;
}

__attribute__((format(printf, 2, 3))) static void add(struct edit *edit, const char *format, ...)
{
	size_t used = ANYV_MIN(edit->length, sizeof(edit->text));
	va_list arguments;

	va_start(arguments, format);
	edit->length += 1 + (size_t)vsnprintf(edit->text + used, sizeof(edit->text) - used, format,
					      arguments);
	va_end(arguments);
}

static void add_value(struct edit *edit, const struct key *key, uint32_t value)
{
	if (key->initial > 1)
		add(edit, "%s=%u", key->name, value);
	else
		add(edit, "%s=%s", key->name, value ? "Yes" : "No");
}

/* Returns the value, -ENOENT for a refusal to give one, or -EPROTO. */
static int parse_value(struct anyv_iser_keys *keys, const struct key *key, const char *text)
{
	char *end;
	unsigned long number = strtoul(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);

	if (!strcmp(text, "Reject") || !strcmp(text, "Irrelevant") ||
	    !strcmp(text, "NotUnderstood"))
		return -ENOENT;
	if (key->initial <= 1 && (!strcmp(text, "Yes") || !strcmp(text, "No")))
		return *text == 'Y';
	if (key->initial <= 1)
		return malformed(keys, "%s is \"%.40s\"; expected Yes or No", key->name, text);
	if (!isdigit((unsigned char)*text) || *end || number < LEAST_LENGTH || number > MOST_LENGTH)
		return malformed(keys, "%s is \"%.40s\"; expected %d to %d", key->name, text,
				 LEAST_LENGTH, MOST_LENGTH);
	return (int)number;
}

/* Whichever side offers a key, the answer comes last, so the last value is the agreed one. */
static int edit_key(struct edit *edit, const struct key *key, const char *text)
{
	struct anyv_iser_keys *keys = edit->keys;
	bool from_rdma = edit->request == keys->serves_rdma;
	int value = key->field ? parse_value(keys, key, text) : -ENOENT;

	if (value == -EPROTO)
		return value;
	if (key->most && value > (int)key->most)
		value = (int)key->most;
	if (edit->request && key <= &table[TARGET_TAKES])
		keys->owed |= 1U << (key - table);
	/* Of a transport's own keys, only the peer on that transport is believed. */
	if (key->field && (!key->local || from_rdma != (key == &table[SEGMENT])))
		*field_of(keys, key) = value < 0 ? key->initial : (uint32_t)value;
	if (key->local)
		return 0;
	if (value >= 0)
		add_value(edit, key, (uint32_t)value);
	else
		add(edit, "%s=%s", key->name, edit->request && key->forced ? key->forced : text);
	return 0;
}

/* The server's addresses are on the other transport, so each target gets one: ours. */
static void edit_address(struct edit *edit, const char *value)
{
	const char *group = strrchr(value, ',');

	if (!edit->keys->addressed)
		add(edit, "TargetAddress=%s%s", edit->keys->portal, group ? group : "");
	edit->keys->addressed = true;
}

static int edit_pair(struct edit *edit, char *name)
{
	char *value = strchr(name, '=');

	if (!value)
		return malformed(edit->keys, "\"%.40s\" is not KEY=VALUE", name);
	*value++ = '\0';
	/* After the login only the segment length may change. */
	for (size_t i = 0; i < ANYV_COUNT(table); i++)
		if ((edit->login || i == SEGMENT) && !strcmp(name, table[i].name))
			return edit_key(edit, &table[i], value);
	if (edit->login && edit->request && !strcmp(name, "SessionType"))
		edit->keys->discovery = !strcmp(value, "Discovery");
	if (!strcmp(name, "TargetName"))
		edit->keys->addressed = false;
	if (!edit->login && !edit->request && !strcmp(name, "TargetAddress"))
		edit_address(edit, value);
	else
		add(edit, "%s=%s", name, value);
	return 0;
}

static int edit_pairs(struct edit *edit, struct anyv_pdu *pdu)
{
	struct anyv_iser_tail *tail = &edit->keys->tails[edit->request];
	char text[ANYV_ISER_PAIR + ANYV_ISER_INLINE + 1];
	char *end = mempcpy(mempcpy(text, tail->text, tail->length), anyv_pdu_data(pdu),
			    anyv_pdu_length(pdu));

	*end = '\0';
	tail->length = 0;
	for (char *pair = text, *next; pair < end; pair = next) {
		size_t length = strlen(pair);

		next = pair + length + 1;
		if (next > end && pdu->flags & ANYV_ISCSI_CONTINUE) {
			if (length > sizeof(tail->text))
				return malformed(edit->keys,
						 "a key of over %d bytes continues in the next PDU",
						 ANYV_ISER_PAIR);
			memcpy(tail->text, pair, length);
			tail->length = (uint32_t)length;
		} else if (length && edit_pair(edit, pair)) {
			return -EPROTO;
		}
	}
	return 0;
}

static uint32_t client_takes(const struct anyv_iser_keys *keys)
{
	return keys->serves_rdma ? keys->initiator_takes
				 : ANYV_MIN(keys->tcp_segment, ANYV_ISER_INLINE);
}

static void speak_to_server(struct edit *edit)
{
	struct anyv_iser_keys *keys = edit->keys;
	/* A list of targets needs room to grow, since our address may be the longer. */
	uint32_t text_limit = ANYV_MAX(client_takes(keys) / 16 * 12, LEAST_LENGTH);

	if (keys->offered)
		return;
	keys->offered = true;
	if (keys->discovery || keys->serves_rdma)
		add_value(edit, &table[SEGMENT], keys->discovery ? text_limit : ANYV_ISER_SEGMENT);
	if (keys->serves_rdma)
		return;
	add_value(edit, &table[RDMA_EXTENSIONS], true);
	add_value(edit, &table[INITIATOR_TAKES], keys->discovery ? text_limit : client_takes(keys));
	add_value(edit, &table[TARGET_TAKES], ANYV_ISER_INLINE);
}

static void speak_to_client(struct edit *edit)
{
	struct anyv_iser_keys *keys = edit->keys;

	/* What arrives in one SEND must fit one PDU of the server's. */
	if (keys->serves_rdma)
		keys->target_takes = ANYV_MIN(keys->target_takes, keys->tcp_segment);
	else if (!keys->declared)
		add_value(edit, &table[SEGMENT],
			  keys->discovery ? ANYV_ISER_INLINE : ANYV_ISER_SEGMENT);
	keys->declared = true;
	for (const struct key *key = table; key <= &table[TARGET_TAKES]; key++)
		if (keys->owed & 1U << (key - table) && keys->serves_rdma)
			add_value(edit, key, *field_of(keys, key));
		else if (keys->owed & 1U << (key - table))
			add(edit, "%s=%s", key->name, key == table ? "No" : "Irrelevant");
	keys->owed = 0;
}

static int follow_login(struct edit *edit, const struct anyv_pdu *pdu)
{
	struct anyv_iser_keys *keys = edit->keys;
	bool continues = pdu->flags & ANYV_ISCSI_CONTINUE;
	bool may_speak = (pdu->flags >> 2 & 3) == OPERATIONAL_STAGE && !continues;

	if (edit->request) {
		keys->mid_request = continues;
		if (may_speak)
			speak_to_server(edit);
		return 0;
	}
	if (pdu->login_status[0])
		return 0;
	if (may_speak && !keys->mid_request)
		speak_to_client(edit);
	keys->logged_in = pdu->flags & ANYV_ISCSI_FINAL && (pdu->flags & 3) == FULL_FEATURE_PHASE;
	if (keys->logged_in && !keys->discovery && !keys->rdma_extensions)
		return malformed(keys, "the login ends with RDMAExtensions=No, on RDMA");
	return 0;
}

int anyv_iser_keys_edit(struct anyv_iser_keys *keys, struct anyv_pdu *pdu)
{
	enum anyv_iscsi_opcode opcode = anyv_pdu_opcode(pdu);
	struct edit edit = {
		.keys = keys,
		.request = opcode == ANYV_ISCSI_LOGIN || opcode == ANYV_ISCSI_TEXT,
		.login = opcode == ANYV_ISCSI_LOGIN || opcode == ANYV_ISCSI_LOGIN_RESPONSE,
	};
	uint32_t most = edit.login || edit.request ? ANYV_ISER_INLINE : client_takes(keys);

	if (edit_pairs(&edit, pdu) || (edit.login && follow_login(&edit, pdu)))
		return -EPROTO;
	if (edit.length > most)
		return malformed(keys, "its keys come to %zu bytes once edited, and %u fit",
				 edit.length, most);
	memcpy(anyv_pdu_data(pdu), edit.text, edit.length);
	anyv_pdu_set_length(pdu, (uint32_t)edit.length);
	return 0;
}
