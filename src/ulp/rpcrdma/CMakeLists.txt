add_library(anyv_rpcrdma STATIC
	chunks.c client.c header.c nfs.c nfs_layouts.c server.c transport.c)
target_link_libraries(anyv_rpcrdma PUBLIC anyv_ulp)

add_library(anyv_nfs_bridge STATIC bridge.c)
target_link_libraries(anyv_nfs_bridge PUBLIC anyv_rpcrdma)

find_package(PkgConfig REQUIRED)
pkg_check_modules(TIRPC REQUIRED IMPORTED_TARGET libtirpc)
add_public_library(rpc "ONC RPC over RDMA for libtirpc" libtirpc tirpc_client.c tirpc_server.c)
target_link_libraries(anyverbs-rpc PRIVATE anyv_rpcrdma anyv_system_rdma PUBLIC PkgConfig::TIRPC)
