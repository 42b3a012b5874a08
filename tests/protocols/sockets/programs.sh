#!/bin/bash
# programs.sh CASE: unmodified socket programs under --sockets.
# shellcheck source=tests/harness/checks.sh
source ./checks.sh
export ANYVERBS_SOCKETS=yes PATH=$PATH:/usr/sbin

# has_moved PROGRAM COUNTER LEAST: its living processes have moved at least that much.
has_moved() {
	anyverbs ps --json | jq -e "[.processes[] | select(.name | startswith(\"$1\")).meters.sdp.$2] | add >= $3"
}

load_has_moved() {
	anyverbs ps --json | jq -e "any(.processes[]; .pid == $load and .meters.sdp.bytes_sent >= 1000)"
}

# A ring carries only what its reader is awake for, so the scheduler decides how much of a fixed
# load moves. Counters are therefore watched under a client that has no end.
start_load() {
	setpriv --pdeathsig KILL anyverbs run -- "$@" >load 2>client &
	load=$!
	# Also because bash may drop a signal that comes before its child's exec.
	eventually load_has_moved
}

stop_load() {
	kill "$load" || fail_with_output "the client has ended"
	wait "$load" || true
	unexplained client
}

case_twins() {
	run socket_twins moved 1 12
	run socket_twins native 1 8
}

case_lives() {
	run socket_lives 1 60
}

case_storm() {
	run socket_storm 1 10
}

case_cases() {
	run socket_cases
}

case_broken() {
	run_client anyverbs run --fault completion=send,nth=100 -- socket_cases --broken
}

case_redis() {
	serve redis-server --bind $host --port "$port" --save ''
	run redis-benchmark -h $host -p "$port" -t set,get -n 10000 -c 8 -d 1000 --csv
	expect client '^"GET","[0-9]'
	start_load redis-benchmark -h $host -p "$port" -t set,get -n 10000 -c 8 -d 1000 -l
	eventually has_moved redis-server connections 16
	eventually has_moved redis-server bytes_received 100000
	eventually has_moved redis-server bytes_sent 100000
	stop_load
	# The client has gone, and the server is shown although it has no queue.
	equal "$(anyverbs ps --json | jq -c '[.processes[] | .pid, .name, .state, .sends, .qps]')" \
		"[$server,\"redis-server\",\"running\",0,[]]"
	equal "$(redis-cli -h $host -p "$port" set plain yes)" OK
	# BGSAVE forks, with this connection open.
	anyverbs run -- redis-cli -h $host -p "$port" >client <<<$'get plain\nbgsave\nget plain'
	equal "$(xargs <client)" 'yes Background saving started yes'
	until [[ -e dump.rdb ]]; do sleep 0.02; done
	reject server 'anyverbs\[[0-9]+\]: '
}

case_iperf3() {
	serve iperf3 --server --bind $host --port "$port"
	run iperf3 --client $host --port "$port" --bytes 256M --parallel 2
	expect client receiver
	wait_until_idle "$server"
	start_load iperf3 --client $host --port "$port" --time 0
	eventually has_moved iperf3 bytes_received 1000000
	stop_load
	wait_until_idle "$server"
	run iperf3 --client $host --port "$port" --bytes 64M --reverse --zerocopy
	wait_until_idle "$server"
	run_client iperf3 --client $host --port "$port" --bytes 8M
}

case_nginx() {
	local url=http://$host:$port
	mkdir site
	head -c 8000000 /dev/urandom >site/large
	echo hello >site/small
	cat >nginx.conf <<-EOF
		daemon off;
		worker_processes 2;
		pid nginx.pid;
		events {}
		http {
			access_log off;
			sendfile on;
			client_max_body_size 0;
			$(printf '%s_temp_path temp;' client_body proxy fastcgi uwsgi scgi)
			server {
				listen $host:$port;
				root site;
				dav_methods PUT;
				location /proxied/ { proxy_pass $url/; }
			}
		}
	EOF
	serve nginx -p "$scratch" -c nginx.conf -e stderr
	# Its workers would outlive a SIGKILL.
	trap 'kill "$server"; wait "$server" || true' EXIT
	run curl -fsS --noproxy '*' -o got "$url/large"
	cmp got site/large
	run curl -fsS --noproxy '*' -T site/large "$url/copy"
	cmp site/copy site/large
	run curl -fsS --noproxy '*' -o got "$url/proxied/large" "$url/small" "$url/small"
	cmp got site/large
	equal "$(xargs <client)" 'hello hello'
	run curl -fsS --noproxy '*' "$url/proxied/small?[1-300]"
	equal "$(uniq -c client | xargs)" '300 hello'
	start_load curl -fsS --noproxy '*' --no-buffer "$url/proxied/small?[1-100000000]"
	eventually has_moved nginx bytes_received 100000
	stop_load
	equal "$(uniq load)" hello
	curl -fsS --noproxy '*' "$url/large" | cmp - site/large
	reject server 'anyverbs\[[0-9]+\]: |\[(error|alert|crit)\]'
}

