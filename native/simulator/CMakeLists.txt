function(add_simulated_library target file_name)
  add_library(${target} SHARED common/gpus.c common/faults.c common/ledger.c ${ARGN})
  # The whole name goes into the prefix and suffix: VERSION would add symlinks, which wheels cannot hold.
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${file_name} SUFFIX ".so.1")
  target_include_directories(${target} PRIVATE common)
  target_link_libraries(${target} PRIVATE -l:libpthread.so.0)
  # -Bsymbolic: the shim exports the same names, and ours must not resolve to its wrappers.
  # nodelete: the place in the ledger lasts as long as the process, so the library has to as well.
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete,--no-as-needed)
  install(TARGETS ${target} LIBRARY DESTINATION elbowroom/_native/simulator)
endfunction()

add_simulated_library(simulated_cuda cuda
  cuda/array.c
  cuda/call.c
  cuda/capture.c
  cuda/context.c
  cuda/copy.c
  cuda/device.c
  cuda/entry_points.c
  cuda/errors.c
  cuda/event.c
  cuda/host_memory.c
  cuda/memory.c
  cuda/module.c
  cuda/object.c
  cuda/pages.c
  cuda/physical.c
  cuda/pointer.c
  cuda/pool.c
  cuda/stream.c
  cuda/virtual_memory.c
  cuda/work.c
)
add_simulated_library(simulated_nvml nvidia-ml nvml/device.c nvml/health.c nvml/processes.c nvml/system.c)
