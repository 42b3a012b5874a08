set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_compile_options(-Wconversion)

# It links the system's libraries, as a user's program would, so it runs on any device.
add_executable(differential_play play.c quiet.c transcript.c
	scene.c objects.c states.c requests.c effects.c cm_calls.c cm_effects.c)
target_link_libraries(differential_play -libverbs -lrdmacm)
add_executable(differential_compare compare.c)
set_target_properties(differential_play PROPERTIES OUTPUT_NAME play)
set_target_properties(differential_compare PROPERTIES OUTPUT_NAME compare)

add_test(NAME differential.verdicts
	COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/verdicts $<TARGET_FILE:differential_compare>)
if(NOT ANYV_SANITIZE)
	add_test(NAME differential.rxe COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} 1 200)
	set_tests_properties(differential.rxe PROPERTIES LABELS interop TIMEOUT 600 COST 30) # starts early
endif()
