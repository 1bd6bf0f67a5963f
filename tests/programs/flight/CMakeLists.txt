add_executable(flight-puppet puppet.c)
kymo_make_plain(flight-puppet kymo::kymo Threads::Threads)
