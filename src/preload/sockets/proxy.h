/* The Unix socket that stands for a shared SDP socket; see relay.h. Its name holds the addresses,
 * so these work in any process. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>

#define ANYV_PROXY_MARK "\0anyverbs-sdp" /* in the abstract namespace */

struct anyv_proxy_name {
	sa_family_t family;
	char mark[sizeof(ANYV_PROXY_MARK)];
	uint64_t inode;			/* makes it unique */
	struct sockaddr_in6 address[2]; /* its own and its peer's */
	uint64_t shard;
};

/* Fills in the first three fields. Returns 0 or -errno. */
int anyv_proxy_bind(int fd, struct anyv_proxy_name *name);
bool anyv_proxy_read_name(int fd, struct anyv_proxy_name *name);
bool anyv_is_proxy(int fd);
/* If the process has none now, that call stops asking the kernel until the process makes one. */
void anyv_proxy_look_once(void);

/* The first tells the second what a close is to mean. It does nothing for another descriptor. */
void anyv_proxy_note_linger(int fd, const struct linger *linger);
bool anyv_proxy_resets(int inode);

/* A listener's proxy receives its connections' proxies as messages. */
void anyv_proxy_offer(int listener_end, int proxy);

/* These have libc's convention. */
int anyv_proxy_accept(int fd, struct sockaddr *address, socklen_t *length, int flags);
int anyv_proxy_address(int fd, bool peer, struct sockaddr *address, socklen_t *length);
ssize_t anyv_proxy_receive_all(int fd, struct msghdr *message, int flags);