case_java() {
	anyverbs run -- java -Xshare:auto -XX:TieredStopAtLevel=1 bin/Echo.java "$port" >server 2>&1 &
	server=$!
	eventually grep -q '^closed connection 3$' server
	eventually has_moved java connections 6
	eventually has_moved java bytes_received 100000
	reject server 'exception|error'
	unexplained server
}

# Each end gets a way to the other's socket, which is only for members of one fabric.
case_other_fabric() {
	serve redis-server --bind $host --port "$port" --save ''
	run_client anyverbs run --fabric "$scratch/other" -- redis-benchmark -h $host -p "$port" -t get -n 3000 -c 1
	equal "$(anyverbs ps --json | jq '[.processes[].meters.sdp.connections] | add // 0')" 0
}

# A filter that came before the launcher is a container's. One that came after it is the program's.
case_filters() {
	serve redis-server --bind $host --port "$port" --save ''
	run confined redis-benchmark -h $host -p "$port" -t get -n 3000 -c 1
	equal "$(anyverbs ps --json | jq '[.processes[].meters.sdp.connections] | add // 0')" 0
	start_load confined anyverbs run -- redis-benchmark -h $host -p "$port" -t get -c 1 -l
	eventually has_moved redis-server connections 1
	stop_load
}

case_qperf() {
	serve qperf --listen_port "$port"
	run qperf --listen_port "$port" $host --time 1 sdp_lat sdp_bw
	expect client 'latency += +[0-9.]+ [num]?s'
	expect client 'bw += +[0-9.]+ [KMG]B/sec'
}

# The shell forks and executes around one connection.
case_shell() {
	serve redis-server --bind $host --port "$port" --save ''
	# shellcheck disable=SC2016 # for the inner shell
	run bash -ec 'exec 3<>"/dev/tcp/$0/$1"
		for word in one two; do printf "ECHO $word\r\n" >&3; read -ru 3; read -ru 3; echo "$REPLY"; done
		printf "PING\r\nQUIT\r\n" >&3; cat <&3' $host "$port"
	equal "$(tr -d '\r' <client | xargs)" 'one two +PONG +OK'
	# A script may use any single digit, whatever the library has opened meanwhile.
	# shellcheck disable=SC2016
	run bash -ec 'exec 5<>"/dev/tcp/$0/$1" 4>file 6>&4 7>&4 8>&4 9>&4
		for word in {1..200}; do printf "ECHO $word\r\n" >&5; read -ru 5; read -ru 5; echo "$REPLY" >&9; done' $host "$port"
	cmp file <(printf '%s\r\n' {1..200})
}

is_shown_twice() {
	[[ $(anyverbs ps --json | jq -c '[.processes[].meters.sdp.connections]') == '[4,4]' ]]
}

# Both have one pid and name.
case_containers() {
	local contained=(unshare --map-current-user --pid --fork --kill-child)
	if ! "${contained[@]}" true; then
		echo "skipped: this user may not make namespaces"
		exit 77
	fi
	for _ in 1 2; do
		"${contained[@]}" anyverbs run -- socket_cases --idle &
	done
	trap 'jobs -p | xargs kill -KILL' EXIT
	eventually is_shown_twice
}

wake_ups() {
	cat "/proc/$1/task/"*/status | awk '/ctxt_switches/ { sum += $2 } END { print sum }'
}

# Counts wake-ups, not time: a process that is never scheduled uses no CPU.
case_idle() {
	local before deadline=$((SECONDS + 30))
	serve socket_cases --idle
	eventually has_moved socket_cases connections 4
	equal "$(anyverbs ps --json | jq '.processes | length')" 1
	until [[ ${before-} == "$(wake_ups "$server")" ]]; do
		((SECONDS < deadline)) || fail "an idle process keeps waking up"
		before=$(wake_ups "$server")
		sleep 0.7
	done
	! grep -q '^State:.R' /proc/"$server"/task/*/status || fail "an idle process is running"
}

"case_$1"
