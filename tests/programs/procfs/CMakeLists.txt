find_package(Threads REQUIRED)
add_executable(procs-load load.c)
kymo_make_plain(procs-load Threads::Threads)

add_executable(procs-traced traced.c)
kymo_make_plain(procs-traced kymo::kymo Threads::Threads)
