/* Raw Ethernet QPs on a real interface, whose other user is the kernel. */
#include "base/checksum.h"
#include "raw.h"

#include <ifaddrs.h>
#include <linux/if_link.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>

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

/* clang-format off */
CASES({ "wire.stream", PAIR, a_stream_comes_in_frames, 0 },
      { "wire.tunnel", PAIR, a_stream_comes_in_frames, 50 },
      { "wire.datagrams", PAIR, datagrams_come_in_frames, 0 },
      { "wire.paced", PAIR, the_link_paces_a_sender, 0 },
      { "wire.paced.short_queue", PAIR, the_link_paces_a_sender, 1 },
      { "wire.paced.full", PAIR, a_full_link_holds_no_call_up, 0 },
      { "wire.never_fits", PAIR, a_frame_that_never_fits_is_lost, 0 })
