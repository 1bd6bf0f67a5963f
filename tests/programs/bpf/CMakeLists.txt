add_executable(waits-scenes scenes.c)
target_compile_options(waits-scenes PRIVATE -O2 -fomit-frame-pointer -fno-optimize-sibling-calls)
kymo_make_plain(waits-scenes Threads::Threads)
