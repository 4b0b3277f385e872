# A plain shared library with the CUDA runtime linked in, so it needs only a driver, and only when it is used.
enable_language(CUDA)

# Machine code for every architecture from sm_75 that this nvcc knows, and PTX for those that come later.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE listing)
string(REGEX MATCHALL "[0-9]+" architectures "${listing}")
list(FILTER architectures INCLUDE REGEX "^(7[5-9]|[89][0-9]|[0-9][0-9][0-9])$")
list(SORT architectures COMPARE NATURAL)
list(POP_BACK architectures newest)
list(TRANSFORM architectures APPEND "-real")

add_library(trainstream_cuda MODULE exports.cu)
set_target_properties(trainstream_cuda PROPERTIES
  CUDA_ARCHITECTURES "${architectures};${newest}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden)
target_include_directories(trainstream_cuda PRIVATE ..)
# Without contraction, the bits are the host kernel's.
target_compile_options(trainstream_cuda PRIVATE --fmad=false -Xcompiler=-ffp-contract=off)
# Or this runtime's symbols could be bound to those of torch's, which may be another version.
target_link_options(trainstream_cuda PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS trainstream_cuda LIBRARY DESTINATION ts_integrations)
