/* Raw Ethernet QPs, with flow steering and RSS. */
#include "base/checksum.h"
#include "harness/endpoint.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/if_link.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <stdlib.h>

enum { SLOT = 10 * KIB, SLOTS = 16, DEPTH = 256, FIRST_PORT = 5000 };

struct __attribute__((packed)) datagram {
	struct ether_header ethernet;
	struct iphdr ip;
	struct udphdr udp;
};

struct __attribute__((packed)) rule {
	struct ibv_flow_attr attr;
	struct ibv_flow_spec_eth eth;
	struct ibv_flow_spec_tcp_udp udp;
	struct ibv_flow_spec_action_tag action;
};

static const uint8_t group_mac[ETH_ALEN] = { 0x01, 0x00, 0x5e, 1, 2, 3 };

static struct endpoint *raw_endpoint(struct ibv_cq *recv_cq)
{
	struct endpoint *ep = ENDPOINT(.type = IBV_QPT_RAW_PACKET, .depth = DEPTH,
				       .size = (SLOTS + 1) * SLOT, .recv_cq = recv_cq);

	OK(try_move(ep, IBV_QPS_INIT, IBV_QP_PORT));
	move(ep, IBV_QPS_RTR);
	move(ep, IBV_QPS_RTS);
	for (size_t slot = 1; slot <= SLOTS; slot++)
		post_receive(ep, slot * SLOT, SLOT);
	return ep;
}

/* For UDP to that port, or with 0 to any. */
static struct rule rule_for(uint16_t port)
{
	return (struct rule){
		.attr = { .size = sizeof(struct rule), .num_of_specs = 2, .port = PORT },
		.eth = { IBV_FLOW_SPEC_ETH, sizeof(struct ibv_flow_spec_eth),
			 .val.ether_type = htons(ETHERTYPE_IP), .mask.ether_type = UINT16_MAX },
		.udp = { IBV_FLOW_SPEC_UDP, sizeof(struct ibv_flow_spec_tcp_udp),
			 .val.dst_port = htons(port), .mask.dst_port = port ? UINT16_MAX : 0 },
		.action = { IBV_FLOW_SPEC_ACTION_TAG, sizeof(struct ibv_flow_spec_action_tag),
			    0xabcdef },
	};
}

static struct ibv_flow *try_rule(struct ibv_qp *qp, struct rule rule)
{
	union {
		struct rule rule;
		struct ibv_flow_attr attr;
	} aligned = { rule };

	return ibv_create_flow(qp, &aligned.attr);
}

static struct ibv_flow *flows[8];
static unsigned flow_count;

static void add_rule(struct ibv_qp *qp, struct rule rule)
{
	CHECK((flows[flow_count++] = try_rule(qp, rule)));
}

static void remove_rules(void)
{
	while (flow_count)
		OK(ibv_destroy_flow(flows[--flow_count]));
}

/* From the example in Microsoft's "Verifying the RSS Hash Calculation", but for the port. */
static struct datagram *make_frame(uint8_t *bytes, uint16_t port, size_t length)
{
	struct datagram *frame = (void *)bytes;

	fill(bytes, length, port);
	*frame = (struct datagram){
		.ethernet = { .ether_shost = { 2, 0, 0, 0, 0, 1 },
			      .ether_type = htons(ETHERTYPE_IP) },
		.ip = { .version = 4,
			.ihl = 5,
			.tot_len = htons((uint16_t)(length - ETH_HLEN)),
			.ttl = 1,
			.protocol = IPPROTO_UDP,
			.saddr = inet_addr("66.9.149.187"),
			.daddr = inet_addr("161.142.100.80") },
		.udp = { .source = htons(2794),
			 .dest = htons(port),
			 .len = htons((uint16_t)(length - offsetof(struct datagram, udp))) },
	};
	memcpy(frame->ethernet.ether_dhost, group_mac, ETH_ALEN);
	return frame;
}

static void send_frame(struct endpoint *ep, uint16_t port, size_t length)
{
	make_frame(ep->buffer, port, length);
	complete(ep, request(ep, IBV_WR_SEND, 0, length));
}

static struct ibv_wc expect_frame(struct endpoint *ep, uint16_t port, size_t length)
{
	struct ibv_wc wc = next_completion(ep->recv_cq);
	uint8_t wanted[SLOT] = { 0 };

