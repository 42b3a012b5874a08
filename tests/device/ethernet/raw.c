#include "raw.h"

const uint8_t group_mac[ETH_ALEN] = { 0x01, 0x00, 0x5e, 1, 2, 3 };

struct endpoint *raw_endpoint(struct ibv_cq *recv_cq)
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

struct rule rule_for(uint16_t port)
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

struct ibv_flow *try_rule(struct ibv_qp *qp, struct rule rule)
{
	union {
		struct rule rule;
		struct ibv_flow_attr attr;
	} aligned = { rule };

	return ibv_create_flow(qp, &aligned.attr);
}

static struct ibv_flow *flows[8];
static unsigned flow_count;

void add_rule(struct ibv_qp *qp, struct rule rule)
{
	CHECK((flows[flow_count++] = try_rule(qp, rule)));
}

void remove_rules(void)
{
	while (flow_count)
		OK(ibv_destroy_flow(flows[--flow_count]));
}

/* From the example in Microsoft's "Verifying the RSS Hash Calculation", but for the port. */
struct datagram *make_frame(uint8_t *bytes, uint16_t port, size_t length)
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

void send_frame(struct endpoint *ep, uint16_t port, size_t length)
{
	make_frame(ep->buffer, port, length);
	complete(ep, request(ep, IBV_WR_SEND, 0, length));
}

struct ibv_wc expect_frame(struct endpoint *ep, uint16_t port, size_t length)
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
