add_executable(soak-load load.c)
kymo_make_plain(soak-load kymo::kymo Threads::Threads)
