/* AF_INET_SDP sockets that other processes share. Such a socket has no kernel connection to go back
 * to. Its descriptors become one end of a Unix socket pair, its proxy, and the process that has the
 * QP relays between that and the other end. */
#pragma once

#include "ulp/socket/layer.h"

/* With every lock. Does nothing unless it is an SDP socket that is connected or listens. */
void anyv_relay_start(struct anyv_socket *socket);
/* The same, before exec: waits for what is on its way, and explains what will be lost. */
void anyv_relay_flush_for_exec(void);
/* The same, at exit: closes this process's proxies, so that their relays can end. */
void anyv_relay_close_proxies(void);

/* Without a lock, after any write. If that was to a proxy of this process's, relays what can leave
 * at once, which would otherwise die with it. Returns `written`. */
ssize_t anyv_relay_finish_write(int fd, ssize_t written);

/* These work in any process, since a proxy's name holds its addresses. */
bool anyv_is_proxy(int fd);
/* If the process has none now, that call stops asking the kernel until the process makes one. */
void anyv_proxy_look_once(void);
/* Tells the relay what a close is to mean. Does nothing for another descriptor. */
void anyv_proxy_note_linger(int fd, const struct linger *linger);
/* These have libc's convention. */
ssize_t anyv_proxy_receive_all(int fd, struct msghdr *message, int flags);
int anyv_proxy_name(int fd, bool peer, struct sockaddr *address, socklen_t *length);
int anyv_proxy_accept(int fd, struct sockaddr *address, socklen_t *length, int flags);
