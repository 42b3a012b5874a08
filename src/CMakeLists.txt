# Packing small fields into vectors costs the hot paths more than it saves.
add_compile_options(-Wconversion -fno-semantic-interposition -fno-tree-slp-vectorize)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
	add_compile_options(-mprfchw) # or a prefetch for writing is compiled as one for reading
endif()
find_package(Threads REQUIRED)

# The hot paths span files.
if(NOT ANYV_SANITIZE AND NOT ANYV_FUZZ AND NOT CMAKE_BUILD_TYPE STREQUAL Debug)
	set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
endif()
# Binding a symbol at its first call would take 3 KiB of the caller's stack.
add_link_options(LINKER:--as-needed LINKER:-z,now)

# Everything below the ABI. It is static so that each user takes only the files that it calls.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
	base/*.c observe/*.c fabric/*.c device/*.c transport/*.c link/*.c cm/*.c core/*.c)
# The adapter profiles are compiled in, so that the libraries need no file beside them.
foreach(name connectx connectx-ib connectx-3 e810 broadcom qedr rxe strict)
	set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS base/adapters/${name}.txt)
	file(READ base/adapters/${name}.txt bytes HEX)
	string(REGEX REPLACE "(..)" "\\\\x\\1" bytes ${bytes})
	string(APPEND adapter_names "\"${name}\", ")
	string(APPEND adapter_texts "\"${bytes}\", ")
endforeach()
configure_file(base/adapters/texts.c.in adapter_texts.c @ONLY)
add_library(anyv_core STATIC ${core_sources} ${CMAKE_CURRENT_BINARY_DIR}/adapter_texts.c)
target_link_libraries(anyv_core PUBLIC Threads::Threads isal)
# No fuzzer takes these, and optimising instrumented code is slow.
if(ANYV_FUZZ)
	file(GLOB unfuzzed core/*.c link/*.c link/shm/*.c link/tap/*.c link/xrc/*.c)
	set_source_files_properties(${unfuzzed} PROPERTIES COMPILE_OPTIONS -O0)
endif()

foreach(part abi/verbs ulp abi/rdmacm preload cli)
	add_subdirectory(${part})
endforeach()

# The sanitizers are to see every block of ours.
if(NOT ANYV_SANITIZE AND NOT ANYV_FUZZ)
	add_library(anyv_allocation OBJECT abi/allocation.c)
	set_target_properties(anyv_allocation PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
	target_link_options(anyv_allocation INTERFACE
		LINKER:--wrap=malloc,--wrap=aligned_alloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray,--wrap=free)
	foreach(library anyv_verbs anyv_rdmacm anyverbs-sockets)
		target_link_libraries(${library} PRIVATE anyv_allocation)
	endforeach()
endif()

# Many tests take all of these, and each would optimise them anew as it links.
if(ANYV_TESTS AND CMAKE_INTERPROCEDURAL_OPTIMIZATION AND CMAKE_C_COMPILER_ID STREQUAL GNU)
	set_property(TARGET anyv_core anyv_ulp anyv_socket anyv_stream anyv_sdp
		APPEND PROPERTY COMPILE_OPTIONS -ffat-lto-objects)
	set(without_lto -fno-lto PARENT_SCOPE)
endif()

# These run on the program's threads, whose stacks may be of 16 KiB. A frame has room for one path.
if(NOT ANYV_SANITIZE AND NOT ANYV_FUZZ)
	if(HAVE_RPC)
		set(rpc anyverbs-rpc)
	endif()
	set_property(TARGET anyv_core anyv_verbs anyv_rdmacm anyv_view anyverbs-view anyverbs-sockets
		anyv_ulp anyv_socket anyv_stream anyv_rsocket anyv_sdp anyv_rds anyv_rpcrdma ${rpc}
		APPEND PROPERTY COMPILE_OPTIONS -Wframe-larger-than=5120)
endif()
