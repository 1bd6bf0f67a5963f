add_executable(limits-reach reach.c)
kymo_make_plain(limits-reach kymo::kymo Threads::Threads)

add_executable(limits-naps naps.c)
kymo_make_plain(limits-naps)
