# The shim has the driver's soname, so it cannot depend on the driver by that name. It depends on this
# placeholder instead, which the launcher symlinks to the real driver.
set(PLACEHOLDER elbowroom-driver)
file(CONFIGURE OUTPUT placeholder.c CONTENT "typedef int nothing;\n")
add_library(${PLACEHOLDER} SHARED ${CMAKE_CURRENT_BINARY_DIR}/placeholder.c)
set(COMPILER_SONAME libnvidia-ptxjitcompiler.so.1) # which every driver has beside it

set(HELPER ${PROJECT_SOURCE_DIR}/src/elbowroom/_injected/helper.py)
set_source_files_properties(reclaim/python.c PROPERTIES OBJECT_DEPENDS ${HELPER})

add_library(elbowroom-shim MODULE
  alloc/alloc_table.c alloc/capture.c alloc/context.c alloc/memory.c alloc/retry.c
  intercept/driver.c intercept/entry.c intercept/launch.c intercept/nccl.c intercept/passthrough.c
  intercept/symbols.c
  ipc/interrupt.c ipc/placement.c ipc/process.c ipc/request.c ipc/starter.c ipc/task_wait.c
  move/block.c move/free_list.c move/handles.c move/host_copy.c move/legacy_ipc.c move/peers.c move/plain.c
  move/pool.c move/queries.c move/range.c move/swap.c
  os/driver_search.c os/exit_status.c os/os.c
  overflow/cost.c overflow/fallback.c overflow/heat.c overflow/placement.c overflow/plan.c
  park/barrier.c park/blockers.c park/drain.c park/park.c
  reclaim/caller.c reclaim/cell.c reclaim/helper.c reclaim/python.c reclaim/rescue.c reclaim/stacks.c
  record/crash.c record/flight.c record/report.c record/usage.c
  sizing/sizing.c
  threads/registry.c threads/waiting.c
  trace/frames.c trace/samples.c trace/sources.c ../hooks/rebind.c)
target_include_directories(elbowroom-shim PRIVATE .)
target_compile_definitions(elbowroom-shim PRIVATE
  PLACEHOLDER_SONAME="lib${PLACEHOLDER}.so" COMPILER_SONAME="${COMPILER_SONAME}" HELPER_SOURCE="${HELPER}")
# nodelete: the helper thread outlives a dlclose. libdl and libpthread are named for older glibcs.
target_link_options(elbowroom-shim PRIVATE "LINKER:-soname,libcuda.so.1,-z,nodelete,-Bsymbolic,--no-as-needed")
# The old kind of run path, which comes before LD_LIBRARY_PATH.
target_link_options(elbowroom-shim PRIVATE "LINKER:--disable-new-dtags")
target_link_libraries(elbowroom-shim PRIVATE ${PLACEHOLDER} -l:libdl.so.2 -l:libpthread.so.0)
# Where the placeholder beside it dangles, the loader tries other drivers: see _enable/folder.py.
set(RUN_PATH "$ORIGIN")
foreach(number RANGE 15)
  list(APPEND RUN_PATH "$ORIGIN/fallbacks/${number}")
endforeach()
list(APPEND RUN_PATH "$ORIGIN/fallbacks/finders")
# For auditwheel, which must find every dependency. A job loads the shim from elsewhere, and never gets here.
list(APPEND RUN_PATH "$ORIGIN/placeholders")
set_target_properties(elbowroom-shim PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${RUN_PATH}")

# The library with NVML's soname reaches the real one in the same way.
set(NVML_PLACEHOLDER elbowroom-driver-nvml)
add_library(${NVML_PLACEHOLDER} SHARED ${CMAKE_CURRENT_BINARY_DIR}/placeholder.c)
add_library(elbowroom-nvml MODULE sizing/nvml.c)
target_include_directories(elbowroom-nvml PRIVATE .)
target_compile_definitions(elbowroom-nvml PRIVATE PLACEHOLDER_SONAME="lib${NVML_PLACEHOLDER}.so")
target_link_options(elbowroom-nvml PRIVATE
  "LINKER:-soname,libnvidia-ml.so.1,-z,nodelete,-Bsymbolic,--no-as-needed,--disable-new-dtags")
target_link_libraries(elbowroom-nvml PRIVATE ${NVML_PLACEHOLDER} -l:libdl.so.2)
set_target_properties(elbowroom-nvml PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${RUN_PATH}")

# The last fallbacks, for a driver in a folder that only the loader knows. Each is empty, and depends on a file of
# the driver's whose name is not one of ours. So it loads wherever there is a driver, and nowhere else.
function(add_finder name dependency)
  add_library(${name}-dependency SHARED ${CMAKE_CURRENT_BINARY_DIR}/placeholder.c)
  set_target_properties(${name}-dependency PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${dependency})
  add_library(${name} MODULE ${CMAKE_CURRENT_BINARY_DIR}/placeholder.c)
  target_link_options(${name} PRIVATE "LINKER:--no-as-needed")
  target_link_libraries(${name} PRIVATE ${name}-dependency)
  set_target_properties(${name} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/placeholders")
  install(TARGETS ${name} DESTINATION elbowroom/_native)
  install(TARGETS ${name}-dependency LIBRARY DESTINATION elbowroom/_native/placeholders)
endfunction()
add_finder(elbowroom-finder ${COMPILER_SONAME})
add_finder(elbowroom-finder-nvml libnvidia-ml.so)

add_library(elbowroom-preload MODULE preload.c immediate_exit.c script.c os/driver_search.c os/exit_status.c)
target_include_directories(elbowroom-preload PRIVATE .)
target_link_options(elbowroom-preload PRIVATE "LINKER:--no-as-needed")
target_link_libraries(elbowroom-preload PRIVATE -l:libdl.so.2)

install(TARGETS elbowroom-shim elbowroom-nvml elbowroom-preload DESTINATION elbowroom/_native)
install(TARGETS ${PLACEHOLDER} ${NVML_PLACEHOLDER} LIBRARY DESTINATION elbowroom/_native/placeholders)
