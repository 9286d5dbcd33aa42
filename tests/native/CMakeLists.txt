# The shim knows PyTorch's allocator, NCCL and the video decoder by these file names.
add_library(c10_cuda SHARED torch_pool.c)
add_library(nccl SHARED nccl.c)
add_library(nvcuvid MODULE nccl.c)

add_executable(scenarios
  data.c driver.c main.c stage.c
  scenarios/blockers.c scenarios/counting.c scenarios/draining.c scenarios/entries.c scenarios/failures.c
  scenarios/governed.c scenarios/handles.c scenarios/overflow.c scenarios/parking.c scenarios/peers.c
  scenarios/pools.c scenarios/processes.c scenarios/queries.c scenarios/retrying.c scenarios/sharing.c scenarios/stress.c)
target_compile_definitions(scenarios PRIVATE VIDEO_DECODER="$<TARGET_FILE:nvcuvid>")
target_include_directories(scenarios PRIVATE .)
find_package(Threads REQUIRED)
# Linked against the driver, as any program is. The shim takes its place at run time.
target_link_libraries(scenarios PRIVATE simulated_cuda c10_cuda nccl Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(scenarios PRIVATE LINKER:--enable-new-dtags) # so that LD_LIBRARY_PATH comes first
