add_executable(view_calls view_calls.c)
target_link_libraries(view_calls check)
add_test(NAME launcher.view.calls COMMAND anyverbs run --private -- $<TARGET_FILE:view_calls>)

# The sanitizer's own frames would not fit.
if(NOT ANYV_SANITIZE)
	add_executable(small_stack small_stack.c)
	target_link_libraries(small_stack check -libverbs -lrdmacm -pthread)
	function(small_stack name)
		add_test(NAME launcher.view.small_stack.${name} COMMAND unshare --map-root-user
			$<TARGET_FILE:anyverbs> run --private ${ARGN} -- $<TARGET_FILE:small_stack> frame)
	endfunction()
	small_stack(roce)
	small_stack(checked --check --trace --verbose)
	small_stack(tapped --pcap small_stack.pcap --fault packet=duplicate --fault call=ibv_create_srq)
	add_test(NAME launcher.view.small_stack.ib
		COMMAND anyverbs run --private --link-layer ib -- $<TARGET_FILE:small_stack> umad)
endif()

function(launcher_cases script)
	foreach(case ${ARGN})
		add_test(NAME launcher.${script}.${case} COMMAND ${harness}/sandbox
			${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${script}.sh ${case})
		set_tests_properties(launcher.${script}.${case} PROPERTIES SKIP_RETURN_CODE 77)
	endforeach()
endfunction()

launcher_cases(command errors flags statuses signals private leftovers nested exports odd_path doctor)
# Any other private run would be removing the same leftovers.
set_tests_properties(launcher.command.leftovers PROPERTIES RUN_SERIAL ON)
add_test(NAME launcher.users COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/users.sh ${PROJECT_BINARY_DIR})
set_tests_properties(launcher.users PROPERTIES SKIP_RETURN_CODE 77)
launcher_cases(view files settings race walks parents damage file_size copies namespace)

quick("errors|flags|statuses|view")
