set(here ${CMAKE_CURRENT_SOURCE_DIR})

add_library(bridge_rig STATIC rig.c)
target_link_libraries(bridge_rig anyv_9p anyv_iser anyv_nfs_bridge)
add_executable(bridge_modules modules.c)
target_link_libraries(bridge_modules bridge_rig check)
add_test(NAME bridge.modules COMMAND bridge_modules)

# Built as a user's program would be, without this build's sanitizers.
add_executable(bridge_writer writer.c writer_9p.c writer_iscsi.c)
target_link_libraries(bridge_writer iscsi)
target_compile_options(bridge_writer PRIVATE -fno-sanitize=all)
target_link_options(bridge_writer PRIVATE -fno-sanitize=all)

set(cases 9p iser tgtd kill.9p kill.iser drain.9p drain.iser
	slow_client mistakes)
# The sanitizers stop at two faults of libiscsi's iSER side: it passes a misaligned ibv_sge, and it
# frees a connection without waiting for the thread that takes its CM events.
if(NOT ANYV_SANITIZE)
	list(APPEND cases libiscsi)
endif()
foreach(case ${cases})
	string(REPLACE . ";" words ${case})
	add_test(NAME bridge.${case}
		COMMAND ${harness}/isolated ${here}/cases.sh ${PROJECT_BINARY_DIR} ${words})
	set_tests_properties(bridge.${case} PROPERTIES TIMEOUT 200 PROCESSORS 2)
endforeach()

add_test(NAME interop.bridge COMMAND ${here}/kernel.sh ${PROJECT_BINARY_DIR})
set_tests_properties(interop.bridge PROPERTIES LABELS interop TIMEOUT 600)

quick("^bridge.(modules|9p|iser)$")
