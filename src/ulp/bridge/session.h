/* How the program starts and stops sessions. */
#pragma once

#include "observe/meters.h"
#include "ulp/bridge/bridge.h"

enum anyv_bridge_meter {
	ANYV_BRIDGE_CONNECTIONS,
	ANYV_BRIDGE_ACCEPTED,
	ANYV_BRIDGE_FAILED,
	ANYV_BRIDGE_REQUESTS,
	ANYV_BRIDGE_IN_FLIGHT,
	ANYV_BRIDGE_TO_SERVER,
	ANYV_BRIDGE_TO_CLIENT,
	ANYV_BRIDGE_METERS,
};

struct anyv_bridge {
	struct anyv_reactor *reactor;
	struct ibv_context *device;
	const struct anyv_bridge_role *role;
	bool serves_rdma;
	struct sockaddr_storage server;
	uint32_t most_sessions;

	struct anyv_list sessions;
	uint32_t session_count;
	anyv_meter meters[ANYV_BRIDGE_METERS];
};

/* Both return false, with a logged reason, if the client is to be turned away. */
bool anyv_session_from_rdma(struct anyv_bridge *bridge, const struct rdma_cm_event *request);
bool anyv_session_from_tcp(struct anyv_bridge *bridge, int fd, const struct sockaddr *client);

void anyv_session_drain(struct anyv_session *session);

/* ADDRESS:PORT, or [ADDRESS]:PORT. */
void anyv_bridge_address_text(const struct sockaddr *address, char text[ANYV_ADDRESS_TEXT]);
