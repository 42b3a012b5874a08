#!/bin/bash
# The guest's steps in kernel.sh. The current directory is shared with the host.
set -euo pipefail
trap 'echo "line $LINENO failed"; dmesg | tail -n 15' ERR
set -E

# mount_9p EXPORT: writes with the default msize, and reads back with a small one.
mount_9p() {
	local size options=trans=rdma,port=5640,version=9p2000.L,aname=$1,uname=root,access=user
	modprobe 9pnet_rdma
	mount -t 9p -o "$options" 192.0.2.1 /mnt
	for size in 1 4095 70001 600001; do
		head -c $size original | dd of=/mnt/$size bs=1M iflag=fullblock status=none &
	done
	wait
	cmp -n 600001 /mnt/600001 original
	umount /mnt
	mount -t 9p -o "$options,msize=8192" 192.0.2.1 /mnt
	cmp -n 70001 /mnt/70001 original
	umount /mnt
}

# find_iser IQN
find_iser() {
	modprobe -a ib_iser sd_mod
	mkdir -p /run/lock/iscsi
	echo "InitiatorName=$1:client" >/etc/iscsi/initiatorname.iscsi
	printf '%s\n' 'node.session.iscsi.InitialR2T = No' 'node.session.cmds_max = 32' \
		'node.session.queue_depth = 16' 'node.conn[0].timeo.noop_out_interval = 1' \
		'node.conn[0].timeo.noop_out_timeout = 60' \
		'discovery.sendtargets.timeo.active_timeout = 10' >/etc/iscsi/iscsid.conf
	iscsid --foreground &>/run/iscsid.log &
	until [[ $(ss -Hxl) == *ISCSIADM* ]]; do sleep 0.1; done
	iscsiadm --mode discovery --type sendtargets --portal 192.0.2.1 --interface iser |
		grep "^192.0.2.1:3260,1 $1:2"
	# The way round discovery that docs/bridge.md gives.
	iscsiadm --mode node --op delete --targetname "$1:2"
	iscsiadm --mode node --op new --targetname "$1:2" --portal 192.0.2.1 --interface iser
}

# The transfers are of 1, 17 and 1183 blocks, from block 3.
use_iser() {
	local disk part disks=()
	iscsiadm --mode node --login
	until ((${#disks[@]} == 2)); do
		sleep 0.1
		mapfile -t disks < <(compgen -G '/dev/sd?')
	done
	for disk in "${disks[@]}"; do
		for part in 0:1 1:17 18:1183; do
			dd if=original of="$disk" bs=$((${part#*:} * 512)) count=1 status=none \
				skip=$((${part%:*} * 512)) seek=$(((${part%:*} + 3) * 512)) \
				iflag=skip_bytes oflag=direct,seek_bytes
		done
		dd if="$disk" bs=$((1201 * 512)) count=1 skip=1536 iflag=direct,skip_bytes status=none |
			cmp - original
	done
	iscsiadm --mode node --logout
}

# serve_iser IQN: two targets on the files lio1 and lio2. The second takes unsolicited data.
serve_iser() {
	local number store group root=/sys/kernel/config/target
	# ib_isert frees a Text request twice if one CPU takes the Logout that acknowledges it while
	# another is in isert_do_control_comp().
	echo 0 >/sys/devices/system/cpu/cpu1/online
	modprobe -a target_core_file ib_isert
	mount -t configfs configfs /sys/kernel/config
	mkdir $root/iscsi
	for number in 1 2; do
		store=$root/core/fileio_0/disk$number group=$root/iscsi/$1:$number/tpgt_1
		truncate -s 8M lio$number
		mkdir -p $store "$group"/{lun/lun_1,np/192.0.2.2:3260}
		echo "fd_dev_name=$PWD/lio$number,fd_dev_size=$((8 << 20))" >$store/control
		echo 1 >$store/enable
		ln -s $store "$group/lun/lun_1/disk"
		echo 1 >"$group/np/192.0.2.2:3260/iser"
		echo 0 >"$group/attrib/authentication"
		echo 1 >"$group/attrib/generate_node_acls"
		echo 0 >"$group/attrib/demo_mode_write_protect"
		((number == 1)) || echo No >"$group/param/InitialR2T"
		echo 1 >"$group/enable"
	done
}

"$@"