	make_frame(wanted, port, length);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(ntohs(((struct datagram *)(ep->buffer + wc.wr_id))->udp.dest), port);
	CHECK_EQ(wc.byte_len, length < ETH_ZLEN ? ETH_ZLEN : length);
	CHECK(!memcmp(ep->buffer + wc.wr_id, wanted, wc.byte_len));
	return wc;
}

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

static void shell(const char *command)
{
	pid_t child = fork();

	if (!child)
		_exit(execlp("sh", "sh", "-ec", command, NULL));
	await_child(child);
}

static bool tcp_checksum_is_right(const struct datagram *frame)
{
	uint16_t length = ntohs(frame->ip.tot_len) - sizeof(frame->ip);
	const uint8_t *addresses = (const uint8_t *)frame + offsetof(struct datagram, ip.saddr);

	return !anyv_checksum_finish(
		anyv_checksum_add(htons(IPPROTO_TCP) + htons(length), addresses, 8 + length));
}

/* The kernel hands a veth all of a write as one packet, as GRO does on the way in. The variant is
 * the size of a VXLAN tunnel's headers, or 0. */
static void a_stream_comes_in_frames(void)
{
	enum { LENGTH = 5001, MSS = 1000 };
	const uint16_t port = side.variant ? 4789 : FIRST_PORT;
	struct sockaddr_in far = { .sin_family = AF_INET,
				   .sin_port = htons(FIRST_PORT + !!side.variant),
				   .sin_addr.s_addr =
					   inet_addr(side.variant ? "198.51.100.2" : "192.0.2.2") };
	struct endpoint *ep = raw_endpoint(NULL);
	struct rule rule = rule_for(port);
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	uint8_t bytes[LENGTH];
	uint32_t first = 0;

	if (side.variant) {
		OK(setenv("ME", side.active ? "1" : "2", true));
		shell("ip link add tunnel type vxlan id 1 dstport 4789 remote 192.0.2.$((3 - ME));"
		      "ip link set tunnel addrgenmode none; ip link set tunnel up;"
		      "ip address add 198.51.100.$ME/24 dev tunnel");
	}
	fill(bytes, LENGTH, 1);
	rule.udp.type = side.variant ? IBV_FLOW_SPEC_UDP : IBV_FLOW_SPEC_TCP;
	add_rule(ep->qp, rule);
	OK(setsockopt(fd, IPPROTO_TCP, TCP_MAXSEG, &(int){ MSS }, sizeof(int)));
	if (!side.active)
		OK(bind(fd, (struct sockaddr *)&far, sizeof(far)) || listen(fd, 1));
	meet();
	if (side.active) {
		OK(connect(fd, (struct sockaddr *)&far, sizeof(far)));
		CHECK_EQ(write(fd, bytes, LENGTH), LENGTH);
	}
	for (size_t done = 0; !side.active && done < LENGTH;) {
		struct ibv_wc wc = next_completion(ep->recv_cq);
		const uint8_t *frame = ep->buffer + wc.wr_id;
		const struct datagram *outer = (void *)frame,
				      *inner = (void *)(frame + side.variant);
		size_t start = side.variant + offsetof(struct datagram, udp), size;
		struct tcphdr tcp;

		if (inner->ethernet.ether_type == htons(ETHERTYPE_ARP))
			continue;
		memcpy(&tcp, frame + start, sizeof(tcp));
		start += (size_t)tcp.doff * 4;
		size = wc.byte_len - start;
		CHECK(wc.wc_flags & IBV_WC_IP_CSUM_OK);
		CHECK_EQ(ntohs(outer->ip.tot_len) + ETH_HLEN, wc.byte_len);
		CHECK_EQ(ntohs(inner->ip.tot_len) + ETH_HLEN + side.variant, wc.byte_len);
		CHECK(!side.variant ||
		      ntohs(outer->udp.len) + offsetof(struct datagram, udp) == wc.byte_len);
		CHECK(tcp_checksum_is_right(inner));
		if (tcp.syn)
			first = ntohl(tcp.seq) + 1;
		if (ntohl(tcp.seq) - first != done)
			continue;
		CHECK(size <= MSS && !memcmp(frame + start, bytes + done, size));
		done += size;
	}
	meet();
	OK(close(fd));
	remove_rules();
}

