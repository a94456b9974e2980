option(DEPLOY_NMS_FUZZ "Build the fuzzers, with the flags of scripts/fuzz" OFF)

add_subdirectory(calls)
if(DEPLOY_NMS_FUZZ)
  add_subdirectory(fuzz)
endif()
if(TARGET deploy_nms_cuda_kernels)
  add_subdirectory(tensorrt)
endif()
