#!/bin/bash
# users.sh BUILD: a fabric that a group shares. It takes root to be several users.
# shellcheck disable=SC2016 # inner shells expand these
set -euo pipefail
here=$(dirname "$(realpath "$0")")
if ! setpriv --reuid 61001 true 2>/dev/null; then
	echo "skipped: cannot become another user"
	exit 77
fi
scratch=$(mktemp -d)
cp -a "$1/bin" "$1/lib" "$here/../../harness/checks.sh" "$here/../../harness/pair.sh" "$scratch"
cd "$scratch"
chmod -R a+rX .
chmod 1777 .
unset "${!ANYVERBS_@}"
port=7174 PATH=$scratch/bin:$PATH
# shellcheck source=tests/harness/checks.sh
source ./checks.sh
trap 'stop_server; rm -rf "$scratch"' EXIT
umask 077

group=61000
owner=(setpriv --reuid 61001 --regid 61001 --groups "$group" anyverbs)
member=(setpriv --reuid 61002 --regid 61002 --groups "$group" anyverbs)
stranger=(setpriv --reuid 61003 --regid 61003 --clear-groups anyverbs)
ping=(rping -a "$host" -C 20 -S 60000 -V)

# kept_out REGEX COMMAND...
kept_out() {
	local status=0
	"${@:2}" -- true 2>client || status=$?
	expect client "$1"
	equal $status 125
}

# trade FLAG...: the owner serves the member. --check makes each take a number from the fabric.
trade() {
	start_server "${owner[@]}" run "$@" --check --quiet -- "${ping[@]}" -s
	run_client "${member[@]}" ps "${@:1:4}"
	expect client rping
	run_client "${member[@]}" run "$@" --expect-traffic -- "${ping[@]}" -c -v
	expect client 'ping data: rdma-ping-19:'
	unexplained client
	finish_server
}

"${owner[@]}" run --fabric own -- true
kept_out 'Permission denied' "${member[@]}" run --fabric own
kept_out 'Permission denied' "${member[@]}" run --fabric own --group $group
kept_out 'mode 700, and --group needs' "${owner[@]}" run --fabric own --group $group

for memory in copy ring mapped; do
	trade --fabric shared/ --group $group --memory $memory
done
for user in owner member; do
	declare -n as=$user
	run_client "${as[@]}" run --fabric shared --group $group -- \
		cat /sys/class/infiniband/anyv0/ports/1/counters/port_xmit_data
	expect client '^[0-9]{7}$'
	run_client "${as[@]}" run --fabric shared --group $group --sockets -- perl -MSocket -e \
		'socket(RDS, 21, SOCK_SEQPACKET, 0); bind(RDS, pack_sockaddr_in(0, INADDR_LOOPBACK)) or die $!;
		fork or exit; wait; print grep { ((stat)[2] & 060) == 060 } <shared/*/{bell,spool}-*>'
	expect client '/bell-.*/spool-'
done
equal "$(find shared ! -type l \( -type d ! -perm -070 -o -perm -200 ! -perm -060 \))" ''
kept_out "open to group $group; .* add --group" "${member[@]}" run --fabric shared
kept_out "open to group $group" "${owner[@]}" run --fabric shared
kept_out 'Permission denied' "${stranger[@]}" run --fabric shared --group $group
kept_out 'not in that group' "${stranger[@]}" run --fabric new --group $group
kept_out 'not in that group' "${stranger[@]}" run --private --group $group
equal "$(echo new*)" 'new*'

# A directory that was opened by hand.
install -d -m 2770 -o 61001 -g $group made
kept_out 'name a new one, which may lie inside it' "${member[@]}" run --fabric made --group $group
trade --fabric made --group $group
chmod o+x made
kept_out 'mode 2771, and --group needs' "${member[@]}" run --fabric made --group $group

run_client anyverbs run --private --group $group -- "${member[@]}" run -- ibv_devinfo
expect client PORT_ACTIVE
