#!/bin/bash
# cases.sh BUILD CASE [ARGUMENT...]: bridges between real clients and servers. It runs under
# tests/harness/isolated, so every port is its own.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
build=$1 scratch=${SCRATCH:?}
# shellcheck source=tests/harness/pair.sh
source "$here/../../harness/pair.sh"
# shellcheck source=tests/harness/bridges.sh
source "$here/../../harness/bridges.sh"
unset "${!ANYVERBS_@}"
export LC_ALL=C
anyverbs=$build/bin/anyverbs writer=$build/tests/bridge_writer
run=("$anyverbs" run --fabric "$scratch/fabric" --)
initiator=(-i "$iqn:client")

# client COMMAND...
client() {
	timeout -k 2 60 "$@" >"$scratch/client.log" 2>&1 || fail_with_output "status $? from: $*"
}

# expect NAME REGEX
expect() {
	logged "$@" || fail_with_output "$1 did not print: $2"
}

# drain_quietly NAME...: none of them has had anything to complain of.
drain_quietly() {
	local name
	for name; do
		drain_bridge "$name"
		! grep -vE 'listening on|draining' "$scratch/$name.log" || fail "$name complained"
	done
}

# meter NAME LABEL
meter() {
	"$anyverbs" ps --json --fabric "$scratch/fabric" |
		jq ".processes[] | select(.pid == ${daemon[$1]}) | .meters.bridge.$2"
}

# meter_is NAME LABEL VALUE
meter_is() {
	[[ $(meter "$1" "$2") == "$3" ]]
}

