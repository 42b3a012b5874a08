/* The frames of raw QPs. They cross the fabric as datagrams to anyv_frame_group, and under --net
 * also pass through a packet socket on their port's interface. Hold the loop lock. */
#pragma once

#include "device/flow_rule.h"
#include "link/gsi.h"
#include "transport/packet.h"

/* For each raw QP. The first explains its -errno. */
int anyv_ethernet_attach(void);
void anyv_ethernet_detach(void);

/* As the `listen_for_frames` of struct anyv_upcalls. */
int anyv_ethernet_listen(const struct anyv_phys_port *port);

/* Makes the QP's oldest request into a frame and its packet. False if the port drops it. */
bool anyv_ethernet_frame(const struct anyv_qp *qp, const struct anyv_spans *payload,
			 uint8_t frame[ANYV_MAX_FRAME], struct anyv_packet *packet);

/* Onto the interface, if there is one. False if its queue is full; what it will never take is lost.
 */
bool anyv_ethernet_send(const struct anyv_packet *packet, const void *frame);

/* Takes a frame to the rules of each port that is up. */
void anyv_ethernet_receive(anyv_member from, const struct anyv_packet *packet, const void *frame);