static void datagrams_come_in_frames(void)
{
	enum { LENGTH = 2500, SIZE = 1000 };
	const struct sockaddr_in far = { .sin_family = AF_INET,
					 .sin_port = htons(FIRST_PORT),
					 .sin_addr.s_addr = inet_addr("192.0.2.2") };
	struct endpoint *ep = raw_endpoint(NULL);
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	uint8_t bytes[LENGTH];

	fill(bytes, LENGTH, 1);
	add_rule(ep->qp, rule_for(FIRST_PORT));
	OK(setsockopt(fd, SOL_UDP, UDP_SEGMENT, &(int){ SIZE }, sizeof(int)));
	meet();
	if (side.active)
		CHECK_EQ(sendto(fd, bytes, LENGTH, 0, (const void *)&far, sizeof(far)), LENGTH);
	for (size_t done = 0; !side.active && done < LENGTH; done += SIZE) {
		struct ibv_wc wc = next_completion(ep->recv_cq);
		const struct datagram *frame = (void *)(ep->buffer + wc.wr_id);
		size_t size = LENGTH - done < SIZE ? LENGTH - done : SIZE;

		CHECK(wc.wc_flags & IBV_WC_IP_CSUM_OK);
		CHECK_EQ(wc.byte_len, sizeof(*frame) + size);
		CHECK_EQ(ntohs(frame->udp.len), sizeof(frame->udp) + size);
		CHECK(!memcmp(frame + 1, bytes + done, size));
	}
	OK(close(fd));
	remove_rules();
}

static unsigned frames_sent(void)
{
	struct ifaddrs *all;
	unsigned sent = 0;

	OK(getifaddrs(&all));
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (entry->ifa_data && !strcmp(entry->ifa_name, "near0"))
			sent = ((struct rtnl_link_stats *)entry->ifa_data)->tx_packets;
	freeifaddrs(all);
	return sent;
}

#define SHAPE(how) shell("tc qdisc replace dev near0 root tbf " how)

/* With the variant, the qdisc fills before the socket's buffer does. */
static void the_link_paces_a_sender(void)
{
	enum { FRAMES = 1000 };
	struct endpoint *ep = raw_endpoint(NULL);
	unsigned before = frames_sent();

	if (!side.active)
		return;
	if (side.variant)
		SHAPE("rate 100mbit burst 20k limit 20k");
	else
		SHAPE("rate 100mbit burst 20k limit 10m");
	for (unsigned i = 0; i < FRAMES; i++)
		send_frame(ep, FIRST_PORT, 1514);
	WAIT_UNTIL(frames_sent() - before >= FRAMES);
}

/* The frames wait in the send queue, and go though the program does not poll. */
static void a_full_link_holds_no_call_up(void)
{
	struct endpoint *ep = raw_endpoint(NULL);
	unsigned before = frames_sent();
	struct ibv_wc wc[DEPTH];
	int done;

	if (!side.active)
		return;
	SHAPE("rate 100kbit burst 20k limit 20k");
	make_frame(ep->buffer, FIRST_PORT, 1514);
	for (unsigned i = 0; i < DEPTH; i++)
		post(ep, request(ep, IBV_WR_SEND, 0, 1514));
	CHECK((done = ibv_poll_cq(ep->send_cq, DEPTH, wc)) < DEPTH);
	SHAPE("rate 100mbit burst 20k limit 20k");
	WAIT_UNTIL(frames_sent() - before >= DEPTH);
	while (done < DEPTH)
		expect(ep->send_cq, ++done, IBV_WC_SUCCESS);
}

/* The kernel's error is that of a full queue. */
static void a_frame_that_never_fits_is_lost(void)
{
	struct endpoint *ep = raw_endpoint(NULL);

	add_rule(ep->qp, rule_for(FIRST_PORT));
	meet();
	if (side.active) {
		SHAPE("rate 100mbit burst 1k limit 20k");
		send_frame(ep, FIRST_PORT, 1514);
		send_frame(ep, FIRST_PORT, 100);
	} else {
		expect_frame(ep, FIRST_PORT, 100);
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
      { "wire.stream", PAIR, a_stream_comes_in_frames, 0 },
      { "wire.tunnel", PAIR, a_stream_comes_in_frames, 50 },
      { "wire.datagrams", PAIR, datagrams_come_in_frames, 0 },
      { "wire.paced", PAIR, the_link_paces_a_sender, 0 },
      { "wire.paced.short_queue", PAIR, the_link_paces_a_sender, 1 },
      { "wire.paced.full", PAIR, a_full_link_holds_no_call_up, 0 },
      { "wire.never_fits", PAIR, a_frame_that_never_fits_is_lost, 0 },
      { "refused.unprivileged", SOLO, it_is_refused, EPERM },
      { "refused.lacking", SOLO, it_is_refused, EOPNOTSUPP })
