#!/bin/bash
# anyverbs matrix. The first argument names the case.
# shellcheck disable=SC2016 # Inner shells expand what is in single quotes.
# shellcheck source=tests/harness/checks.sh
source ./checks.sh

# A sanitized build would turn the signal into a report and an abort.
export ASAN_OPTIONS=handle_segv=0
# Most of these programs send nothing.
export ANYVERBS_EXPECT_TRAFFIC=0

# matrix STATUS ARGUMENT...: stdout goes to `client`, and stderr to `server`.
matrix() {
	local status=0
	anyverbs matrix "${@:2}" >client 2>server || status=$?
	((status == $1)) || fail_with_output "status $status, not $1, from: ${*:2}"
}

# once STATUS ARGUMENT...
once() {
	matrix "$1" --adapter rxe --seeds 1 "${@:2}"
}

xpath() {
	xmllint --xpath "string($1)" out.xml
}

table() {
	local script='echo "$ANYVERBS_SEED"; echo "$ANYVERBS_DEVICES device"
		! ibv_devinfo -v | grep -q ATOMIC_NONE || [ "$ANYVERBS_SEED" = 8 ]'
	local command status=0
	matrix 1 --adapter rxe --seed 7 --adapter=e810 --devices 1 --junit out.xml -- sh -c "$script"
	expect client '^rxe +pass +3/3 '
	expect client '^e810 +FAIL +1/3 '
	equal "$(grep -A1 '^FAIL' client | xargs)" 'FAIL e810 (seeds 7, 9) status 1, after: 1 device'
	expect client '^6 runs: 4 passed, 2 failed$'
	expect server '^4 of 6 runs done, 1 failed$'
	equal "$(xpath 'concat(count(//testcase), "|", //testsuite/@failures, "|", //testcase[failure][2]/@name)')" \
		'6|2|e810, seed 9'
	command=$(grep -A2 '^FAIL' client | tail -n 1)
	eval "$command" >again || status=$?
	equal "$status: $(xargs <again)" '1: 7 1 device'

	matrix 0 --json -j2 true
	equal "$(jq -c '[.runs[] | select(.adapter == "strict") | .seed]' client)" '["1","2","3"]'
	equal "$(jq -r '.runs[] | select(.seed == "1") | .adapter' client | xargs)" \
		'connectx connectx-ib connectx-3 e810 broadcom qedr rxe strict'

	matrix 0 --seeds 1 --net lo true
	expect server '^anyverbs: leaving out connectx-ib: --net '
	expect client '^connectx +pass '
	ANYVERBS_ADAPTER=E810 matrix 0 --json true
	equal "$(jq -c '[.runs[].adapter] | unique' client)" '["e810"]'

	anyverbs run --adapter e810 -- ibv_devinfo -v >'our adapter.txt'
	matrix 1 --adapter 'our adapter.txt' --seeds 1 -- sh -c "$script"
	expect client "^  anyverbs run --private --check --adapter 'our adapter.txt' --seed 1 -- sh "
}

