/* How the program starts and stops sessions. */
#pragma once

#include "ulp/bridge/bridge.h"

struct anyv_bridge {
	struct anyv_reactor *reactor;
	struct ibv_context *device;
	const struct anyv_bridge_role *role;
	bool serves_rdma;
	struct sockaddr_storage server;
	uint32_t most_sessions;

	struct anyv_list sessions;
	uint32_t session_count;
	struct anyv_bridge_meters {
		uint64_t accepted, failed, requests, in_flight, to_server, to_client;
	} meters;
};

/* Both return false, with a logged reason, if the client is to be turned away. */
bool anyv_session_from_rdma(struct anyv_bridge *bridge, const struct rdma_cm_event *request);
bool anyv_session_from_tcp(struct anyv_bridge *bridge, int fd, const struct sockaddr *client);

void anyv_session_drain(struct anyv_session *session);

enum { ANYV_ADDRESS_TEXT = 64 };

/* ADDRESS:PORT, or [ADDRESS]:PORT. */
void anyv_bridge_address_text(const struct sockaddr *address, char text[ANYV_ADDRESS_TEXT]);
