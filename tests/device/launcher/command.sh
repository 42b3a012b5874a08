#!/bin/bash
# The anyverbs command. The argument names the case.
# shellcheck disable=SC2016 # inner shells expand these
# shellcheck source=tests/harness/checks.sh
source ./checks.sh

# refused STATUS REGEX ARGUMENT...: with one line on stderr, and nothing on stdout.
refused() {
	local status=0
	anyverbs "${@:3}" >server 2>client || status=$?
	expect client "^anyverbs: .*$2"
	equal "$status $(wc -l <client) $(wc -c <server)" "$1 1 0"
}

# finding NAME FIELD
finding() {
	jq -r --arg name "$1" ".checks[] | select(.name == \$name) | .$2" client
}

doctor() {
	run_client anyverbs doctor --memory ring
	expect client '^ok +memfd'
	expect client 'path in use is ring'
	run_client confined taskset -c 0 prlimit --nofile=100 anyverbs doctor --JSON --private
	equal "$(jq -r .memory_path client) $(finding proc_mem ok)" 'copy true'
	equal "$(finding process_vm cause)" 'Operation not permitted'
	equal "$(finding cores ok) $(finding descriptors advice)" 'false ulimit -n 1024, or more'
	run_client confined anyverbs doctor
	expect client 'To get it: .*SYS_PTRACE'
	expect client 'through /proc/self/mem'
	! prlimit --fsize=$((31 << 20)) anyverbs doctor --json >client || fail "nothing can run there"
	equal "$(finding file_size advice)" 'ulimit -f unlimited'
	refused 125 'belongs to user' doctor --fabric /
	refused 125 'takes only --json' doctor now
}

errors() {
	refused 125 'no command'
	refused 125 '"ibv_devinfo" is not a command' ibv_devinfo
	refused 125 'no program' run --quiet --
	refused 125 '"--fabrics" is not a flag' run --fabrics x true
	refused 125 '--fabric needs a value' run --fabric -- true
	refused 125 '--fabric needs a value' run --fabric '' -- true
	refused 125 '--memory needs a value' env --memory
	refused 125 '--memory is "fast": expected copy' run --memory fast true
	refused 125 '--memory is "\\x1b\[2J%s\\x0a!"' run --memory $'\e[2J%s\n!' true
	ANYVERBS_DEVICES=many refused 125 'ANYVERBS_DEVICES is "many"' run true
	refused 125 '--fabric and --private exclude' run --private --fabric x true
	refused 125 'cannot create .*/no/such: No such file' run --fabric no/such true
	refused 125 'belongs to user' run --fabric / true
	refused 125 '--net is "nowhere0": no interface' run --net nowhere0 true
	refused 125 'cannot go with --link-layer ib' run --net lo --link-layer ib true
	refused 125 'env takes only flags' env true
	refused 125 '"--dockerfile" is not a flag here; `anyverbs run --help`' run --dockerfile true
	refused 125 '"--quiet" is not a flag here; `anyverbs ps --help`' ps --quiet
	refused 125 '"--json=0" is not a flag' doctor --json=0
	refused 125 '--timeout needs a value: SECONDS' sweep --timeout
	refused 125 '--fabric needs a value' top --fabric --json
	refused 125 '--private does not go with --dockerfile' env --private --dockerfile
	refused 126 'cannot run "./pair.sh": Permission denied' run ./pair.sh
	PATH=$PWD/bin:/usr/bin:/bin refused 127 'cannot run "absent": not found' run --private absent
	PATH=$PWD:$PATH refused 126 'not found in PATH with permission' run pair.sh
	cp /bin/true program
	refused 125 '--pcap would overwrite the program .*/program;' run --pcap ./program argument
	cmp /bin/true program
	printf '#!/bin/sh\n' >program
	refused 125 '--junit would overwrite the program ./program;' matrix --junit ./program argument
	[[ -s program ]] || fail "the script was emptied"
	rm lib/anyverbs/libanyverbs-view.so
	refused 125 'cannot read .*libanyverbs-view.so' run true
}

flags() {
	equal "$(anyverbs $'Run\r' --MEMORY=ring $'--Quiet\r' --devices 2 printenv \
		ANYVERBS_{MEMORY,QUIET,DEVICES})" $'ring\n1\n2'
	equal "$(ANYVERBS_MEMORY=fast anyverbs run --memory ring printenv ANYVERBS_MEMORY)" ring
	equal "$(ANYVERBS_VERBOSE=1 anyverbs run --quiet printenv ANYVERBS_VERBOSE)" ''
	equal "$(ANYVERBS_PRIVATE=1 anyverbs run --fabric 'a b' printenv ANYVERBS_FABRIC)" "$PWD/a b"
	equal "$(anyverbs run -- printf '[%s]' --help '' 'a b' --)" '[--help][][a b][--]'
	equal "$(anyverbs run --trace true --quiet Off -- printenv ANYVERBS_{TRACE,QUIET})" $'true\nOff'
	equal "$(anyverbs run --quiet true printenv ANYVERBS_QUIET)" true
	equal "$(anyverbs run --quiet=1 true printenv ANYVERBS_QUIET)" ''
	echo packet=drop >rules
	equal "$(HOME=$PWD anyverbs run --faults=~/rules printenv ANYVERBS_FAULT)" packet=drop
	HOME=$PWD run_client anyverbs matrix --adapter rxe --expect-traffic no --junit=~/out.xml true
	[[ -s out.xml ]] || fail "the report is not in the home directory"
	run_client anyverbs run --check-error leak true
	expect client 'nothing without --check'
	run_client anyverbs --help
	expect client '--link-layer roce\|ib +ANYVERBS_LINK_LAYER'
	equal "$(anyverbs help sweep)" "$(anyverbs Sweep --quiet $'--HELP\r')"
	run_client anyverbs sweep -h
	expect client '^  --timeout SECONDS$'
	run_client anyverbs --version
	expect client '^anyverbs [0-9]+\.[0-9]+\.[0-9]+$'
}

