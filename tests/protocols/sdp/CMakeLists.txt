add_link_options(${without_lto})
add_library(sdp_helpers STATIC program.c peer.c)
target_link_libraries(sdp_helpers PUBLIC anyv_sdp anyv_system_rdma check)

set(run $<TARGET_FILE:anyverbs> run --private)
foreach(name protocol zero_copy violations streams)
	add_executable(sdp_${name} ${name}.c)
	target_link_libraries(sdp_${name} sdp_helpers)
	add_test(NAME sdp.${name} COMMAND ${run} -- $<TARGET_FILE:sdp_${name}> 127.0.0.1)
	set_tests_properties(sdp.${name} PROPERTIES TIMEOUT 120)
endforeach()
add_test(NAME sdp.streams.ipv6
	COMMAND ${harness}/isolated ${run} -- $<TARGET_FILE:sdp_streams> ::1)
set_tests_properties(sdp.streams.ipv6 PROPERTIES TIMEOUT 120)

# Ordinary socket programs, built as those of tests/protocols/sockets are.
add_executable(sdp_losses losses.c ../sockets/pairs.c)
add_executable(sdp_abrupt ../sockets/abrupt.c)
foreach(name losses abrupt)
	target_link_libraries(sdp_${name} check)
	target_compile_options(sdp_${name} PRIVATE -fno-sanitize=all)
	target_link_options(sdp_${name} PRIVATE -fno-sanitize=all -pthread)
	add_test(NAME sdp.${name} COMMAND ${run} --sockets -- $<TARGET_FILE:sdp_${name}>)
	set_tests_properties(sdp.${name} PROPERTIES TIMEOUT 120)
endforeach()
# A rule for packets makes local sends go as packets, which complete later.
add_test(NAME sdp.abrupt.packets COMMAND ${run} --sockets --fault packet=drop,rate=0 --
	$<TARGET_FILE:sdp_abrupt> writers_share_a_socket)
# The checker holds a send back until its CQ is polled.
add_test(NAME sdp.abrupt.checked COMMAND ${run} --sockets --check --
	$<TARGET_FILE:sdp_abrupt> last_writes_reach_a_running_reader)

quick(streams$)