causes() {
	# The script hides the report and the status.
	matrix 1 --adapter rxe --adapter connectx --seeds 1 --junit out.xml -- sh -c 'checking_misuse null_cq faulty 2>/dev/null; true'
	equal "$(grep ^FAIL client)" 'FAIL rxe, connectx'
	expect client '^  null-argument: '
	[[ $(xpath //system-out) == *' null_cq at '*misuse.c:* ]] || fail "the report has no source line"
	once 1 -- anyverbs run --private --check -- checking_misuse null_cq faulty
	expect client '^  null-argument: '
	matrix 1 --adapter rxe -- sh -c 'echo "at 0xa$ANYVERBS_SEED"; exit $((ANYVERBS_SEED % 2 + 1))'
	equal "$(grep ^FAIL client | xargs)" 'FAIL rxe (seeds 1, 3) FAIL rxe (seed 2)'
	once 1 --fault call=ibv_create_cq -- checking_sloppy brittle
	expect client '^  died of SIGSEGV'
	once 1 --timeout 0.1 -- yes
	expect client '^  still running after 0.1 s'
	matrix 1 --adapter e810 --seeds 1 -- wide_gather
	expect client '^  status 1, after: .*max_send_sge is 16; adapter e810 allows 6'
	# The capture has every run, though the last sends nothing, and a mere look leaves it alone.
	matrix 1 --adapter rxe --adapter e810 --seeds 1 --pcap all.pcap -- wide_gather
	anyverbs doctor --pcap all.pcap >/dev/null
	anyverbs sysfs --once --pcap all.pcap sys
	(($(wc -c <all.pcap) > 24)) || fail "the capture has only its header"

	once 0 -- checking_sloppy careful
	expect client '^1 run: 1 passed, 0 failed; --check gave [0-9]+ warnings?, which --verbose shows$'
	once 0 --verbose -- checking_sloppy careful
	expect server ': warning: leak: '
}

# Neither output nor arguments can break out of XML, JSON, a terminal or a command.
bytes() {
	local word=$'a\'b"<&$(touch hacked)\e[2J\xff\n' shown='<a href="&amp;">]]>\x00\x1b[2J\xff\xc2\x9b\xef\xbf\xbf\xed\xa0\x80é\x0d.'
	printf '%b' 'first\r\n' "$shown" >noise
	once 1 --json --junit out.xml -- sh -c 'cat noise; printf %s "$0" >word; exit 1' "$word"
	equal "$(jq -r '.runs[0].output' client)" "first"$'\n'"$shown"
	equal "$(xpath //system-out)" "first"$'\n'"$shown"
	equal "$(xpath //failure/@message)" "status 1, after: $shown"
	rm word
	bash -c "$(xpath //failure | tail -n 1)" >/dev/null || true
	equal "$(cat word && echo .)" "$word."
	[[ ! -e hacked ]] || fail "an argument ran as a command"
	once 1 --verbose -- sh -c 'cat noise; exit 1' "$word"
	grep -qxF "  status 1, after: $shown" client || fail_with_output "the cause is not escaped"
	grep -qxF "$shown" server || fail_with_output "the output is not escaped"

	once 1 --json -- sh -c 'seq 200000; exit 1'
	equal "$(jq -r '.runs[0].output' client | sed -n '1p; /^200000$/p; /^100000$/p' | xargs)" \
		'[the start was dropped] 200000'
}

# No run can end until all have begun, and the first ends last.
at_once() {
	mkdir begun
	matrix 0 --adapter rxe -j 3 --json -- sh -c 'echo "$ANYVERBS_FABRIC" >"begun/$ANYVERBS_SEED"
		until [ "$(cat begun/* | wc -l)" = 3 ]; do sleep 0.02; done
		until [ "$ANYVERBS_SEED" != 1 ] || [ ! -e "$(cat begun/3)" ]; do sleep 0.02; done'
	equal "$(sort -u begun/* | wc -l)" 3
	equal "$(jq -r '[.runs[].seed] | join(" ")' client)" '1 2 3'
	TERM=xterm script -qec 'anyverbs matrix --adapter rxe true' /dev/null >client
	expect client $'1 of 3 runs done, 0 failed\r\e\\[K'
}

# Each run leaves a daemon that ignores SIGTERM, and a launcher with a fabric of its own.
write_litterer() {
	cat >litterer <<'END'
echo "$ANYVERBS_FABRIC" "${ANYVERBS_CHECK_SOCKET%/*}" /proc/$$ >>litter
setsid -f sh -c 'trap "" TERM; echo /proc/$$ >>litter; exec sleep 200'
anyverbs run --private -- sh -c 'echo "$ANYVERBS_FABRIC" /proc/$$ >>litter; exec sleep 200'
END
}

is_clean() {
	local path
	for path in $(<litter); do
		[[ ! -e $path ]] || return 1
	done
}

interrupts() {
	local signal job status
	write_litterer
	set -m # a job is then a group, as on a terminal
	for signal in INT KILL; do
		: >litter
		anyverbs matrix -j 2 -- sh litterer >client 2>server &
		job=$! status=0
		until (($(wc -l <litter) == 6)); do sleep 0.02; done
		kill -$signal -- -$job
		wait $job || status=$?
		equal $status $((128 + $(kill -l $signal)))
		[[ $signal == INT ]] || until is_clean || ((SECONDS > 100)); do sleep 0.02; done
		is_clean || fail "SIG$signal left some of: $(<litter)"
		equal "$(wc -l <litter)" 6
	done
}

# Seed 1 fails, in a directory that it makes anew. Seed 2 ends the job, from behind `timeout`.
cut_short() {
	cat >job <<-'END'
		ulimit -c "$(ulimit -Hc)"
		if [ "$ANYVERBS_SEED" = 1 ]; then
			rm -r out && mkdir out
			echo 'test 7 ... anyverbs[1]: the cause'
			echo 'a test has failed'
			exit 1
		fi
		timeout 100 sh -c 'trap "touch told; exit" TERM; kill "$(cat matrix-pid)"; sleep 100 & wait'
		true
	END
	mkdir out
	local status=0
	sh -c 'echo $$ >matrix-pid; exec anyverbs matrix --adapter rxe --junit out/r.xml -- sh -e job' \
		>client 2>server || status=$?
	equal $status 143
	expect client '^  status 1, after: the cause$'
	equal "$(xmllint --xpath 'count(//failure)' out/r.xml)" 1
	[[ -e told ]] || fail "a process outside the run's group got no SIGTERM"
}

refusals() {
	refused 125 'no program to run' matrix
	refused 125 '--seeds is "0"; it takes a number from 1' matrix --seeds 0 true
	refused 125 '--jobs is "many"' matrix -jmany true
	refused 125 '-j needs a value' matrix -j -- true
	refused 125 'would not be below 2\^64' matrix --seed 18446744073709551615 true
	refused 125 'each run a private one' matrix --fabric other true
	refused 125 'only one run at a time can have the UDP port' matrix -j 2 --net lo true
	refused 125 'nosuch' matrix --adapter rxe --adapter nosuch touch ran
	refused 125 '--junit is "absent/out.xml", .*No such file' matrix --junit absent/out.xml touch ran
	[[ ! -e ran ]] || fail "the program ran"
	refused 125 '--junit is "/dev/full", .*No space' matrix --adapter rxe --junit /dev/full true
	refused 127 'cannot run "./absent"' matrix ./absent
	equal "$(wc -l <client)" 1
}

"$@"
