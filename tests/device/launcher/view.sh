#!/bin/bash
# The view of /sys and /dev, through ordinary commands. The argument names the case.
# shellcheck disable=SC2016 # Perl and inner shells expand what is in single quotes.
# shellcheck source=tests/harness/checks.sh
source ./checks.sh

device=/sys/class/infiniband/anyv0

viewed() {
	anyverbs run -- "$@"
}

files() {
	viewed cat /proc/version >/dev/null
	equal "$(ls fabric)" ''
	equal "$(viewed sh -c "ls $device/device/net/")" lo
	equal "$(viewed bash -c 'echo /sys/class/infiniband/*')" $device
	equal "$(viewed cat $device/ports/1/{state,link_layer,gids/0,gid_attrs/{types,ndevs}/0})" \
		$'4: ACTIVE\nEthernet\n0000:0000:0000:0000:0000:ffff:7f00:0001\nRoCE v2\nlo'
	equal "$(viewed cat /sys/class/infiniband_verbs/uverbs0/ibdev)" anyv0
	equal "$(viewed stat -L -c %F /dev/infiniband/uverbs0)" 'character special file'
	equal "$(viewed ls -lR /sys/class/infiniband /dev/infiniband 2>&1 >/dev/null)" ''
}

settings() {
	equal "$(viewed ls /sys/class/infiniband)" anyv0
	export ANYVERBS_LINK_LAYER=ib ANYVERBS_DEVICES=3
	equal "$(viewed cat /sys/class/infiniband/anyv2/{node_guid,ports/1/{link_layer,lid,pkeys/2}})" \
		$'02a1:7e00:0000:0003\nInfiniBand\n0x3\n0x8001'
	equal "$(viewed env ANYVERBS_DEVICES=x sh -c "test -e $device || echo none")" none
}

race() {
	equal "$(viewed sh -c "for i in 1 2 3 4 5 6 7 8; do cat /sys/class/infiniband_verbs/uverbs0/ibdev &
		done; wait" | grep -c anyv0)" 8
	equal "$(find fabric -mindepth 1 -maxdepth 1 | wc -l)" 1
}

# Each goes back by "..", and must come out where it went in.
walks() {
	local own
	viewed ls $device >/dev/null
	equal "$(viewed find /sys/class fabric /sys/class -name fw_ver 2>&1 | xargs)" \
		"$device/fw_ver $(echo fabric/*$device/fw_ver) $device/fw_ver"
	equal "$(viewed perl -MCwd -e 'chdir $_ or die for qw(/sys/class infiniband/anyv0 ../..); print getcwd' 2>&1)" /sys/class

	own=$(mktemp -d anyverbs-sysfs.XXXXXX)
	echo mine >"$own/state"
	equal "$(viewed cat "$own/state")" mine
}

# A program that works in the view never learns of the stand-ins, and ".." leads out.
parents() {
	local class
	class=$(viewed ls /sys/class)
	equal "$(viewed ls /sys/class/infiniband/..)" "$class"
	equal "$(viewed sh -c "cd $device && ls ../..")" "$class"
	equal "$(viewed sh -c "cd $device && ls ./ports/../../..")" "$class"
	equal "$(viewed sh -c "cd -P $device/ports && pwd && env pwd -P && realpath . 1/.. && cd -P ../../.. && pwd" | xargs)" \
		"$device/ports $device/ports $device/ports $device/ports /sys/class"
	equal "$(viewed realpath -e $device/device/{driver,infiniband_verbs/uverbs0} | xargs)" \
		'/sys/bus/anyverbs/drivers/anyverbs /sys/class/infiniband_verbs/uverbs0'
	equal "$(viewed stat -f -c %T $device)" "$(stat -f -c %T /sys)"
	equal "$(viewed sh -c 'cd fabric/*/dev/infiniband && ls ..')" infiniband
}

# As by a cleaner of /tmp, or by root from inside.
damage() {
	viewed ls $device >/dev/null
	rm -r fabric/*$device/{ports,node_desc} fabric/*/dev/infiniband/*
	echo other >"$(echo fabric/*$device)/node_desc"
	equal "$(viewed cat $device/{node_desc,ports/1/state} /dev/infiniband/uverbs0 | xargs)" 'anyverbs anyv0 4: ACTIVE'
}

# status_within KIB ARGUMENT...: that of `anyverbs run` under ulimit -f.
status_within() {
	(ulimit -f "$1" && anyverbs run "${@:2}" &>/dev/null) && echo 0 || echo $?
}

# No program may die of SIGXFSZ for a file of ours.
file_size() {
	equal "$(status_within 0 ls /dev)" 0
	viewed ls $device >/dev/null
	equal "$(status_within 100 ibv_devinfo)" 0
	equal "$(status_within 0 cat $device/ports/1/state)" 1
	equal "$(status_within 0 rdma link)" 1
	run_client anyverbs run --pcap full -- true
	truncate -s 40M full
	equal "$(ANYVERBS_PCAP=full status_within 40960 tools_linger 0 exit)" 0
}

# Descriptors go on working after dup(), dup2(), F_DUPFD and exec.
copies() {
	local each='use POSIX; open(F, "+<&=", $ARGV[0]) or die; open(G, "+<&", F) or die;
		for my $fd (fileno(F), fileno(G), dup(fileno(F)), dup2(fileno(F), 70)) { open(my $f, "+<&=", $fd); push @all, $f }
		for $f (@all)'
	local netlink='{ syswrite($f, pack("LSSLL", 16, 5 << 10 | 6, 1, 77, 0)); recv($f, $_, 999, 0); print unpack("L x4 L", $_), " " }'
	local umad='{ syswrite($f, pack("x8 L x52 C4 x12 n x238", 100, 1, 0x81, 1, 1, 0x10)) or die "$!\n";
		sysread($f, $_, 999); print unpack("x128 Z*", $_), " " }'

	equal "$(viewed perl -e '$^F = 99; socket(S, 16, 3, 20); exec $^X, "-e", shift, fileno(S)' "$each $netlink")" \
		'3277 3277 3277 3277 '
	export ANYVERBS_LINK_LAYER=ib ANYVERBS_DEVICES=2
	equal "$(viewed sh -c 'exec 3<>/dev/infiniband/umad1; perl -e "$0" 3; ANYVERBS_DEVICES=1 perl -e "$0" 3' "$each $umad" 2>&1)" \
		"$(printf 'anyverbs anyv1 %.0s' 1 2 3 4)No such device"
	unset ANYVERBS_LINK_LAYER
	equal "$(viewed sh -c 'exec 3<"$1"; tools_linger 0 exit >/dev/null 2>&1; perl -e "$0" 3' \
		"$each"' { sysseek($f, 0, 0); sysread($f, $_, 99); print }' $device/ports/1/counters/port_xmit_packets | xargs)" '3 3 3 3'
}

namespace() {
	if ! unshare -rn true; then
		echo "skipped: this user may not make namespaces"
		exit 77
	fi
	equal "$(viewed sh -c "test -e $device && unshare -rn sh -c 'ls $device/ports/1/gids
		ip address add 192.0.2.7/24 dev lo; cat $device/ports/1/gids/1'")" \
		$'0\n0000:0000:0000:0000:0000:ffff:c000:0207'
}

"$@"