statuses() {
	local flag status
	for flag in --quiet --private; do
		status=0
		anyverbs run $flag sh -c 'exit 42' || status=$?
		equal $status 42
		# xargs tells death by a signal (125) from an exit status of 143 (123).
		xargs anyverbs run $flag sh -c 'kill $$' 2>/dev/null || status=$?
		equal $status 125
		anyverbs run $flag sh -c '! test -e /proc/$$/fd/0' <&-
		equal "$(echo typed | anyverbs run $flag cat)" typed
		equal "$(env --ignore-signal=CHLD anyverbs run $flag grep -E '^Sig(Blk|Ign)' /proc/self/status)" \
			"$(env --ignore-signal=CHLD grep -E '^Sig(Blk|Ign)' /proc/self/status)"
	done
	# Without --private, the program replaces the launcher.
	serve sh -c 'echo $$'
	expect server "^$server$"
}

signals() {
	local signal program
	mkfifo ready
	for signal in TERM HUP USR1; do
		anyverbs run --private bash -c "trap 'exit 0' $signal; echo >ready
			while sleep 0.05; do :; done" &
		server=$!
		read -r <ready
		kill -$signal "$server"
		finish_server
	done
	anyverbs run --private sh -c 'echo $$ >ready; exec sleep 60' &
	server=$!
	read -r program <ready
	stop_server
	wait_until_idle "$program"
	! grep -qs '^State:.S' "/proc/$program/status" || fail "the program outlived a killed launcher"
	anyverbs run --private true
}

private() {
	local fabric
	mkdir kept
	touch kept/file
	fabric=$(anyverbs run --private sh -c 'cd "$ANYVERBS_FABRIC" && stat -c "%a $PWD" . &&
		ls /sys/class/infiniband >list && ln -s "$HOME/kept" link')
	equal "${fabric%-*}" '700 /tmp/anyverbs-private'
	[[ ! -e ${fabric#* } && -e kept/file ]] || fail "the wrong files were removed"
}

# killed COMMAND: starts it in the background of a run, and kills the launcher.
killed() {
	anyverbs run --private --check sh -c "$1"' & echo $! $ANYVERBS_FABRIC \
		"${ANYVERBS_CHECK_SOCKET%/*}" >ready; wait' &
	server=$!
	read -r orphan fabric notes <ready
	wait_until_idle "$orphan"
	stop_server
}

leftovers() {
	local orphan fabric notes kept
	mkfifo ready
	kept=$(eval "$(anyverbs env --private)" && echo "$ANYVERBS_FABRIC")
	killed 'rping -s -a 127.0.0.1'
	anyverbs run --private true
	[[ ! -e $notes ]] || fail "the socket of --check was left"
	run_client anyverbs ps --fabric "$fabric"
	expect client rping
	kill -KILL "$orphan"
	wait_until_idle "$orphan"
	# An outer run's fabric has no member yet, and is not abandoned.
	anyverbs run --private sh -c 'anyverbs run --private true; test -d "$ANYVERBS_FABRIC"'
	[[ ! -e $fabric ]] || fail "the fabric of a killed run was left"
	rmdir "$kept"
}

nested() {
	local show=(printenv LD_PRELOAD LD_LIBRARY_PATH ASAN_OPTIONS)
	export LD_PRELOAD=libm.so.6 LD_LIBRARY_PATH=/opt/mine
	export ASAN_OPTIONS=verify_asan_link_order=0,verbosity=0
	equal "$(anyverbs run anyverbs run "${show[@]}")" "$(anyverbs run "${show[@]}")"
	run "${show[@]}"
	expect client "libm.so.6:$PWD/lib/anyverbs/libibverbs.so.1:$PWD/lib/anyverbs/librdmacm.so.1:"
	expect client "^$PWD/lib/anyverbs:/opt/mine$"
	expect client '^verify_asan_link_order=0.*verbosity=0$'
	# An inner run joins the outer one's private fabric.
	equal "$(ANYVERBS_PRIVATE=1 anyverbs run sh -c 'printenv ANYVERBS_FABRIC
		anyverbs run printenv ANYVERBS_FABRIC' | uniq | wc -l)" 1
}

exports() {
	local name=$'it\'s "$(touch hacked)" `x` \\'
	equal "$(sh -c 'eval "$(anyverbs env --fabric "$1" --devices 2)"
		printenv ANYVERBS_FABRIC; ls /sys/class/infiniband' sh "$name")" "$PWD/$name"$'\nanyv0\nanyv1'
	[[ ! -e hacked ]] || fail "a directory's name ran as a command"
	equal "$(anyverbs env --dockerfile --fabric '/a "b" $c' | grep FABRIC)" \
		'ENV ANYVERBS_FABRIC="/a \"b\" \$c"'
}

odd_path() {
	local place='My Projects:$LIB'
	mkdir "$place"
	mv bin lib "$place"
	run_client "./$place/bin/anyverbs" run sh -c 'ls /sys/class/infiniband; cat /proc/$$/maps
		rm "${LD_LIBRARY_PATH%%:*}"'
	expect client '^anyv0$'
	expect client 'My Projects.*libibverbs'
	! "./$place/bin/anyverbs" env --dockerfile >server 2>client || fail "an image cannot use that path"
	expect client 'LD_PRELOAD cannot name'
}

"$@"
