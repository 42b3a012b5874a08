add_compile_options(-Wconversion -fno-semantic-interposition)
find_package(Threads REQUIRED)

# Everything below the ABI. It is static so that each user takes only the files that it calls.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
	base/*.c observe/*.c fabric/*.c device/*.c transport/*.c link/*.c cm/*.c)
add_library(anyv_core STATIC ${core_sources})
target_link_libraries(anyv_core PUBLIC Threads::Threads)

foreach(part abi/verbs abi/rdmacm preload cli)
	if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
		add_subdirectory(${part})
	endif()
endforeach()
