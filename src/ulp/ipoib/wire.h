/* IPoIB's frames (RFC 4391): a 4-byte header, then IP, ARP or our handshake. IPv4 addresses are
 * kept in their IPv6-mapped form. */
#pragma once

#include "base/sockaddr.h"

#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <stdbool.h>

#define ANYV_IPOIB_HEADER 4
#define ANYV_IPOIB_CONNECTED_MTU 65520
#define ANYV_IPOIB_LONGEST_CONTROL 160 /* of the frames that this file writes */

struct anyv_ipoib_address {
	uint32_t qpn;
	bool connects; /* RFC 4755's RC flag */
	union ibv_gid gid;
};

enum anyv_ipoib_kind {
	ANYV_IPOIB_INVALID,
	ANYV_IPOIB_IP,
	/* ARP for IPv4, and neighbour discovery for IPv6. */
	ANYV_IPOIB_SOLICIT,
	ANYV_IPOIB_ADVERTISE,
	/* The handshake of connected mode. */
	ANYV_IPOIB_CONNECT,
	ANYV_IPOIB_ACCEPT,
	ANYV_IPOIB_DISCONNECT,
};

struct anyv_ipoib_frame {
	enum anyv_ipoib_kind kind;
	struct anyv_ipoib_address sender;
	/* A solicitation asks for `target`. An advertisement says that `source` is at `sender`, and
	 * is for `target` at `recipient`; or for everyone, if `target` equals `source`. */
	struct in6_addr source, target;
	struct anyv_ipoib_address recipient;
	/* The handshake: both ends' RC QPs, the first PSN, and the sender's MTU (enum ibv_mtu). */
	uint32_t active_qpn, passive_qpn, psn, receive_size, mtu;
};

void anyv_ipoib_decode(const uint8_t *bytes, size_t length, struct anyv_ipoib_frame *frame);
/* Any kind but IP. Returns the length. */
uint32_t anyv_ipoib_encode(const struct anyv_ipoib_frame *frame, uint8_t *bytes);

/* What matters of an IP packet that leaves. */
struct anyv_ipoib_packet {
	struct in6_addr destination;
	bool reports_membership; /* IGMP or MLD */
};

/* Fills in the header before the packet at bytes + ANYV_IPOIB_HEADER. False if that is not IP. */
bool anyv_ipoib_wrap(uint8_t *bytes, size_t length, struct anyv_ipoib_packet *packet);

/* The ICMP packet, without an IPoIB header, that tells the sender of such a frame the path's MTU.
 */
uint32_t anyv_ipoib_too_big(const uint8_t *bytes, size_t length, uint32_t mtu, uint8_t *reply);

bool anyv_ipoib_is_multicast(const struct in6_addr *address);
/* Where solicitations for `address` go. */
struct in6_addr anyv_ipoib_solicited_group(const struct in6_addr *address);
/* Where every host of that family listens. */
struct in6_addr anyv_ipoib_all_hosts(const struct in6_addr *family);
/* RFC 4391's MGID, for the default partition. 255.255.255.255 gives the broadcast group. */
union ibv_gid anyv_ipoib_mgid(const struct in6_addr *group);
