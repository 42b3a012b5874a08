/* Raw Ethernet QPs, with flow steering and RSS. */
#include "raw.h"

#include <stdio.h>
#include <stdlib.h>

/* Once each, and not back to the context that sent them. */
static void frames_cross(void)
{
	const size_t lengths[] = { sizeof(struct datagram), 1514,
				   mtu_bytes() == 4096 ? 9014 : 1000 };
	uint16_t own = FIRST_PORT + side.active, theirs = FIRST_PORT + !side.active;
	struct endpoint *ep = raw_endpoint(NULL);

	add_rule(ep->qp, rule_for(0));
	CHECK_EQ(ibv_destroy_qp(ep->qp), EBUSY);
	meet();
	for (size_t i = 0; i < COUNT(lengths); i++) {
		send_frame(ep, own, lengths[i]);
		expect_frame(ep, theirs, lengths[i]);
	}
	meet();
	expect_nothing(ep->recv_cq);
	remove_rules();
}

/* The port of the next frame that has come, or 0. On a real link a sniffer also hears the kernel's
 * neighbour discovery. */
static unsigned next_port(struct endpoint *ep)
{
	struct ibv_wc wc;

	while (ibv_poll_cq(ep->recv_cq, 1, &wc) == 1) {
		const struct datagram *frame = (void *)(ep->buffer + wc.wr_id);

		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		if (frame->ethernet.ether_type != htons(ETHERTYPE_IPV6))
			return ntohs(frame->udp.dest);
	}
	return 0;
}

static void rules_have_an_order(void)
{
	enum { SNIFFER, MIRROR, EXACT, TWIN, BROAD, LEFTOVER, QPS };
	static const unsigned gets[QPS][5] = { [SNIFFER] = { 1, 2, 3, 4 },
					       [MIRROR] = { 1, 2, 3 },
					       [EXACT] = { 1 },
					       [TWIN] = { 1 },
					       [BROAD] = { 3 },
					       [LEFTOVER] = { 4 } };
	struct rule rules[QPS] = { rule_for(0), rule_for(0), rule_for(1),
				   rule_for(1), rule_for(0), rule_for(0) },
		    dropper = rule_for(2);
	struct endpoint *endpoints[QPS];

	rules[SNIFFER].attr = (struct ibv_flow_attr){ .type = IBV_FLOW_ATTR_SNIFFER, .port = PORT };
	rules[LEFTOVER].attr =
		(struct ibv_flow_attr){ .type = IBV_FLOW_ATTR_ALL_DEFAULT, .port = PORT };
	rules[MIRROR].attr.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
	rules[BROAD].attr.priority = 1;
	dropper.attr.num_of_specs = 3;
	dropper.action.type = IBV_FLOW_SPEC_ACTION_DROP;
	for (unsigned i = QPS; i-- > 0;) {
		endpoints[i] = raw_endpoint(NULL);
		if (!side.active)
			add_rule(endpoints[i]->qp, rules[i]);
	}
	if (!side.active)
		add_rule(endpoints[BROAD]->qp, dropper);
	meet();
	for (uint16_t port = 1; side.active && port <= 4; port++) {
		/* The last is no UDP. */
		make_frame(endpoints[0]->buffer, port, 100)->ip.protocol =
			port == 4 ? IPPROTO_SCTP : IPPROTO_UDP;
		complete(endpoints[0], request(endpoints[0], IBV_WR_SEND, 0, 100));
	}
	for (unsigned i = 0; !side.active && i < QPS; i++) {
		note("QP %u", i);
		for (const unsigned *port = gets[i]; *port; port++) {
			unsigned got;

			WAIT_UNTIL((got = next_port(endpoints[i])));
			CHECK_EQ(got, *port);
		}
		CHECK_EQ(next_port(endpoints[i]), 0);
	}
	remove_rules();
}

