# Static, so that the command and the fuzzer take only the files that they call.
file(GLOB view_sources CONFIGURE_DEPENDS view/*.c)
add_library(anyv_view STATIC ${view_sources})
target_link_libraries(anyv_view PUBLIC anyv_core)

set(calls capability_calls.c descriptor_calls.c exit_calls.c interface_calls.c load_calls.c
	memory_calls.c system_call.c view_calls.c view_socket_calls.c view_walk_calls.c)
add_library(anyverbs-view SHARED ${calls})
target_link_libraries(anyverbs-view PRIVATE anyv_view ${CMAKE_DL_LIBS})
target_link_options(anyverbs-view PRIVATE
	LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/interposers.map)

# They define libc's functions with looser types, which the optimiser must not match with libc's.
set_source_files_properties(${calls} PROPERTIES COMPILE_OPTIONS "-fno-lto;-fno-builtin")
# ThreadSanitizer calls these before it is ready for instrumented code, or misses their handler.
set_property(SOURCE capability_calls.c memory_calls.c system_call.c APPEND PROPERTY COMPILE_OPTIONS
	-fno-sanitize=thread)
# Its tail calls must be jumps in every build.
set_property(SOURCE load_calls.c APPEND PROPERTY COMPILE_OPTIONS -O2 -fno-sanitize=all)

file(GLOB socket_sources CONFIGURE_DEPENDS sockets/*.c tcp/*.c)
file(GLOB socket_calls CONFIGURE_DEPENDS sockets/calls_*.c)
add_library(anyverbs-sockets SHARED ${socket_sources})
target_link_libraries(anyverbs-sockets PRIVATE
	anyv_sdp anyv_rds anyv_socket anyv_system_rdma ${CMAKE_DL_LIBS})
target_link_options(anyverbs-sockets PRIVATE
	LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/interposers.map)
# libc's headers promise that some arguments are never NULL, which programs do not keep to.
set_source_files_properties(${socket_calls} PROPERTIES COMPILE_OPTIONS
	"-fno-lto;-fno-builtin;-U_FORTIFY_SOURCE;-fno-delete-null-pointer-checks")
# ThreadSanitizer calls setrlimit() and malloc() before it is ready, too.
set_property(SOURCE sockets/calls_process.c sockets/calls_heap.c sockets/heap.c APPEND PROPERTY
	COMPILE_OPTIONS -fno-sanitize=thread)
