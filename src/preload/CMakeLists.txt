add_library(anyverbs-view SHARED view_calls.c view_tree.c)
target_link_libraries(anyverbs-view PRIVATE anyv_core ${CMAKE_DL_LIBS})
target_link_options(anyverbs-view PRIVATE
	LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/view.map)

# It defines libc's functions with looser types, which the optimiser must not match with libc's.
set_source_files_properties(view_calls.c PROPERTIES COMPILE_OPTIONS "-fno-lto;-fno-builtin")