static void a_vlan_is_matched_and_kept(void)
{
	static const uint8_t tag[] = { 0x81, 0x00, 0x60, 0x07 };
	const size_t macs = offsetof(struct ether_header, ether_type);
	struct ibv_cq_init_attr_ex init = { .cqe = 8, .wc_flags = IBV_WC_EX_WITH_FLOW_TAG };
	struct ibv_cq_ex *cq = OWN(ibv_create_cq_ex(side.context, &init));
	struct endpoint *ep = raw_endpoint(ibv_cq_ex_to_cq(cq));
	struct rule rule = rule_for(FIRST_PORT);

	rule.attr.num_of_specs = 3;
	rule.eth.val.vlan_tag = htons(7);
	rule.eth.mask.vlan_tag = htons(0xfff);
	add_rule(ep->qp, rule);
	meet();
	send_frame(ep, FIRST_PORT, 100);
	make_frame(ep->buffer + sizeof(tag), FIRST_PORT, 100);
	memmove(ep->buffer, ep->buffer + sizeof(tag), macs);
	memcpy(ep->buffer + macs, tag, sizeof(tag));
	complete(ep, request(ep, IBV_WR_SEND, 0, 100 + sizeof(tag)));
	WAIT_UNTIL(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
	CHECK_EQ(ibv_wc_read_flow_tag(cq), 0xabcdef);
	CHECK(!memcmp(ep->buffer + cq->wr_id, ep->buffer, 100 + sizeof(tag)));
	ibv_end_poll(cq);
	remove_rules();
}

/* Whatever completion came before it. */
static void a_message_has_no_tag(void)
{
	struct ibv_cq_init_attr_ex init = { .cqe = 8, .wc_flags = IBV_WC_EX_WITH_FLOW_TAG };
	struct ibv_cq_ex *cq = OWN(ibv_create_cq_ex(side.context, &init));
	struct endpoint *from = ENDPOINT(RC, .send_cq = ibv_cq_ex_to_cq(cq));
	struct endpoint *to = ENDPOINT(RC, .recv_cq = ibv_cq_ex_to_cq(cq));

	connect_locally(from, to);
	post_receive(to, 0, 8);
	post(from, request(from, IBV_WR_SEND, 0, 8));
	for (int i = 0; i < 2; i++) {
		WAIT_UNTIL(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
		CHECK_EQ(ibv_wc_read_flow_tag(cq), 0);
		ibv_end_poll(cq);
	}
}

static void checksums_are_offloaded(void)
{
	struct endpoint *ep = raw_endpoint(NULL);
	struct ibv_send_wr *wr;
	struct ibv_wc wc;

	add_rule(ep->qp, rule_for(FIRST_PORT));
	meet();
	send_frame(ep, FIRST_PORT, 101);
	wr = request(ep, IBV_WR_SEND, 0, 101);
	wr->send_flags |= IBV_SEND_IP_CSUM;
	memset(ep->buffer + sizeof(struct datagram), 'a', 101 - sizeof(struct datagram));
	complete(ep, wr);
	CHECK(!(expect_frame(ep, FIRST_PORT, 101).wc_flags & IBV_WC_IP_CSUM_OK));
	wc = next_completion(ep->recv_cq);
	CHECK(wc.wc_flags & IBV_WC_IP_CSUM_OK);
	CHECK_EQ(ntohs(((struct datagram *)(ep->buffer + wc.wr_id))->ip.check), 0xdbf3);
	CHECK_EQ(ntohs(((struct datagram *)(ep->buffer + wc.wr_id))->udp.check), 0x9a4a);
	remove_rules();
}

static void lengths_are_held(void)
{
	struct endpoint *ep = ENDPOINT(.type = IBV_QPT_RAW_PACKET);

	OK(try_move(ep, IBV_QPS_INIT, IBV_QP_PORT));
	move(ep, IBV_QPS_RTR);
	move(ep, IBV_QPS_RTS);
	if (!side.active) {
		add_rule(ep->qp, rule_for(FIRST_PORT));
		post_receive(ep, 0, 99);
	}
	meet();
	if (side.active) {
		send_frame(ep, FIRST_PORT, 100);
		expect_failure(ep, request(ep, IBV_WR_SEND, 0, 10000), IBV_WC_LOC_LEN_ERR);
	} else {
		expect(ep->recv_cq, 0, IBV_WC_LOC_LEN_ERR);
	}
	CHECK_EQ(state_of(ep->qp), IBV_QPS_ERR);
	remove_rules();
}

static void bad_rules_are_refused(void)
{
	struct endpoint *ep = raw_endpoint(NULL);
	struct rule rule;

#define REFUSED_WITH(change, error) \
	rule = rule_for(1); \
	rule.change; \
	REFUSED(try_rule(ep->qp, rule), error)
	REFUSED_WITH(attr.port = 2, EINVAL);
	REFUSED_WITH(attr.priority = 16, ENOMEM);
	REFUSED_WITH(attr.flags = IBV_FLOW_ATTR_FLAGS_EGRESS, EOPNOTSUPP);
	REFUSED_WITH(udp.type = IBV_FLOW_SPEC_GRE, EOPNOTSUPP);
	REFUSED_WITH(eth.size = 0, EINVAL);
	REFUSED(try_rule(ENDPOINT(RC)->qp, rule_for(1)), EINVAL);
	CHECK_EQ(try_post(ep, request(ep, IBV_WR_SEND_WITH_IMM, 0, 100)), EINVAL);
}

static void rss_follows_toeplitz(void)
{
	static uint8_t key[] =
		"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb"
		"\xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
	const uint32_t hash = side.variant ? 0x51ccc178 : 0x323e8fc2;
	struct endpoint *ep = raw_endpoint(NULL);
	struct ibv_wq_init_attr init = {
		.max_wr = 2, .max_sge = 1, .pd = side.pd, .cq = ep->recv_cq
	};
	struct ibv_qp_init_attr_ex rss = {
		.qp_type = IBV_QPT_RAW_PACKET,
		.comp_mask =
			IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
		.pd = side.pd,
		.rx_hash_conf = { IBV_RX_HASH_FUNC_TOEPLITZ, sizeof(key) - 1, key,
				  IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4 |
					  (side.variant ? IBV_RX_HASH_SRC_PORT_UDP |
								  IBV_RX_HASH_DST_PORT_UDP
							: 0) },
	};
	struct ibv_sge sge = sge_at(ep, SLOT, SLOT);
	struct ibv_recv_wr receive = { SLOT, NULL, &sge, 1 }, *bad_wr;
	struct ibv_wq *queues[2], *entries[2048];
	struct ibv_qp *qp;

	for (size_t i = 0; i < COUNT(queues); i++) {
		CHECK((queues[i] = ibv_create_wq(side.context, &init)));
		OK(ibv_modify_wq(queues[i], &(struct ibv_wq_attr){ IBV_WQ_ATTR_STATE,
								   .wq_state = IBV_WQS_RDY }));
		OK(ibv_post_wq_recv(queues[i], &receive, &bad_wr));
	}
	for (size_t i = 0; i < COUNT(entries); i++)
		entries[i] = queues[i == hash % COUNT(entries)];
	rss.rwq_ind_tbl = ibv_create_rwq_ind_table(
		side.context, &(struct ibv_rwq_ind_table_init_attr){ 11, entries, 0 });
	qp = OWN(ibv_create_qp_ex(side.context, &rss));
	add_rule(qp, rule_for(1766));
	meet();
	send_frame(ep, 1766, 100);
	CHECK_EQ(expect_frame(ep, 1766, 100).qp_num, queues[1]->wq_num);

	OK(ibv_modify_wq(queues[0],
			 &(struct ibv_wq_attr){ IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_ERR }));
	CHECK_EQ(expect(ep->recv_cq, SLOT, IBV_WC_WR_FLUSH_ERR).qp_num, queues[0]->wq_num);
	CHECK_EQ(ibv_destroy_wq(queues[0]), EBUSY);
	CHECK_EQ(ibv_destroy_rwq_ind_table(rss.rwq_ind_tbl), EBUSY);
	remove_rules();
	RELEASE(qp);
	OK(ibv_destroy_rwq_ind_table(rss.rwq_ind_tbl));
	OK(ibv_destroy_wq(queues[0]) || ibv_destroy_wq(queues[1]));
}

static long counter(const char *name)
{
	char text[80];
	FILE *file;

	snprintf(text, sizeof(text), "/sys/class/infiniband/anyv0/ports/1/counters/%s", name);
	CHECK((file = fopen(text, "r")) && fgets(text, sizeof(text), file));
	OK(fclose(file));
	return strtol(text, NULL, 10);
}

/* A frame is one packet, and has its headers in it. */
static void frames_are_counted(void)
{
	const long length = mtu_bytes() == 4096 ? 9000 : 1500;
	long words = counter("port_xmit_data"), packets = counter("port_xmit_packets");
	long words_in = counter("port_rcv_data");
	struct endpoint *ep = raw_endpoint(NULL);

	add_rule(ep->qp, rule_for(FIRST_PORT));
	meet();
	if (side.active) {
		send_frame(ep, FIRST_PORT, length);
		CHECK_EQ(counter("port_xmit_data") - words, length / 4);
		CHECK_EQ(counter("port_xmit_packets") - packets, 1);
	} else {
		expect_frame(ep, FIRST_PORT, length);
		CHECK_EQ(counter("port_rcv_data") - words_in, length / 4);
	}
	remove_rules();
}

/* The variant is the errno. */
static void it_is_refused(void)
{
	struct ibv_cq *cq = make_cq(1, NULL);

	REFUSED(ibv_create_qp(side.pd, &(struct ibv_qp_init_attr){ .send_cq = cq,
								   .recv_cq = cq,
								   .qp_type = IBV_QPT_RAW_PACKET }),
		side.variant);
	if (side.variant == EPERM)
		return;
	CHECK(!has_capability(IBV_DEVICE_MANAGED_FLOW_STEERING | IBV_DEVICE_RAW_IP_CSUM));
	CHECK(!side.device.raw_packet_caps && !side.device.max_wq_type_rq);
}

/* clang-format off */
CASES({ "frames.cross", PAIR, frames_cross, 0 },
      { "frames.order", PAIR, rules_have_an_order, 0 },
      { "frames.vlan", PAIR, a_vlan_is_matched_and_kept, 0 },
      { "frames.untagged", SOLO, a_message_has_no_tag, 0 },
      { "frames.checksums", PAIR, checksums_are_offloaded, 0 },
      { "frames.lengths", PAIR, lengths_are_held, 0 },
      { "frames.counted", PAIR, frames_are_counted, 0 },
      { "frames.bad_rules", SOLO, bad_rules_are_refused, 0 },
      { "frames.rss.addresses", PAIR, rss_follows_toeplitz, 0 },
      { "frames.rss.ports", PAIR, rss_follows_toeplitz, 1 },
      { "refused.unprivileged", SOLO, it_is_refused, EPERM },
      { "refused.lacking", SOLO, it_is_refused, EOPNOTSUPP })
