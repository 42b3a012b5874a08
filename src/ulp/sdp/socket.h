/* Stream sockets over the Sockets Direct Protocol (InfiniBand annex A4), with the results and
 * errors of Linux's TCP. Send and receive may be called from a reactor's task, but not from a
 * completion. */
#pragma once

#include "ulp/socket/socket.h"

/* An option at IPPROTO_TCP, with OFED's number: the shortest write that is lent. 0: none is. */
#define ANYV_SDP_ZCOPY_THRESH 80

/* The family is AF_INET or AF_INET6. */
anyv_socket_maker anyv_sdp_socket;

/* Before exec, which closes the socket only if it succeeds. All that was sent must have arrived. */
void anyv_sdp_may_vanish(struct anyv_socket *socket);
