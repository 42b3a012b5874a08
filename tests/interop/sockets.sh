#!/bin/bash
# sockets.sh BUILD [REGEX]
#
# In one boot: our rsockets against rdma-core's on Linux Soft-RoCE, `anyverbs ping` against rping,
# and the completion engine on rxe itself. REGEX picks cases by name.
# shellcheck source=tests/interop/guest.sh
source "$(dirname "$0")/guest.sh"
wanted=${1-} cases=0 failures=0
tool=(ip netns exec lab "$build/bin/anyverbs")

# These programs print most errors and still succeed.
complaint='error|fail|mismatch|r(send|recv|poll|iowrite|iomap|connect):|anyverbs\['

# judge NAME STATUS EXPECTED: one of the two logs must have EXPECTED.
judge() {
	cases=$((cases + 1))
	if (($2 == 0)) && grep -qE "$3" ours.log guest.log && ! grep -qiE "$complaint" ours.log guest.log; then
		echo "ok     $1 ($((SECONDS - start)) s)"
	else
		echo "FAILED $1: the statuses add up to $2"
		tail -n 20 ours.log guest.log
		failures=$((failures + 1))
	fi
	start=$SECONDS
}

# we_serve NAME EXPECTED CLIENT SERVER...: CLIENT is one word. A udpong server never ends.
we_serve() {
	local status=0 process
	[[ $1 =~ $wanted ]] || return 0
	"${@:4}" >ours.log 2>&1 &
	process=$!
	wait_until_idle $process
	in_guest "$3" >guest.log || status=$?
	if [[ $1 == udpong* ]]; then
		uses_rdma || status=1
		kill $process
		wait $process || true
	else
		timeout 10 tail -s 0.02 --pid $process -f /dev/null || kill -KILL $process
		wait $process || status=$((status + $?))
	fi
	judge "$1.ours-serves" "$status" "$2"
}

# rxe_serves NAME EXPECTED SERVER CLIENT...
rxe_serves() {
	local status=0
	[[ $1 =~ $wanted ]] || return 0
	tell_guest serve "$3"
	await_file "$number.ready"
	timeout -k 2 "$limit" "${@:4}" >ours.log 2>&1 || status=$?
	await_file "$number.status"
	cp "$number.guest" guest.log
	judge "$1.rxe-serves" $((status + $(<"$number.status"))) "$2"
}

uses_rdma() {
	"${tool[@]}" ps --fabric "$SCRATCH/fabric" --json |
		jq -e '[.processes[].meters.rsocket.datagrams_sent_ud] | add > 0' >/dev/null
}

# both_roles NAME PROGRAM...
both_roles() {
	local expected='^custom +[0-9]'
	we_serve "$1" "$expected" "${*:2} -s 192.0.2.1" "${ours[@]}" "${@:2}" -b 192.0.2.1
	rxe_serves "$1" "$expected" "${*:2} -b 192.0.2.2" "${ours[@]}" "${@:2}" -s 192.0.2.2
}

# Its server never ends, and listens nowhere that the agent looks.
udpong_against_rxe() {
	local status=0
	[[ udpong =~ $wanted ]] || return 0
	cat >udpong.sh <<-'SCRIPT'
		udpong -b 192.0.2.2 -T b &
		until ss -Hlun | grep -q :7174; do sleep 0.1; done
		: >udpong.ready
		until [ -e udpong.done ]; do sleep 0.1; done
		rdma statistic show link rxe0/1
		kill $!
	SCRIPT
	tell_guest connect sh udpong.sh
	await_file udpong.ready
	timeout -k 2 "$limit" "${ours[@]}" udpong -s 192.0.2.2 -T e -S 1000 -C 100 >ours.log 2>&1 || status=$?
	touch udpong.done
	await_file "$number.status"
	cp "$number.guest" guest.log
	judge udpong.rxe-serves "$status" '^custom +1000 '
}

engine_on_rxe() {
	local status=0
	[[ engine =~ $wanted ]] || return 0
	: >ours.log
	cp "$build/tests/engine/engine_stress" .
	in_guest ./engine_stress rxe0 >guest.log || status=$?
	judge engine "$status" ''
}

make_lab
boot
start=$SECONDS
# Small buffers make both ends reuse every segment, and 500 messages use up the first credits.
both_roles rstream.large rstream -T v -T b -B 20000 -S 100000 -I 2 -C 3
both_roles rstream.small rstream -T v -T a -T b -S 10 -I 1 -C 500
both_roles riostream riostream -T v -T b -S 100000 -I 3 -C 1
we_serve udpong '^custom +1000 ' 'udpong -s 192.0.2.1 -T e -S 1000 -C 100' "${ours[@]}" udpong -b 192.0.2.1 -T b
udpong_against_rxe

rounds=(-C 20 -S 5000 -V -v)
we_serve ping 'ping data: rdma-ping-19:' "rping -c -a 192.0.2.1 ${rounds[*]}" \
	"${tool[@]}" ping "${wire[@]}" -s -a 192.0.2.1 -C 20 -S 5000 -V
rxe_serves ping 'ping data: rdma-ping-19:' 'rping -s -a 192.0.2.2 -C 20 -S 5000 -V' \
	"${tool[@]}" ping "${wire[@]}" -c -a 192.0.2.2 "${rounds[@]}"
engine_on_rxe

((cases)) || fail "no case matches $wanted"
((failures == 0)) || fail "$failures of $cases cases failed"
