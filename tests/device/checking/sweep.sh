#!/bin/bash
# anyverbs sweep. The first argument names the case.
# shellcheck source=tests/harness/checks.sh
source ./checks.sh

# A sanitized build would turn the signal into a report and an abort.
export ASAN_OPTIONS=handle_segv=0

wrapper=()

# sweep STATUS ARGUMENT...
sweep() {
	local status=0
	"${wrapper[@]}" anyverbs sweep "${@:2}" >"$scratch/client" 2>&1 || status=$?
	((status == $1)) || fail_with_output "status $status, not $1, from: ${*:2}"
}

# The command that follows the line with that verdict.
command_after() {
	grep -A1 "^$1 " "$scratch/client" | tail -n 1
}

one_process() {
	local status=0
	sweep 0 -- checking_sloppy careful
	expect client '^5 runs: 0 crashed, 0 hung, 0 leaked, 5 fine$'
	sweep 1 --timeout 2 -- checking_sloppy careless "it's \$odd" $'line\nbreak'
	expect client '^crash  ibv_create_cq #1: checking_sloppy died of SIGSEGV$'
	expect client '^hang   ibv_alloc_pd #1: checking_sloppy was still running after 2 s$'
	expect client '^leak   ibv_reg_mr #1: checking_sloppy left 1 PD$'
	expect client '^5 runs: 1 crashed, 1 hung, 1 leaked, 2 fine$'
	eval "set -- $(command_after crash)"
	equal "$5|$9|${10}" "call=ibv_create_cq,nth=1,errno=ENOMEM|it's \$odd|"$'line\nbreak'
	ulimit -c 0
	"$@" 2>/dev/null || status=$?
	equal "$status" 139
}

# The script hides its children's statuses, and they have one name.
pair() {
	local script='checking_sloppy careful; checking_sloppy brittle; echo "second $?"'
	sweep 1 -- sh -c "$script"
	expect client '^crash  ibv_create_cq #1 in process 2: checking_sloppy \(process 2\) died of SIGSEGV$'
	expect client '^10 runs: 1 crashed, 0 hung, 0 leaked, 9 fine$'
	ulimit -c 0
	equal "$(eval "$(command_after crash)" 2>/dev/null)" 'second 139'
}

# A stock server and its client. The script ends a server that nobody has reached.
rdma_pair() {
	cat >pair <<'END'
source ./pair.sh
start_server rdma_server
rdma_client -s 127.0.0.1 || stop_server
wait
END
	anyverbs sweep -- bash pair >"$scratch/client" 2>&1 || true
	expect client '^Failing each of [0-9]+ set-up calls in 2 processes'
	expect client '^[0-9]+ runs: 0 crashed, 0 hung, '
	reject client 'never reached'
}

# As in a container that refuses ptrace, which the leak sanitizer needs too.
without_ptrace() {
	wrapper=(strace -f -o /dev/null -e trace=ptrace -e inject=ptrace:error=EPERM)
	ASAN_OPTIONS+=:detect_leaks=0
	sweep 1 -- sh -c 'checking_sloppy brittle; exit $?'
	expect client 'cannot follow "checking_sloppy" with ptrace'
	expect client '^crash  ibv_create_cq #1: the program died of SIGSEGV$'
	expect client '^5 runs: 1 crashed, 0 hung, 0 leaked, 4 fine$'
	# One failure leaves the script waiting.
	# shellcheck disable=SC2016 # The inner shell expands them.
	sweep 0 -- bash -c '[[ $ANYVERBS_FAULT == *ibv_reg_mr* ]] && wait=60; checking_sloppy careful; sleep "${wait-0}"'
	expect client '^strand ibv_reg_mr #1: checking_sloppy ended'
}

# Runs that overlap are reported in the order of their calls.
reports() {
	local status=0
	anyverbs sweep -j 3 --json --junit out.xml -- checking_sloppy brittle >out.json || status=$?
	equal $status 1
	equal "$(jq -c '[.passed, .failed, .skipped, [.runs[].call]]' out.json)" \
		'[4,1,0,["ibv_get_device_list","ibv_open_device","ibv_create_cq","ibv_alloc_pd","ibv_reg_mr"]]'
	equal "$(jq -r '.runs[2] | [.result, .verdict, .cause, .nth, .process] | join("|")' out.json)" \
		'failed|crash|checking_sloppy died of SIGSEGV|1|1'
	equal "$(xmllint --xpath 'concat(count(//testcase), "|", //testsuite/@failures, "|",
		//testcase[failure]/@name, "|", //failure/@type)' out.xml)" '5|1|ibv_create_cq #1|crash'
	equal "$(xmllint --xpath 'string(//failure)' out.xml)" "$(jq -r '.runs[2] | .cause, .reproduce' out.json)"
	# Only the clean run makes the calls.
	# shellcheck disable=SC2016 # The inner shell expands it.
	sweep 0 --junit out.xml -- sh -c '[ "$ANYVERBS_FAULT" ] || exec checking_sloppy careful'
	equal "$(xmllint --xpath 'concat(count(//skipped), "|", //testsuite/@skipped)' out.xml)" '5|5'
	# The third run ends the sweep, which has nowhere to print.
	# shellcheck disable=SC2016 # The inner shells expand them.
	sh -c 'echo $$ >sweep-pid; exec anyverbs sweep --junit out.xml -- bash -c "$0" <&- >&-' \
		'[[ $ANYVERBS_FAULT != *create_cq* ]] || { kill "$(<sweep-pid)"; sleep 100; }
		exec checking_sloppy careful' || status=$?
	equal "$status $(xmllint --xpath 'count(//testcase)' out.xml)" '143 2'
}

refusals() {
	sweep 125 -- true
	expect client 'made no verbs or CM set-up call'
	sweep 125 -- sh -c 'echo broken; exit 3'
	expect client '^broken$'
	expect client 'with no fault, the program ended with status 3'
	sweep 125 --timeout=0.05 -- sleep 100
	expect client 'did not end within --timeout'
	sweep 125 --timeout soon -- true
	expect client '"soon"; it takes seconds'
	sweep 125 --fabric "$scratch/other" -- true
	expect client 'each run a private one'
}

"$@"
