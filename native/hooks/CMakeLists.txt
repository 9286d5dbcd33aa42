add_library(elbowroom-hooks MODULE hooks.c rebind.c)
# nodelete: NumPy's arrays and PyTorch's libraries point into it for as long as the process lives.
target_link_options(elbowroom-hooks PRIVATE "LINKER:-z,nodelete,--no-as-needed")
target_link_libraries(elbowroom-hooks PRIVATE -l:libdl.so.2)
install(TARGETS elbowroom-hooks DESTINATION elbowroom/_native)
