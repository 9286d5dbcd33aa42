# The shim has the driver's soname, so it cannot depend on the driver by that name. It depends on this
# placeholder instead, which the launcher symlinks to the real driver.
set(PLACEHOLDER elbowroom-driver)
file(CONFIGURE OUTPUT placeholder.c CONTENT "typedef int nothing;\n")
add_library(${PLACEHOLDER} SHARED ${CMAKE_CURRENT_BINARY_DIR}/placeholder.c)

set(HELPER ${PROJECT_SOURCE_DIR}/src/elbowroom/_injected/helper.py)
set_source_files_properties(python.c PROPERTIES OBJECT_DEPENDS ${HELPER})

add_library(elbowroom-shim MODULE
  caller.c capture.c context.c crash.c driver.c entry.c flight.c gate.c gated.c helper.c interrupt.c memory.c
  park.c process.c python.c records.c report.c request.c rescue.c retry.c room.c stacks.c task_wait.c)
target_compile_definitions(elbowroom-shim PRIVATE
  PLACEHOLDER_SONAME="lib${PLACEHOLDER}.so" HELPER_SOURCE="${HELPER}")
# nodelete: the helper thread outlives a dlclose. libdl and libpthread are named for older glibcs.
target_link_options(elbowroom-shim PRIVATE "LINKER:-soname,libcuda.so.1,-z,nodelete,-Bsymbolic,--no-as-needed")
# The old kind of run path, which comes before LD_LIBRARY_PATH.
target_link_options(elbowroom-shim PRIVATE "LINKER:--disable-new-dtags")
target_link_libraries(elbowroom-shim PRIVATE ${PLACEHOLDER} -l:libdl.so.2 -l:libpthread.so.0)
set_target_properties(elbowroom-shim PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")

add_library(elbowroom-anchor MODULE anchor.c)
target_link_options(elbowroom-anchor PRIVATE "LINKER:--no-as-needed")
target_link_libraries(elbowroom-anchor PRIVATE -l:libdl.so.2)

install(TARGETS elbowroom-shim elbowroom-anchor DESTINATION elbowroom/_native)
