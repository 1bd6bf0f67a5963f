add_executable(ftrace-load load.c)
kymo_make_plain(ftrace-load kymo::kymo Threads::Threads)
