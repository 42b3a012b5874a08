#!/bin/bash
# wire.sh BUILD: between two machines, TCP stays TCP and AF_INET_SDP crosses the wire. Runs under `two-hosts`.
set -euo pipefail
# shellcheck source=tests/harness/pair.sh
source "$(dirname "$(realpath "$0")")/../../harness/pair.sh"
scratch=${SCRATCH:?}
unset "${!ANYVERBS_@}"
PATH=$(realpath "$1")/bin:$PATH
touch "$scratch/client"

left=(ip netns exec left anyverbs run --sockets --fabric "$scratch/left" --net wire0 --)
right=(ip netns exec right anyverbs run --sockets --fabric "$scratch/right" --net wire0 --)

start_server "${right[@]}" redis-server --bind 198.51.100.2 --protected-mode no --save '' --dir "$scratch"
run_client "${left[@]}" redis-benchmark -h 198.51.100.2 -t set -n 1000 -c 2 -d 10000 --csv
[[ ! -e $scratch/right/anyverbs-members ]] || fail_with_output "a TCP server joined the fabric"
stop_server

start_server "${right[@]}" qperf
run_client "${left[@]}" qperf 198.51.100.2 --time 1 sdp_lat
grep -Eq 'latency += +[0-9.]+ [num]?s' "$scratch/client" || fail_with_output "qperf gave no result"
[[ -e $scratch/right/anyverbs-members ]] || fail_with_output "an SDP server did not join the fabric"
stop_server

# What was written before _exit() arrives. Family 27 is AF_INET_SDP.
perl=(perl -MSocket -MPOSIX -e 'socket(S, 27, SOCK_STREAM, 0);'
	-e 'use constant AT => pack_sockaddr_in(7000, inet_aton("198.51.100.2"));')
# shellcheck disable=SC2016 # Perl's variables
start_server "${right[@]}" "${perl[@]}" -e 'bind(S, AT) && listen(S, 1) && accept(C, S) or die;' \
	-e '$all += $got, select(undef, undef, undef, 0.005) while $got = sysread(C, $_, 65536);' \
	-e 'exit(!defined $got || $all != 1 << 20)'
run_client "${left[@]}" "${perl[@]}" -e 'connect(S, AT) or die; syswrite(S, "x" x 1024) for 1..1024; _exit(0)'
wait "$server" || fail_with_output "bytes were lost at _exit"

# So does what a blocking write has accepted, when the writer is killed. At this MTU it is more
# than a first congestion window.
ip -n left link set wire0 mtu 1500
ip -n right link set wire0 mtu 1500
# shellcheck disable=SC2016
start_server "${right[@]}" "${perl[@]}" -e 'bind(S, AT) && listen(S, 1) && accept(C, S) or die; alarm 10;' \
	-e '$all += sysread(C, $_, 65536) || die while $all < 60000'
run_client "${left[@]}" sh -c '"$@"; [ $? = 137 ]' - "${perl[@]}" \
	-e 'connect(S, AT) or die; syswrite(S, "x" x 60000) == 60000 and kill KILL => $$'
wait "$server" || fail_with_output "bytes were lost with a killed writer"

# A writer that is slow to use its chance gets through to a peer that is slow to answer.
# shellcheck disable=SC2016
start_server "${right[@]}" "${perl[@]}" -e 'bind(S, AT) && listen(S, 1) && accept(C, S) or die;' \
	-e 'sysread(C, $byte, 1) or die for 1..3'
# shellcheck disable=SC2016
ANYVERBS_FAULT=packet=delay,by=60ms run_client "${left[@]}" "${perl[@]}" -e 'connect(S, AT) or die;' \
	-e 'vec($set, fileno(S), 1) = 1; for (1..6) { select(undef, $ready = $set, undef, undef);' \
	-e 'select(undef, undef, undef, 0.03); exit if ($sent += send(S, "x", MSG_DONTWAIT)) == 3 } die'
wait "$server" || fail_with_output "a slow writer's bytes were lost"

# A non-blocking write loses nothing either, though the network has begun to lose everything. Each
# end keeps a byte in a file for each that it has passed.
# shellcheck disable=SC2016
start_server "${right[@]}" "${perl[@]}" -e 'bind(S, AT) && listen(S, 1) && accept(C, S) or die;' \
	-e 'open(F, ">", shift) or die; syswrite(F, $_) while sysread(C, $_, 65536); sleep 60' "$scratch/read"
# shellcheck disable=SC2016
"${left[@]}" "${perl[@]}" -e 'connect(S, AT) && open(F, ">", shift) or die; alarm 60;' \
	-e 'send(S, "x", MSG_DONTWAIT) and syswrite(F, "x") until select(undef, undef, undef, 0.001)' \
	"$scratch/written" &
writer=$!
eventually test -s "$scratch/written"
ip -n left neighbour replace 198.51.100.2 lladdr 02:00:00:00:00:99 dev wire0
sleep 0.5
kill -KILL "$writer"
wait "$writer" || true
eventually cmp -s -n "$(stat -c %s "$scratch/written")" "$scratch/written" "$scratch/read"
stop_server
