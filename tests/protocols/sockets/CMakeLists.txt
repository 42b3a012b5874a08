# Ordinary socket programs, built as a user's would be, and run in the sandbox under --sockets.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/programs)
add_compile_options(-fno-sanitize=all -O1 -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2)
add_link_options(-fno-sanitize=all)
link_libraries(check pthread)

add_executable(socket_twins twins.c pairs.c)
add_executable(socket_cases cases.c waiting.c processes.c shared.c unseen.c confined.c
	handover.c pairs.c)
add_executable(socket_storm storm.c handover.c pairs.c)
add_executable(socket_lives lives.c handover.c pairs.c)

set(names twins lives storm cases broken redis iperf3 qperf shell idle other_fabric filters containers)
# curl deadlocks in setlocale() whenever ASan's runtime is preloaded, and Java needs its own signals.
if(NOT ANYV_SANITIZE)
	list(APPEND names nginx java)
	configure_file(Echo.java ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/Echo.java COPYONLY)
	add_test(NAME sockets.nginx_as_root COMMAND ${harness}/isolated
		${CMAKE_CURRENT_SOURCE_DIR}/nginx-as-root ${PROJECT_BINARY_DIR})
	set_tests_properties(sockets.nginx_as_root PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 120)
endif()
foreach(name ${names})
	add_test(NAME sockets.${name} COMMAND ${harness}/sandbox
		${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/programs.sh ${name})
	set_tests_properties(sockets.${name} PROPERTIES PROCESSORS 2)
endforeach()
set_tests_properties(sockets.containers PROPERTIES SKIP_RETURN_CODE 77)

# A sanitizer's allocator would come before both ours and the test's.
if(NOT ANYV_SANITIZE)
	add_library(socket_allocator SHARED allocator.c)
	set_target_properties(socket_allocator PROPERTIES LINK_LIBRARIES ""
		LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
	add_library(socket_uncounted_pairs OBJECT pairs.c)
	target_compile_definitions(socket_uncounted_pairs PRIVATE malloc=__libc_malloc free=__libc_free)
	add_executable(socket_in_malloc in_malloc.c)
	target_link_libraries(socket_in_malloc socket_uncounted_pairs socket_allocator)
	add_executable(socket_in_own_malloc in_malloc.c allocator.c)
	target_compile_definitions(socket_in_own_malloc PRIVATE COMES_FIRST)
	target_link_libraries(socket_in_own_malloc socket_uncounted_pairs)
	foreach(name in_malloc in_own_malloc)
		add_test(NAME sockets.${name} COMMAND ${harness}/isolated
			$<TARGET_FILE:anyverbs> run --private --sockets -- $<TARGET_FILE:socket_${name}>)
	endforeach()

	# Programs whose allocator could not take our blocks back, or would not look into them.
	add_executable(socket_with_allocator abrupt.c allocator.c)
	target_compile_definitions(socket_with_allocator PRIVATE MINIMAL)
	add_executable(socket_with_asan abrupt.c)
	target_compile_options(socket_with_asan PRIVATE -fsanitize=address)
	target_link_options(socket_with_asan PRIVATE -fsanitize=address)
	foreach(name with_allocator with_asan)
		add_test(NAME sockets.${name} COMMAND anyverbs run --private --sockets --
			$<TARGET_FILE:socket_${name}> writers_share_a_socket)
	endforeach()
endif()

add_test(NAME sockets.as_root COMMAND anyverbs run --private --sockets -- $<TARGET_FILE:socket_cases> --as-root)
set_tests_properties(sockets.as_root PROPERTIES SKIP_RETURN_CODE 77)

add_test(NAME sockets.wire COMMAND ${harness}/two-hosts
	${CMAKE_CURRENT_SOURCE_DIR}/wire.sh ${PROJECT_BINARY_DIR})
set_tests_properties(sockets.wire PROPERTIES TIMEOUT 200)

quick("twins|redis")
