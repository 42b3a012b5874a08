/* --pcap: packets as the frames that RoCEv2 would put on an Ethernet. */
#pragma once

#include "link/gsi.h"
#include "transport/packet.h"

/* Opens the file of the settings, if there is one. Hold the loop lock. 0 or -errno. */
int anyv_recorder_open(void);

/* Tells the file from others on this machine; 0 without one. */
uint64_t anyv_recorder_file(void);

/* Hold the loop lock. */
void anyv_record(const struct anyv_path *path, const struct anyv_packet *packet,
		 const void *payload);

/* Whether the sender, a member or else on the wire, writes to the same file. Hold the loop lock. */
bool anyv_sender_records(anyv_member sender, const struct anyv_path *path);
