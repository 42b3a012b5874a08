/* Stream sockets over the Sockets Direct Protocol (InfiniBand annex A4), with the results and
 * errors of Linux's TCP. Send and receive may be called from a reactor's task, but not from a
 * completion. */
#pragma once

#include "ulp/socket/socket.h"

#define ANYV_SDP_TAG_SIZE 24
/* An option at IPPROTO_TCP, with OFED's number: the shortest write that is lent. 0: none is. */
#define ANYV_SDP_ZCOPY_THRESH 80

/* The family is AF_INET or AF_INET6. */
anyv_socket_maker anyv_sdp_socket;

/* Before listen or connect. A listener takes only Hellos with its own tag; the default is zeros.
 * A tag proves that both ends are ours, and so allows the three calls below. */
void anyv_sdp_set_tag(struct anyv_socket *socket, const uint8_t tag[ANYV_SDP_TAG_SIZE]);

/* Signals the peer, once, ahead of queued data and whatever the credits. It sees POLLPRI change. */
void anyv_sdp_recall(struct anyv_socket *socket);
bool anyv_sdp_recalled(struct anyv_socket *socket);

/* Whether the peer's last message left it unable to send, so that it may have had bytes queued. */
bool anyv_sdp_starved(struct anyv_socket *socket);
