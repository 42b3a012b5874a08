/* Connected sockets on loopback, for programs that run under --sockets. */
#pragma once

#include "harness/check.h"

#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define AF_INET_SDP 27
#define PATIENCE_MS 20000

enum { SOME = 50000 };

enum kind {
	KERNEL, /* made by raw system calls, which the library does not see */
	MOVED,	/* TCP */
	NATIVE, /* AF_INET_SDP */
};

extern const char *const kind_names[];

int open_socket(enum kind kind);
int open_listener(enum kind kind, struct sockaddr_in *address);
int accept_one(enum kind kind, int listener);
/* ends[0] has connected and ends[1] was accepted. Neither has been used. */
void open_pair(enum kind kind, int ends[2]);
/* Exchanges bytes until neither direction goes through the kernel. */
void wait_for_sdp(const int ends[2]);
void open_sdp_pair(enum kind kind, int ends[2]);
/* Exchanges bytes for long enough for any move. */
void expect_no_move(const int ends[2]);
/* What has come through the kernel: 0 on a native socket. */
uint64_t kernel_bytes(int fd);

/* The bytes of an endless stream that never repeats soon. */
void fill(void *to, uint64_t position, size_t length);
void put(int fd, uint64_t position, size_t length);
void expect(int fd, uint64_t position, size_t length);
void expect_end(int fd);

short await_events(int fd, short events);
/* Starts a process that connects and runs `client`. Returns the accepted end. */
int with_client(enum kind kind, void (*client)(int fd), pid_t *pid);
/* For one thread at a time, which is to be cancelled. */
pthread_t start_cancellable(void *(*run)(void *), void *argument);
void fork_briefly(void);
void await_child(pid_t child);
uint64_t now_ms(void);

struct test_case {
	const char *name;
	void (*run)(enum kind kind);
	bool only_tcp;
};

#define CASE(name) \
	{ \
#name, name, false \
	}
#define TCP_CASE(name) \
	{ \
#name, name, true \
	}

/* Each ends with an empty one. */
extern const struct test_case waiting_cases[], process_cases[], shared_cases[], unseen_cases[],
	confined_cases[];
/* A case that needs root. */
void keep_capabilities(enum kind kind);
