/* Raw Ethernet QPs, their rules, and the frames that the cases send. */
#pragma once

#include "harness/endpoint.h"

#include <arpa/inet.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/udp.h>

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

extern const uint8_t group_mac[ETH_ALEN];

struct endpoint *raw_endpoint(struct ibv_cq *recv_cq);
/* For UDP to that port, or with 0 to any. */
struct rule rule_for(uint16_t port);
struct ibv_flow *try_rule(struct ibv_qp *qp, struct rule rule);
void add_rule(struct ibv_qp *qp, struct rule rule);
void remove_rules(void);
struct datagram *make_frame(uint8_t *bytes, uint16_t port, size_t length);
void send_frame(struct endpoint *ep, uint16_t port, size_t length);
struct ibv_wc expect_frame(struct endpoint *ep, uint16_t port, size_t length);