is_stopped() {
	! grep -qs '^State:.[^T]*$' /proc/"${daemon[$1]}"/task/*/status
}

# chain 9p|iser: TCP port 1002, the bridge `near`, RDMA, the bridge `far`, and the server on 1000.
# Sets $server, and the writer's $target and $file.
chain() {
	if [[ $1 == 9p ]]; then
		start_diod 1000
		server=diod target=1002 file=$scratch/export/records
	else
		start_tgtd 1000
		add_target iscsi 1 1G
		server=tgtd target=iscsi://127.0.0.1:1002/$iqn:1/1 file=$scratch/disk1
	fi
	protocol=$1
	start_far
	start_near
}

start_far() {
	start_bridge far "$protocol" rdma://127.0.0.1:1001 tcp://127.0.0.1:1000
}

start_near() {
	start_bridge near "$protocol" tcp://127.0.0.1:1002 rdma://127.0.0.1:1001
}

case_9p() {
	local msize readers=()
	chain 9p
	client "$writer" "$target" "$file" 64
	head -c 1000003 /dev/urandom >"$scratch/export/odd"
	for msize in 4096 8191 65536 4194304; do
		diodcat -s 127.0.0.1:1002 -a "$scratch/export" -m $msize odd >"$scratch/$msize" &
		readers+=($!)
	done
	wait "${readers[@]}"
	for msize in 4096 8191 65536 4194304; do
		cmp "$scratch/$msize" "$scratch/export/odd"
	done
	client diodls -s 127.0.0.1:1002 -a "$scratch/export" -l
	expect client ' 1000003 .* odd'
	(($(meter far bytes_to_client) > 4000012 && $(meter near accepted) == 6)) ||
		fail "the counters are wrong"
	drain_quietly near far
}

# Each way to send a write's first bytes, and a server whose PDUs are small.
case_iser() {
	local number
	chain iser
	add_target iscsi 2 1G InitialR2T=No MaxRecvDataSegmentLength=262144
	add_target iscsi 3 1G InitialR2T=No ImmediateData=No
	add_target iscsi 4 1G ImmediateData=No MaxRecvDataSegmentLength=512 MaxBurstLength=65536
	for number in 1 2 3 4; do
		client "$writer" "iscsi://127.0.0.1:1002/$iqn:$number/1" "$scratch/disk$number" 56
	done
	client iscsi-ls --show-luns iscsi://127.0.0.1:1002
	expect client "^Target:$iqn:4 Portal:127.0.0.1:1002,1\$"
	client iscsi-test-cu --dataloss --fail --normal "$target" \
		--test iSCSI.iSCSITMF,iSCSI.iSCSIResiduals.Read10Residuals,SCSI.Inquiry
	expect client 'tests +10 +10 +10 +0'

	tgt_admin --lld iscsi --mode account --op new --user someone --password a-test-secret
	tgt_admin --lld iscsi --mode account --op bind --tid 1 --user someone
	client iscsi-readcapacity16 --size "${target/\/\////someone%a-test-secret@}"
	expect client '^1073741824$'
	! iscsi-readcapacity16 "$target" 2>"$scratch/client.log" || fail "it logged in without CHAP"
	expect client 'Authentication failure'
	drain_quietly near far
}

# iser_tools PORT TARGET_NUMBER
iser_tools() {
	local url=iser://127.0.0.1:$1/$iqn:$2/1
	client "${run[@]}" iscsi-inq "${initiator[@]}" "$url"
	expect client '^Product:VIRTUAL-DISK'
	client "${run[@]}" iscsi-readcapacity16 "${initiator[@]}" --size "$url"
	expect client '^1073741824$'
	client "${run[@]}" iscsi-test-cu "${initiator[@]}" --dataloss --fail --normal \
		--test SCSI.Write10.Simple "$url"
	expect client 'tests +1 +1 +1 +0'
	client "${run[@]}" "$writer" "$url" "$scratch/disk$2" 32
}

# libiscsi's iSER tools on anyv0, with tgtd's iser driver and with the bridge.
case_libiscsi() {
	start_tgtd 1000 "${run[@]}"
	add_target iscsi 1 1G
	add_target iser 2 1G
	start_bridge far iser rdma://127.0.0.1:1001 tcp://127.0.0.1:1000
	iser_tools 1000 2
	iser_tools 1001 1
	drain_quietly far
}

# TCP clients reach tgtd's iser driver on anyv0.
case_tgtd() {
	start_tgtd 1000 "${run[@]}"
	add_target iser 2 1G
	start_bridge near iser tcp://127.0.0.1:1002 rdma://127.0.0.1:1000
	client iscsi-ls "${initiator[@]}" --show-luns iscsi://127.0.0.1:1002
	expect client '^Lun:1 +Type:DIRECT_ACCESS'
	client "$writer" "iscsi://127.0.0.1:1002/$iqn:2/1" "$scratch/disk2" 56
	drain_quietly near
}

# The writer looks for each acknowledged record in the server's file.
case_kill() {
	local victim acknowledged
	chain "$1"
	for victim in near far $server; do
		client "$writer" "$target" "$file" 1000 70 "${daemon[$victim]}"
		read -r acknowledged _ <"$scratch/client.log"
		((acknowledged > 20 && acknowledged < 1000)) || fail_with_output "it was not cut short"
		stop_daemon "$victim" || true
		# diod does not always survive a connection that is reset in the middle of writes.
		if [[ $server == diod && $victim != diod ]]; then
			stop_daemon diod || true
			start_diod 1000
		fi
		case $victim in
		near) start_near ;;
		far)
			eventually logged near 'closing the connection from .* the server'
			start_far
			;;
		*) eventually logged far 'closing the connection from .*the server' ;;
		esac
	done
	! "$writer" "$target" "$file" 1 2>/dev/null || fail "a dead server answered"
	eventually logged far 'cannot reach the server: Connection refused'
	drain_bridge far
	! "$writer" "$target" "$file" 1 2>/dev/null || fail "a dead bridge answered"
	eventually logged near 'cannot reach the server: Connection refused'
	drain_bridge near
}

# With the server stopped nothing is answered, and SIGTERM waits until all of it has been.
case_drain() {
	local name
	chain "$1"
	for name in near far; do
		start_daemon writer "$writer" "$target" "$file" 8 0
		eventually is_stopped writer
		kill -STOP "${daemon[$server]}"
		eventually is_stopped $server
		kill -CONT "${daemon[writer]}"
		eventually meter_is far in_flight 8
		meter_is near in_flight 8 || fail "the near bridge answered by itself"
		kill -TERM "${daemon[$name]}"
		eventually logged $name 'draining 1 connections'
		kill -CONT "${daemon[$server]}"
		wait "${daemon[writer]}" || fail_with_output "the writer failed"
		expect writer '^8 acknowledged'
		wait "${daemon[$name]}" || fail_with_output "status $? from the bridge"
		! logged $name closing || fail_with_output "the bridge complained"
		start_$name
	done

	# A second signal does not wait.
	start_daemon writer "$writer" "$target" "$file" 8 0
	eventually is_stopped writer
	kill -STOP "${daemon[far]}"
	eventually is_stopped far
	kill -CONT "${daemon[writer]}"
	eventually meter_is near in_flight 8
	kill -TERM "${daemon[near]}"
	eventually logged near draining
	! stop_daemon near INT || fail "the bridge left requests unanswered, and reported success"
	expect near 'stopping at once'
}

# The server answers and leaves. Most of its reply, an Rversion of 1 MiB, is then in the near bridge.
case_slow_client() {
	local socket protocol=9p
	echo 4096 16384 16384 >/proc/sys/net/ipv4/tcp_wmem
	cd "$scratch"
	printf '\0\0\x10\0\x65\xff\xff\0\0\x10\0' >reply
	head -c $(((1 << 20) - 11)) /dev/urandom >>reply
	start_daemon server socat TCP-LISTEN:1000,bind=127.0.0.1 SYSTEM:'head -c 13 >request; cat reply'
	eventually listens server 1000
	start_far
	start_near
	exec {socket}<>/dev/tcp/127.0.0.1/1002
	printf '\x0d\0\0\0\x64\xff\xff\0\0\x10\0\0\0' >&$socket
	eventually logged near 'the server disconnected$'
	client cmp - reply <&$socket
	exec {socket}>&-
	drain_bridge near
	drain_bridge far
}

# refused REGEX ARGUMENT...
refused() {
	local status=0
	"$anyverbs" bridge --fabric "$scratch/fabric" "${@:2}" 2>"$scratch/client.log" || status=$?
	((status == 125)) || fail_with_output "status $status from: ${*:2}"
	expect client "$1"
}

case_mistakes() {
	local from=rdma://127.0.0.1 to=tcp://127.0.0.1 first second
	refused 'name a protocol' --listen $from --to $to
	refused '"smb": expected nfs, iser or 9p' smb --listen $from --to $to
	refused 'one argument too many' 9p $from $to
	refused '--to is missing' 9p --listen $from
	refused 'one must be rdma:// and the other tcp://' 9p --listen $to --to $to
	for to in 127.0.0.1:564 udp://127.0.0.1 tcp:// tcp:/127.0.0.1 tcp://127.0.0.1/export /x; do
		refused 'expected rdma://ADDRESS' 9p --listen $from --to $to
	done
	refused 'port of --to is "65536"' 9p --listen $from --to tcp://127.0.0.1:65536

	# As Debian has it.
	printf '127.0.0.1 localhost\n::1 localhost\n' >"$scratch/hosts"
	mount --bind "$scratch/hosts" /etc/hosts
	start_diod 564
	start_bridge far ' 9P ' 'RDMA://[::1]/' $'tcp://localhost\r'
	start_bridge near 9p tcp://127.0.0.1:1002 'rdma://[::1]:5640' --connections 2
	! "$anyverbs" bridge 9p --fabric "$scratch/fabric" --listen tcp://127.0.0.1:1002 --to $from \
		2>"$scratch/client.log" || fail "two bridges listen on one port"
	expect client 'cannot listen on tcp://127.0.0.1:1002: Address already in use'
	exec {first}<>/dev/tcp/127.0.0.1/1002 {second}<>/dev/tcp/127.0.0.1/1002
	! "$writer" 1002 "$scratch/export/records" 1 2>/dev/null || fail "a third client got in"
	expect near 'refusing a connection from .*--connections'

	# Bad input closes its own connection, and never reaches the server.
	printf 'GET / HTTP/1.0\r\n\r\n' >&$first
	[[ ! $(cat <&$first) ]] || fail "nonsense was answered"
	expect near 'malformed 9P message from the client: its size is 542393671'
	exec {first}>&-
	eventually meter_is near connections 1
	meter_is far bytes_to_server 0 || fail "nonsense reached the server"
	client "$writer" 1002 "$scratch/export/records" 8
	exec {second}>&-
	drain_bridge near
	! logged far closing || fail_with_output "far complained"

	# A bridge that runs short fails one client, or makes it wait, and serves the next.
	start_bridge near 9p tcp://127.0.0.1:1002 'rdma://[::1]:5640' --fault call=ibv_reg_mr,nth=2
	! "$writer" 1002 "$scratch/export/records" 1 2>/dev/null || fail "a client needed no memory"
	expect near 'closing the connection from .*: cannot set it up'
	eventually meter_is near connections 0
	prlimit --pid "${daemon[near]}" --nofile=3:
	client "$writer" 1002 "$scratch/export/records" 8 &
	eventually logged near 'cannot accept a connection: Too many open files'
	prlimit --pid "${daemon[near]}" --nofile=1024:
	wait $!
	drain_bridge near
	drain_bridge far
}

"case_$2" "${@:3}"
