cmake_minimum_required(VERSION 3.22)
project(detect LANGUAGES CXX)

# Set ONNXRUNTIME_ROOT to a conda environment, or to an unpacked release of onnxruntime.
set(ONNXRUNTIME_ROOT "$ENV{ONNXRUNTIME_ROOT}" CACHE PATH "The folder with include/ and lib/")
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h REQUIRED HINTS "${ONNXRUNTIME_ROOT}/include"
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED HINTS "${ONNXRUNTIME_ROOT}/lib")

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_compile_options(detect PRIVATE -Wall -Wextra)
target_include_directories(detect SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
# conda's onnxruntime needs the libstdc++ beside it, which can be newer than the compiler's.
cmake_path(GET ONNXRUNTIME_LIBRARY PARENT_PATH library_folder)
target_link_directories(detect PRIVATE "${library_folder}")
target_link_libraries(detect PRIVATE "${ONNXRUNTIME_LIBRARY}")
