# The shim knows PyTorch's allocator, and NCCL, by these file names.
add_library(c10_cuda SHARED torch_pool.c)
add_library(nccl SHARED nccl.c)

add_executable(scenarios
  driver.c main.c stage.c
  scenarios/counting.c scenarios/entries.c scenarios/governed.c scenarios/parking.c scenarios/processes.c
  scenarios/retrying.c)
target_include_directories(scenarios PRIVATE .)
find_package(Threads REQUIRED)
# Linked against the driver, as any program is. The shim takes its place at run time.
target_link_libraries(scenarios PRIVATE simulated_cuda c10_cuda nccl Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(scenarios PRIVATE LINKER:--enable-new-dtags) # so that LD_LIBRARY_PATH comes first
