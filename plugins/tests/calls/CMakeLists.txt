add_library(deploy_nms_calls STATIC EXCLUDE_FROM_ALL call.cpp run.cpp)
target_link_libraries(deploy_nms_calls PUBLIC deploy_nms_cpu deploy_nms_fusion)

add_executable(run_calls EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(run_calls PRIVATE deploy_nms_calls)
