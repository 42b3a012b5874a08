#!/bin/bash
# Other ways to load and to watch a program. The first argument names the case.
# shellcheck source=tests/harness/checks.sh
source ./checks.sh

dlopen() {
	run dlopen_client
	expect client '^anyv0 is active'
	# As a program that clears LD_PRELOAD for its children would leave it.
	run env -u LD_PRELOAD dlopen_client
	expect client '^anyv0 is active'
}

nccl() {
	run nccl_client
	expect client '^768 messages verified'
	ANYVERBS_LINK_LAYER=ib run nccl_client
	expect client '^768 messages verified'
}

# exchange COMMAND...: the command ends with the program.
exchange() {
	serve "$@" server "$host"
	connect "$@" client "$host"
	expect server '^verified'
	expect client '^verified'
}

asan() {
	ASAN_OPTIONS=detect_leaks=1 exchange exchange_asan
}

valgrind() {
	exchange valgrind -q --error-exitcode=9 --leak-check=full --child-silent-after-fork=yes exchange
	reject server '^(==|--)[0-9]+(==|--) '
	reject client '^(==|--)[0-9]+(==|--) '
}

"$@"
