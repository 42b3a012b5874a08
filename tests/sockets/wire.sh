#!/bin/bash
# wire.sh BUILD: TCP under --sockets between two machines. Runs under `two-hosts`.
set -euo pipefail
# shellcheck source=scripts/pair.sh
source "$(dirname "$(realpath "$0")")/../../scripts/pair.sh"
scratch=${SCRATCH:?}
unset "${!ANYVERBS_@}"
PATH=$(realpath "$1")/bin:$PATH
touch "$scratch/client"

left=(ip netns exec left anyverbs run --sockets --fabric "$scratch/left" --net wire0 --)
right=(ip netns exec right anyverbs run --sockets --fabric "$scratch/right" --net wire0 --)
redis=(-h 198.51.100.2 -p 6379)

received() {
	anyverbs ps --fabric "$scratch/right" --json |
		jq '[.processes[].meters.sdp.bytes_received] | add // 0'
}

# The server's count of its clients, the one that asks included.
await_clients() {
	local deadline=$((SECONDS + 60))
	until ip netns exec left redis-cli "${redis[@]}" info clients | grep "^connected_clients:$1\b"; do
		((SECONDS < deadline)) || fail_with_output "the server never had $1 clients"
		sleep 0.1
	done
}

start_server "${right[@]}" redis-server --bind 198.51.100.2 --protected-mode no --save '' --dir "$scratch"
await_clients 1
run_client "${left[@]}" redis-benchmark "${redis[@]}" -t set -n 1000 -c 2 -d 10000 --csv
(($(received) > 1000000)) || fail_with_output "only $(received) bytes went over SDP"

# Only the kernel's connection says that a process on another machine has died.
before=$(received)
"${left[@]}" redis-cli "${redis[@]}" -r -1 -i 0.05 ping >"$scratch/client" &
for ((tries = 0; $(received) < before + 20; tries++)); do
	((tries < 600)) || fail_with_output "the connection never moved"
	sleep 0.05
done
# The probe fails at once, in place of after four seconds of retries.
anyverbs fault --fabric "$scratch/right" completion=write,status=retry_exc_err
kill -KILL $!
await_clients 1
