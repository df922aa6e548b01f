# llama-cpp-python forces llama.cpp's "common" library on, which doubles the build and which
# nothing loads. A plain variable, set inside llama.cpp's project, shadows the forced one.
set(LLAMA_BUILD_COMMON OFF)
