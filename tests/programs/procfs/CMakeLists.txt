find_package(Threads REQUIRED)
add_executable(procs-load load.c)
kymo_make_plain(procs-load Threads::Threads)
